"""What a tiled GEMM asks of an AMD compute unit. It serves our kernel and Tensile's alike."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware, Speeds
from tilecast.kernels.applicability import PARTIAL_SUM_BYTES
from tilecast.kernels.gemm import Variant
from tilecast.kernels.tiling import Column, Tiling


class AmdConstants(NamedTuple):
    """Fitted to AMD's published winners and times by `benchmarks/calibrate_amd.py`."""

    # Of the sustained rate: with plain multiply-adds, and with 32-wide matrix instructions over
    # 16-wide ones. The wide ones draw more power, which matters from CDNA 3 on.
    vector_share: float = 0.45
    wide_instruction_ratio: float = 1.1
    wide_instruction_ratio_throttled: float = 0.63
    # Scale the reads of LDS that the waves' tiles imply, and the writes that compete with them.
    read_factor: float = 1.8
    write_factor: float = 2.3
    # The barrier and the wait that end each step.
    step_cycles: float = 24.0
    # Of a step's arithmetic, the share that stalls when a SIMD has one wave of the block.
    lone_wave_stall: float = 0.11
    # Issuing one load, for each wave on a SIMD.
    issue_cycles: float = 4.7
    # Of the load path, for one wave's access however narrow.
    access_cycles: float = 15.0
    # Round trips to L2 in each step whose loads are not prefetched.
    blocking_latencies: float = 2.2
    # Starting a block and draining it, and the same for each sum that a thread holds.
    block_cycles: float = 1600.0
    sum_cycles: float = 190.0
    # Scales the time to write a tile.
    store_factor: float = 1.2


CONSTANTS = AmdConstants()
_REGISTER_BYTES = 4
# A read of LDS is at its best when each lane takes this much.
_WIDEST_READ_BYTES, _NARROW_READ_COST = 16, 0.15
_THROTTLED = ("gfx94", "gfx95")


class AmdBlock(NamedTuple):
    """A column for each. `tiling` has the tile, the splits, the waves, registers and LDS."""

    tiling: Tiling
    # The side of its matrix instruction, or 0 with none.
    instruction: Column
    a_access_bytes: Column
    b_access_bytes: Column
    lds_read_bytes: Column
    # Steps whose loads are under way while one is multiplied.
    prefetch: Column
    # Waves that share one part of the tile, each taking a slice of a step's depth.
    wave_splits: Column = 1
    # Registers that a thread moves out and back in each step.
    spills: Column = 0


def amd_tiling(block: AmdBlock, hardware: Hardware, variant: Variant) -> Tiling:
    t, size = block.tiling, variant.itemsize
    t = t._replace(
        a_run_bytes=(t.block_m if variant.a_transposed else t.block_k) * size,
        b_run_bytes=(t.block_k if variant.b_transposed else t.block_n) * size,
    )
    if (speeds := hardware.speeds) is None:
        return t
    lanes, simds = hardware.limits.warp_size, hardware.limits.simds_per_cu
    threads, waves_per_simd = t.warps * lanes, t.warps / simds
    math_cycles = _math_cycles(block, hardware, speeds, variant)
    math_cycles += block.spills * threads * 2 * _REGISTER_BYTES / speeds.load_bytes_per_cycle
    accesses = t.block_m / block.a_access_bytes + t.block_n / block.b_access_bytes
    loads = accesses * t.block_k * size / threads
    round_trip = speeds.l2_latency_ns * speeds.clock_mhz / 1e3
    stall_cycles = (
        CONSTANTS.step_cycles
        + CONSTANTS.issue_cycles * loads * np.maximum(waves_per_simd, 1)
        # A block of few waves leaves SIMDs idle, unless another block has them.
        + math_cycles
        * (CONSTANTS.lone_wave_stall + np.maximum(1 - waves_per_simd, 0))
        / waves_per_simd
        + np.where(block.prefetch > 0, 0, CONSTANTS.blocking_latencies * round_trip)
    )

    def load_cycles(access_bytes: Column) -> Column:
        by_access = CONSTANTS.access_cycles / (access_bytes * lanes)
        return size * np.maximum(1 / speeds.load_bytes_per_cycle, by_access)

    stored = np.where(
        t.split_k > 1, PARTIAL_SUM_BYTES, variant.output_itemsize * (1 + variant.reads_c)
    )
    sums = t.block_m * t.block_n * block.wave_splits / threads
    return t._replace(
        math_cycles=math_cycles,
        stall_cycles=stall_cycles,
        a_load_cycles=load_cycles(block.a_access_bytes),
        b_load_cycles=load_cycles(block.b_access_bytes),
        store_cycles=CONSTANTS.store_factor * stored / speeds.load_bytes_per_cycle,
        block_cycles=CONSTANTS.block_cycles + CONSTANTS.sum_cycles * sums,
        steps_in_flight=np.maximum(block.prefetch, 1),
    )


def _math_cycles(block: AmdBlock, hardware: Hardware, speeds: Speeds, variant: Variant) -> Column:
    """The arithmetic of a step, or the LDS traffic that feeds it, whichever binds."""
    t, side = block.tiling, block.instruction
    throttled = hardware.architecture.startswith(_THROTTLED)
    ratio = (
        CONSTANTS.wide_instruction_ratio_throttled
        if throttled
        else CONSTANTS.wide_instruction_ratio
    )
    vector = speeds.vector_flops_per_cycle * CONSTANTS.vector_share
    matrix = speeds.matrix_flops_per_cycle(variant.dtype) * speeds.sustained_share or vector
    rate = np.where(side > 0, matrix * np.where(side > 16, ratio, 1), vector)
    # A wave cannot do less than one instruction, so in a tile too small to share out, some repeat.
    waves = t.warps / block.wave_splits
    area = np.maximum(t.block_m * t.block_n, waves * side * side)
    arithmetic = 2 * area * t.block_k / rate

    wave_rows = np.clip(np.sqrt(area / waves), area / waves / t.block_n, t.block_m)
    read = (wave_rows + area / waves / wave_rows) * waves
    # With no matrix instruction, lanes share nothing that they read.
    read = np.where(side > 0, read, read * np.sqrt(hardware.limits.warp_size) / 2)
    read *= 1 + _NARROW_READ_COST * np.log2(_WIDEST_READ_BYTES / block.lds_read_bytes)
    moved = CONSTANTS.read_factor * read + CONSTANTS.write_factor * (t.block_m + t.block_n)
    feeding = moved * t.block_k * variant.itemsize / speeds.shared_bytes_per_cycle
    return np.sqrt(np.sqrt(np.square(arithmetic * arithmetic) + np.square(feeding * feeding)))
