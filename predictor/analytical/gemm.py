"""The analytical model of a GEMM, which the C core repeats in `_cost.h`.

Both work in float32 and in the same order of operations, so they agree to the last bit. Change them
together. What does not depend on the problem's size is computed once, as coefficients, whose fields
the C core reads by position. A step is one iteration of the main loop over K.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware, Limits
from tilecast.kernels.gemm.problem import Gemm, Variant
from tilecast.kernels.tiling import PARTIAL_SUM_BYTES, Column, Tiling

LINE_BYTES = 128


class MemoryConstants(NamedTuple):
    """Fitted by `benchmarks/fit_constants.py`, so that H100 timings are ranked well."""

    # DRAM's latency under load, as a multiple of the idle latency in the description.
    loaded_latency: float = 1.3
    # The cost of starting each contiguous run of a tile's bytes, as extra bytes.
    run_overhead_bytes: float = 40.0
    # Added to that for each byte by which the rows' alignment falls short of a cache line.
    misalignment_overhead: float = 0.2
    # The share of those overheads that DRAM sees too.
    dram_overhead_share: float = 0.43
    # The share of C that is written back before the kernel ends.
    write_back_share: float = 0.3
    # The split-K reduction: its launch, a wait for each split, and its share of DRAM's bandwidth.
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
# The share of a cache that keeps operands from one wave to the next.
_USABLE_CACHE = 0.5


class CandidateCoefficients(NamedTuple):
    """An array entry for each candidate. `Tiling` explains the fields that it also has."""

    block_m: Column
    block_n: Column
    block_k: Column
    grain_m: Column
    grain_n: Column
    grain_k: Column
    split_k: Column
    group_m: Column
    # The number of chiplets (XCDs) that read each column of B is the first times the rows of tiles,
    # and at most the second.
    chiplets_per_row: Column
    most_chiplets_m: Column
    units: Column
    # Blocks resident on one compute unit.
    occupancy: Column
    block_grain: Column
    refetches: Column
    serial_loads: Column
    launch_us: Column
    # The time of one multiply-add.
    math_us: Column
    # The stall and the exposed DRAM latency of one step.
    stall_us: Column
    latency_us: Column
    # The time to load one element of A or B.
    a_load_us: Column
    b_load_us: Column
    a_runs_per_byte: Column
    b_runs_per_byte: Column
    # The epilogue's time for one element of C and for one block, and then the split-K reduction's.
    store_us: Column
    block_us: Column
    sum_fixed_us: Column
    sum_element_us: Column


class DeviceCoefficients(NamedTuple):
    """The scalars that depend only on the device and the variant."""

    itemsize: Column
    a_transposed: Column
    b_transposed: Column
    # The time for one element to reach a compute unit at the full load bandwidth.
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


def coefficients(tiling: Tiling, hardware: Hardware, variant: Variant) -> Coefficients:
    """Computes the part of the model that does not depend on the problem's size."""
    candidates, device = unrounded_coefficients(tiling, hardware, variant)
    return Coefficients(
        CandidateCoefficients(*np.array(candidates, np.float32)),
        DeviceCoefficients(*np.array(device, np.float32)),
    )


def unrounded_coefficients(
    tiling: Tiling, hardware: Hardware, variant: Variant, serial_splits: Column = None
) -> Coefficients:
    """The `coefficients` before they are made float32.

    `serial_splits` is how many split-K partials the reduction reads one after another, if not all.
    """
    # With two types, traffic is counted in B's. That is the weight, whose reading is what matters.
    limits, speeds, size = hardware.limits, hardware.speeds, variant.b_itemsize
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
    return Coefficients(candidates, device)


def _occupancy(tiling: Tiling, limits: Limits) -> Column:
    # The driver reserves, for each block, the shared memory that no single block may ask for.
    reserved = max(limits.shared_bytes_per_cu - limits.shared_bytes_per_block, 0)
    by_shared = limits.shared_bytes_per_cu // np.maximum(tiling.shared_bytes + reserved, 1)
    by_registers = limits.registers_per_cu // (tiling.registers * tiling.warps * limits.warp_size)
    by_warps = limits.max_warps_per_cu // tiling.warps
    fewest = np.minimum(np.minimum(by_shared, by_registers), by_warps)
    most = np.where(tiling.most_resident, tiling.most_resident, limits.max_blocks_per_cu)
    return np.clip(fewest, 1, most)


