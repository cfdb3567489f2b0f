"""The shared memory and registers of one program, and how many programs fit on a compute unit."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.triton.ir import Module
from tilecast.predictor.triton.lowering import Options
from tilecast.predictor.triton.registers import wanted_registers
from tilecast.predictor.triton.shared_memory import shared_bytes
from tilecast.predictor.triton.work import Work

# The compiler's registers and shared memory over the estimates, in five equally likely cases.
_ERRORS = ((0.8, 1.0), (0.9, 1.0), (1.0, 1.0), (1.1, 1.05), (1.25, 1.0))


class Resources(NamedTuple):
    shared_bytes: float
    # For one thread: the registers that it may have, and those that it would need not to spill,
    # anywhere and inside loops.
    most_registers: float
    wanted_registers: float
    loop_registers: float
    # How many programs fit on a compute unit at once.
    resident: float


def resources_of(module: Module, work: Work, options: Options, hardware: Hardware) -> Resources:
    limits = hardware.limits
    threads = options.warps * limits.warp_size
    shared = shared_bytes(module, work, options, hardware)
    most = min(limits.max_registers_per_thread, limits.registers_per_cu // threads)
    most = min(most, options.most_registers or most)
    outside, *inside = wanted_registers(module, work, options, hardware, most)
    wanted = max((outside, *inside))
    reserved = 1024 * (hardware.vendor == "nvidia")

    def fitting(registers: float, shared: float) -> float:
        return min(
            limits.max_blocks_per_cu,
            limits.max_warps_per_cu // options.warps,
            limits.shared_bytes_per_cu // (shared + reserved or 1),
            limits.registers_per_cu // (threads * 8 * math.ceil(min(registers, most) / 8)),
        )

    # One register too many can cost a whole program, so this averages over the estimates' errors.
    turns = sum(1 / max(fitting(wanted * x, shared * y), 1) for x, y in _ERRORS)
    return Resources(shared, most, wanted, max(inside, default=0), len(_ERRORS) / turns)
