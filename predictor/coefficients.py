"""Everything in the model that does not depend on the problem's size, worked out once.

The C core reads these as arrays, so the order of the fields is also the order of its enums.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware, Limits
from tilecast.kernels.applicability import PARTIAL_SUM_BYTES
from tilecast.kernels.gemm import Variant
from tilecast.kernels.tiling import Column, Tiling

LINE_BYTES = 128


class MemoryConstants(NamedTuple):
    """Fitted for rank on H100 timings by `benchmarks/calibrate.py`."""

    # Latency under load, over the idle latency in the description.
    loaded_latency: float = 1.3
    # What each contiguous run costs beyond its own bytes.
    run_overhead_bytes: float = 40.0
    # More of that, for each byte by which the rows' alignment falls short of a cache line.
    misalignment_overhead: float = 0.2
    # The share of those overheads that DRAM sees too.
    dram_overhead_share: float = 0.43
    # The share of C that is written back before the kernel ends.
    write_back_share: float = 0.3
    # The split-K sum: its own launch, a wait for each split, and its share of DRAM's speed.
    sum_launch_us: float = 3.1
    sum_split_us: float = 0.23
    sum_bandwidth_share: float = 0.72


CONSTANTS = MemoryConstants()
# Fitted by `benchmarks/calibrate_amd.py`.
AMD_CONSTANTS = MemoryConstants(
    loaded_latency=0.96,
    run_overhead_bytes=94.0,
    misalignment_overhead=0.16,
    dram_overhead_share=0.23,
    write_back_share=0.27,
    sum_launch_us=0.82,
    sum_split_us=0.055,
    sum_bandwidth_share=0.24,
)
# Of a cache, the share that keeps operands from one wave to the next.
_USABLE_CACHE = 0.5


class CandidateCoefficients(NamedTuple):
    block_m: Column
    block_n: Column
    block_k: Column
    grain_m: Column
    grain_n: Column
    grain_k: Column
    split_k: Column
    group_m: Column
    # How many chiplets share each column of B: this for each row of tiles, and at most.
    chiplets_per_row: Column
    most_chiplets_m: Column
    units: Column
    # Blocks resident on one compute unit.
    occupancy: Column
    block_grain: Column
    refetches: Column
    serial_loads: Column
    launch_us: Column
    # For one multiply-add.
    math_us: Column
    # For one step.
    stall_us: Column
    latency_us: Column
    # For one element of A or B.
    a_load_us: Column
    b_load_us: Column
    a_runs_per_byte: Column
    b_runs_per_byte: Column
    # For one element of C, and for one block.
    store_us: Column
    block_us: Column
    sum_fixed_us: Column
    sum_element_us: Column


class DeviceCoefficients(NamedTuple):
    itemsize: Column
    a_transposed: Column
    b_transposed: Column
    # For one element to reach a compute unit at full width.
    stream_us: Column
    line_bytes: Column
    run_overhead_bytes: Column
    misalignment_overhead: Column
    dram_overhead_share: Column
    written_bytes_per_element: Column
    chiplets: Column
    l2_bytes_per_chiplet: Column
    last_cache_bytes: Column
    l2_us_per_byte: Column
    llc_us_per_byte: Column
    dram_us_per_byte: Column


class Coefficients(NamedTuple):
    candidates: CandidateCoefficients
    device: DeviceCoefficients


def coefficients(
    tiling: Tiling, hardware: Hardware, variant: Variant, serial_splits: Column = None
) -> Coefficients:
    """`serial_splits` are those that the sum waits for in turn, if not all."""
    limits, speeds, size = hardware.limits, hardware.speeds, variant.itemsize
    assert speeds, "there is no model without speeds"
    cycle_us, dram_us_per_byte = 1 / speeds.clock_mhz, 1e-3 / speeds.dram_gb_per_s
    constants = AMD_CONSTANTS if hardware.vendor == "amd" else CONSTANTS
    split, output = tiling.split_k > 1, variant.output_itemsize
    summed_bytes = PARTIAL_SUM_BYTES * tiling.split_k + output * (1 + variant.reads_c)
    waits = tiling.split_k if serial_splits is None else serial_splits
    sum_us = constants.sum_launch_us + constants.sum_split_us * waits
    candidates = CandidateCoefficients(
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.block_k,
        grain_m=np.where(tiling.grain_m, tiling.grain_m, tiling.block_m),
        grain_n=np.where(tiling.grain_n, tiling.grain_n, tiling.block_n),
        grain_k=np.where(tiling.grain_k, tiling.grain_k, tiling.block_k),
        split_k=tiling.split_k,
        group_m=tiling.group_m,
        chiplets_per_row=np.where(tiling.follows_chiplets, 1 / tiling.group_m, 1),
        most_chiplets_m=np.minimum(
            np.where(tiling.follows_chiplets, np.inf, tiling.group_m), limits.chiplets
        ),
        units=np.minimum(np.where(tiling.units > 0, tiling.units, np.inf), limits.compute_units),
        occupancy=_occupancy(tiling, limits),
        block_grain=tiling.block_grain,
        refetches=tiling.refetches,
        serial_loads=tiling.serial_loads,
        launch_us=speeds.launch_us + tiling.start_us,
        math_us=tiling.math_cycles * cycle_us / (tiling.block_m * tiling.block_n * tiling.block_k),
        stall_us=tiling.stall_cycles * cycle_us,
        latency_us=speeds.dram_latency_ns / 1e3 * constants.loaded_latency / tiling.steps_in_flight,
        a_load_us=tiling.a_load_cycles * cycle_us,
        b_load_us=tiling.b_load_cycles * cycle_us,
        a_runs_per_byte=1 / tiling.a_run_bytes,
        b_runs_per_byte=1 / tiling.b_run_bytes,
        store_us=tiling.store_cycles * cycle_us,
        block_us=tiling.block_cycles * cycle_us,
        sum_fixed_us=split * sum_us * (1 - tiling.hidden_sum_share),
        sum_element_us=split * summed_bytes * dram_us_per_byte / constants.sum_bandwidth_share,
    )
    device = DeviceCoefficients(
        itemsize=size,
        a_transposed=variant.a_transposed,
        b_transposed=variant.b_transposed,
        stream_us=size / speeds.load_bytes_per_cycle * cycle_us,
        line_bytes=LINE_BYTES,
        run_overhead_bytes=constants.run_overhead_bytes,
        misalignment_overhead=constants.misalignment_overhead,
        dram_overhead_share=constants.dram_overhead_share,
        written_bytes_per_element=output * (constants.write_back_share + variant.reads_c),
        chiplets=limits.chiplets,
        l2_bytes_per_chiplet=_USABLE_CACHE * limits.l2_bytes / limits.chiplets,
        last_cache_bytes=_USABLE_CACHE * max(limits.l2_bytes, limits.llc_bytes),
        l2_us_per_byte=1e-3 / speeds.l2_gb_per_s,
        llc_us_per_byte=1e-3 / speeds.llc_gb_per_s if limits.llc_bytes else 0.0,
        dram_us_per_byte=dram_us_per_byte,
    )
    return Coefficients(
        CandidateCoefficients(*np.array(candidates, np.float32)),
        DeviceCoefficients(*np.array(device, np.float32)),
    )


def _occupancy(tiling: Tiling, limits: Limits) -> Column:
    # What a block may not have of its compute unit's shared memory, the driver reserves for each.
    reserved = max(limits.shared_bytes_per_cu - limits.shared_bytes_per_block, 0)
    by_shared = limits.shared_bytes_per_cu // np.maximum(tiling.shared_bytes + reserved, 1)
    by_registers = limits.registers_per_cu // (tiling.registers * tiling.warps * limits.warp_size)
    by_warps = limits.max_warps_per_cu // tiling.warps
    fewest = np.minimum(np.minimum(by_shared, by_registers), by_warps)
    most = np.where(tiling.most_resident, tiling.most_resident, limits.max_blocks_per_cu)
    return np.clip(fewest, 1, most)