_ZERO, _ONE = np.float32(0), np.float32(1)


class Sizes(NamedTuple):
    """One problem, or an array of them to pair with an array of candidates."""

    m: Column
    n: Column
    k: Column
    batch: Column
    # The largest power of two, up to a cache line, that divides each operand's row in bytes.
    a_alignment: Column
    b_alignment: Column


class Terms(NamedTuple):
    """The parts of a time, in microseconds. `compute` to `latency` overlap, and the others add."""

    launch: Column
    compute: Column
    loads: Column
    l2: Column
    llc: Column
    dram: Column
    latency: Column
    epilogue: Column
    split_k_sum: Column


class Counts(NamedTuple):
    waves: Column
    steps: Column
    # Blocks on the busiest compute unit.
    unit_blocks: Column
    tiles_m: Column
    tiles_n: Column


class Cost(NamedTuple):
    total_us: Column
    terms: Terms
    counts: Counts
    schedule: dict[str, Column]


class _Reads(NamedTuple):
    """The bytes of each operand, and how often each is fetched."""

    a_bytes: Column
    b_bytes: Column
    a_times: Column
    b_times: Column


def whole_sizes(problem: Gemm, itemsize: int) -> tuple[int, ...]:
    """The problem's `Sizes`, as integers."""
    m, n, k, layout = problem.m, problem.n, problem.k, problem.layout
    a_alignment = math.gcd((m if layout[0] == "T" else k) * itemsize, LINE_BYTES)
    b_alignment = math.gcd((k if layout[1] == "T" else n) * itemsize, LINE_BYTES)
    return m, n, k, problem.batch, a_alignment, b_alignment


def sizes_of(problem: Gemm, device: DeviceCoefficients) -> Sizes:
    return Sizes(*map(np.float32, whole_sizes(problem, int(device.itemsize))))


