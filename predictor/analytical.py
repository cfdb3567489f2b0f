"""The analytical model: the definition that the C core follows.

Both work in float32 and in the same order of operations, so they agree to the last bit. Change
them together.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilecast.kernels.gemm import Gemm
from tilecast.kernels.tiling import Column
from tilecast.predictor.coefficients import Coefficients, DeviceCoefficients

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
    """Microseconds. From `compute` to `latency` they overlap, and the others add."""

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


def sizes_of(problem: Gemm, device: DeviceCoefficients) -> Sizes:
    rows = (
        problem.m if device.a_transposed else problem.k,
        problem.k if device.b_transposed else problem.n,
    )
    alignments = (math.gcd(row * int(device.itemsize), int(device.line_bytes)) for row in rows)
    return Sizes(*map(np.float32, (problem.m, problem.n, problem.k, problem.batch, *alignments)))


def cost(model: Coefficients, sizes: Sizes, distinct: tuple[float, float] = (1, 1)) -> Cost:
    """`distinct` is the share of each operand that is no repeat. Only a convolution has less."""
    c, d = model
    m, n, k, batch = sizes[:4]

    # The busiest compute unit sets the time: it runs its blocks in waves of `occupancy`.
    tiles_m, tiles_n = np.ceil(m / c.block_m), np.ceil(n / c.block_n)
    tiles = tiles_m * tiles_n
    blocks = tiles * batch * c.split_k
    steps = np.ceil(np.ceil(k / c.block_k) / c.split_k)
    unit_blocks = np.ceil(blocks / (c.units * c.block_grain)) * c.block_grain
    waves = np.ceil(unit_blocks / (c.occupancy * c.block_grain)) * c.block_grain
    serial_steps = waves * steps

    # The average tile. An edge tile multiplies its padding, but neither loads nor stores it.
    rows, columns = m / tiles_m, n / tiles_n
    padded = (np.ceil(rows / c.grain_m) * c.grain_m) * (np.ceil(columns / c.grain_n) * c.grain_n)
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

    if distinct != (1, 1):
        reads = reads._replace(
            a_bytes=reads.a_bytes * distinct[0], b_bytes=reads.b_bytes * distinct[1]
        )

    # The blocks that run together cover a window of tiles, and share its rows and columns.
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
    main_loop = _soft_maximum(compute, np.maximum(loads, l2), np.maximum(llc, dram), latency)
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
    """Once if the operands fit the cache, rising to once for each window as they overflow it."""
    return _ONE + overflow * np.maximum(once_per_window - _ONE, _ZERO)


def _soft_maximum(w: Column, x: Column, y: Column, z: Column) -> Column:
    """The 4-norm: work that overlaps still interferes when the times are close."""
    largest = np.maximum(np.maximum(w, x), np.maximum(y, z))
    scale = _ONE / largest
    w, x, y, z = (np.square(np.square(each * scale)) for each in (w, x, y, z))
    return largest * np.sqrt(np.sqrt((w + x) + (y + z)))