def cost(model: Coefficients, sizes: Sizes, distinct: Sequence[Column] = (1, 1)) -> Cost:
    """Each candidate's predicted time, with the terms and counts behind it.

    `distinct` is the share of A's and of B's elements that are distinct in memory. It is below 1
    for an implicit GEMM, whose windows overlap.
    """
    c, d = model
    m, n, k, batch = sizes[:4]

    # The busiest compute unit sets the time: it runs its blocks in waves of `occupancy`.
    tiles_m, tiles_n = np.ceil(m / c.block_m), np.ceil(n / c.block_n)
    tiles = tiles_m * tiles_n
    blocks = tiles * batch * c.split_k
    steps = np.ceil(k / (c.block_k * c.split_k))
    unit_blocks = np.ceil(blocks / (c.units * c.block_grain)) * c.block_grain
    waves = np.ceil(unit_blocks / (c.occupancy * c.block_grain)) * c.block_grain
    serial_steps = waves * steps

    # The average tile. An edge tile multiplies its padding, but neither loads nor stores it.
    rows, columns = m / tiles_m, n / tiles_n
    # The minimum matters only for sizes that float32 rounds.
    padded_m = np.ceil(np.minimum(rows, c.block_m) / c.grain_m) * c.grain_m
    padded = padded_m * (np.ceil(np.minimum(columns, c.block_n) / c.grain_n) * c.grain_n)
    first_tile = np.minimum(c.block_m, m) * np.minimum(c.block_n, n)
    unit_area = np.maximum(unit_blocks * padded, first_tile * c.block_grain)
    depth = np.maximum(k / c.split_k, steps * c.grain_k)

    a_waste = _run_overhead(d, sizes.a_alignment) * c.a_runs_per_byte
    b_waste = _run_overhead(d, sizes.b_alignment) * c.b_runs_per_byte
    a_load, b_load = c.a_load_us + d.stream_us * a_waste, c.b_load_us + d.stream_us * b_waste
    loads = unit_blocks * depth * (rows * a_load + columns * b_load)

    stalls = serial_steps * c.stall_us / np.minimum(np.maximum(unit_blocks, _ONE), c.occupancy)
    compute = unit_area * depth * c.math_us + stalls + c.serial_loads * loads
    latency = serial_steps * c.latency_us

    reads = _Reads(
        a_bytes=m * k * batch * d.itemsize,
        b_bytes=n * k * batch * d.itemsize,
        a_times=_ONE + c.refetches * (tiles_n - _ONE),
        b_times=_ONE + c.refetches * (tiles_m - _ONE),
    )
    l2 = (reads.a_bytes * reads.a_times + reads.b_bytes * reads.b_times) * d.l2_us_per_byte

    reads = reads._replace(a_bytes=reads.a_bytes * distinct[0], b_bytes=reads.b_bytes * distinct[1])

    # Concurrent blocks cover a window of tiles, and share its rows of A and columns of B in cache.
    window = np.minimum(c.units * c.occupancy, tiles)
    window_m = np.minimum(np.minimum(np.maximum(c.group_m, window / tiles_n), tiles_m), window)
    a_per_window, b_per_window = reads.a_times * window_m / window, reads.b_times / window_m
    entry_bytes = (m * distinct[0] + n * distinct[1]) * k * d.itemsize
    outputs = m * n * batch

    # Each chiplet's L2 takes its own copy of what it uses.
    chiplets_m = np.minimum(c.most_chiplets_m, np.maximum(tiles_m * c.chiplets_per_row, _ONE))
    chiplets_n = np.minimum(d.chiplets / chiplets_m, tiles_n)
    overflow = np.maximum(_ONE - d.l2_bytes_per_chiplet / entry_bytes, _ZERO)
    a_misses = chiplets_n * _fetches(a_per_window, overflow)
    b_misses = chiplets_m * _fetches(b_per_window, overflow)
    llc = (reads.a_bytes * a_misses + reads.b_bytes * b_misses) * d.llc_us_per_byte

    overflow = np.maximum(_ONE - d.last_cache_bytes / entry_bytes, _ZERO)
    a_misses = _fetches(a_per_window, overflow) + d.dram_overhead_share * a_waste
    b_misses = _fetches(b_per_window, overflow) + d.dram_overhead_share * b_waste
    written = outputs * d.written_bytes_per_element
    dram = (reads.a_bytes * a_misses + reads.b_bytes * b_misses + written) * d.dram_us_per_byte

    epilogue = unit_blocks * rows * columns * c.store_us + waves * c.block_us
    split_k_sum = c.sum_fixed_us + outputs * c.sum_element_us
    main_loop = soft_maximum(compute, np.maximum(loads, l2), np.maximum(llc, dram), latency)
    return Cost(
        c.launch_us + main_loop + epilogue + split_k_sum,
        Terms(c.launch_us, compute, loads, l2, llc, dram, latency, epilogue, split_k_sum),
        Counts(waves, steps, unit_blocks, tiles_m, tiles_n),
        {
            "occupancy": c.occupancy,
            "waves": waves,
            "tile_fill": rows * columns / (c.block_m * c.block_n),
            "wave_fill": blocks / (unit_blocks * c.units),
        },
    )


def _run_overhead(d: DeviceCoefficients, alignment: Column) -> Column:
    return d.run_overhead_bytes + d.misalignment_overhead * (d.line_bytes - alignment)


def _fetches(once_per_window: Column, overflow: Column) -> Column:
    """How often an operand is fetched: once if it fits the cache, up to once for each window."""
    return _ONE + overflow * np.maximum(once_per_window - _ONE, _ZERO)


def soft_maximum(w: Column, x: Column, y: Column, z: Column) -> Column:
    """The 4-norm: near the maximum, but above it when overlapping terms are close and interfere."""
    largest = np.maximum(np.maximum(w, x), np.maximum(y, z))
    scale = _ONE / largest
    w, x, y, z = (np.square(np.square(each * scale)) for each in (w, x, y, z))
    return largest * np.sqrt(np.sqrt((w + x) + (y + z)))
