"""The analytical model of a grouped GEMM.

All that it knows of the routing is the expected `Load`: a dozen numbers. What depends on neither
sizes nor routing is computed once, as `Rates`. The rest is one pass over the configs in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.grouped.blocks import Blocks
from tilecast.kernels.grouped.problem import GroupedGemm
from tilecast.kernels.grouped.routing import TILE_HEIGHTS, expected_load
from tilecast.kernels.tiling import Column
from tilecast.predictor import selection
from tilecast.predictor.analytical.gemm import coefficients


class GroupedConstants(NamedTuple):
    """Fitted by `benchmarks/calibrate_grouped.py`, so that H100 timings are ranked well."""

    # Time beyond a plain launch.
    start_us: float = 0.35
    # These scale the tiled GEMM's arithmetic, stalls, loads, latency and stores.
    wgmma_factor: float = 1.1
    mma_factor: float = 1.1
    stall_factor: float = 0.35
    load_factor: float = 1.1
    latency_factor: float = 1.2
    store_factor: float = 1.8
    # What starting each contiguous run of a tile's bytes adds to its loads, as bytes.
    load_overhead_bytes: float = 68.0
    # A further share of a step's arithmetic that stalls when a SIMD has only one warp.
    lone_warp_share: float = 0.048
    # Round trips to L2 in a step with two stages, when nothing is loaded ahead for long.
    two_stage_latencies: float = 6.7
    # Scales the time to start and drain a block, and the share of it that others cannot fill.
    block_factor: float = 1.7
    exposed_share: float = 0.14
    # A block that finds no tile and leaves.
    idle_block_us: float = 0.51
    # The least time between the starts of two blocks on the whole device.
    dispatch_us: float = 0.00051
    # The share of the shorter of the two, the last wave and the idle blocks, that is not hidden.
    idle_share: float = 0.39
    # Cycles in each step, for each warp on a SIMD: for a spilled register, and for multiplying one
    # accumulator by its block scales.
    spill_cycles: float = 1.0
    scale_cycles: float = 3.5
    # Round trips to L2 for a step's block scales, which the compiler does not load ahead.
    scale_latencies: float = 0.93
    # The share of DRAM's peak that long runs reach, and the cost of starting one, as extra bytes.
    dram_share: float = 0.96
    run_overhead_bytes: float = 13.0
    # The share of C that is written back before the kernel ends.
    write_back_share: float = 0.84
    # The share of the last cache that keeps operands from one wave to the next.
    usable_cache: float = 0.31
    # Blocks drift apart, so a last wave is this much less distinct after each full one.
    drift: float = 0.14


CONSTANTS = GroupedConstants()
# The tiled GEMM's costs and overheads for AMD are fitted to that vendor's results, and are taken as
# they are. The two kinds of stall are estimates: fitting them to the servers' published winners did
# no better on other layers. AMD's compiler holds a stage in registers, so two do load ahead.
AMD_CONSTANTS = CONSTANTS._replace(
    two_stage_latencies=0.5,
    load_overhead_bytes=94.0,
    run_overhead_bytes=20.0,
    lone_warp_share=0.3,
    scale_cycles=2.0,
    scale_latencies=0.0,
    **{name: 1.0 for name in GroupedConstants._fields if name.endswith("_factor")},
)
_ZERO, _ONE, _HALF = np.float32(0), np.float32(1), np.float32(0.5)


class Rates(NamedTuple):
    """A column for each field. `Tiling` explains the names that it also has."""

    block_m: Column
    block_n: Column
    block_k: Column
    # 1 if a tile's empty rows and columns are multiplied too.
    pads: Column
    group_m: Column
    units: Column
    # Blocks resident on one compute unit.
    occupancy: Column
    # For a block's step: its arithmetic, the waits that others can fill, and DRAM's latency.
    math_us: Column
    stall_us: Column
    latency_us: Column
    # To load one row of A or B in a step, and to store one element of C.
    a_load_us: Column
    b_load_us: Column
    store_us: Column
    block_us: Column
    # For a byte of an operand, with the waste of short runs.
    dram_us: Column
    launch_us: Column
    every_expert: Column


class Work(NamedTuple):
    """What the model knows of a problem, beyond its `tiling_class`. The last four are `Load`."""

    n: Column
    k: Column
    pairs: Column
    rows_of_a: Column
    local_experts: Column
    is_weighted: Column
    rows: Column
    active: Column
    tiles: Sequence[Column]
    deviations: Sequence[Column]

    @classmethod
    def of(cls, numbers: Sequence[Column]) -> Work:
        """From the list that `work_numbers` gives."""
        heights = len(TILE_HEIGHTS)
        plain, by_height = numbers[: -2 * heights], numbers[-2 * heights :]
        return cls._make([*plain, by_height[:heights], by_height[heights:]])


def work_numbers(p: GroupedGemm) -> tuple[float, ...]:
    """The fields of the problem's `Work`, in one flat list."""
    # This is a lookup's hot path, so it reads each field once, and no property.
    tokens, top_k, local_experts, is_down = p.tokens, p.top_k, p.local_experts, p.product == "down"
    if selection.core and not (p.skew or p.counts):
        load = selection.core.uniform_load(tokens, p.experts, top_k, local_experts)
    else:
        rows, active, tiles, deviations = expected_load(p.routing)
        load = (rows, active, *tiles.tolist(), *deviations.tolist())
    pairs = tokens * top_k
    return (p.n, p.k, pairs, pairs if is_down else tokens, local_experts, is_down, *load)


def work_of(problem: GroupedGemm) -> Work:
    return Work.of(list(np.array(work_numbers(problem), np.float32)))


class Terms(NamedTuple):
    """The parts of a time, in microseconds. `compute` to `latency` overlap, and the others add."""

    launch: Column
    compute: Column
    loads: Column
    dram: Column
    latency: Column
    epilogue: Column
    idle_blocks: Column


class GroupedCost(NamedTuple):
    total_us: Column
    terms: Terms
    schedule: dict[str, Column]


def _constants(hardware: Hardware) -> GroupedConstants:
    return CONSTANTS if hardware.vendor == "nvidia" else AMD_CONSTANTS


def rates_of(blocks: Blocks, problem: GroupedGemm, hardware: Hardware) -> Rates:
    """The part of the model that holds for the problem's whole `tiling_class`."""
    speeds, limits, t, k = hardware.speeds, hardware.limits, blocks.tiling, _constants(hardware)
    assert speeds, "there is no model without speeds"
    c = coefficients(t, hardware, problem.inner_variant).candidates
    cycle_us, warps_per_simd = 1 / speeds.clock_mhz, t.warps / limits.simds_per_cu
    sums = t.block_m * t.block_n / (t.warps * limits.warp_size)
    is_scaled = problem.variant.has_block_scales and not hardware.is_cpu
    math = t.math_cycles * np.where(blocks.uses_wgmma, k.wgmma_factor, k.mma_factor)
    trips = k.two_stage_latencies * (blocks.stages == 2) + k.scale_latencies * is_scaled
    stalls = k.scale_cycles * is_scaled * sums * warps_per_simd
    stalls += k.lone_warp_share * math / warps_per_simd
    loading = k.load_factor * t.block_k * (1 + k.load_overhead_bytes / t.b_run_bytes)
    columns = (
        *(t.block_m, t.block_n, t.block_k, t.grain_m == 0, t.group_m, c.units, c.occupancy),
        (math + k.spill_cycles * blocks.spills * warps_per_simd) * cycle_us,
        k.stall_factor * c.stall_us + stalls * cycle_us + trips * speeds.l2_latency_ns / 1e3,
        k.latency_factor * c.latency_us,
        loading * c.a_load_us,
        loading * c.b_load_us,
        k.store_factor * c.store_us,
        k.block_factor * c.block_us,
        (1 + k.run_overhead_bytes / t.b_run_bytes) * 1e-3 / (k.dram_share * speeds.dram_gb_per_s),
        c.launch_us + k.start_us,
        blocks.every_expert,
    )
    return Rates._make(np.array(columns, np.float32))


def grouped_cost(
    r: Rates, work: Work, itemsize: int, hardware: Hardware, refetches: bool = True
) -> GroupedCost:
    """Each config's predicted time, with the terms and the schedule behind it.

    A lookup records it as a `Program`. Without `refetches`, each operand is read from memory once,
    whatever the config's `group_m`.
    """
    constants, n, k = _constants(hardware), work.n, work.k

    def by_height(values: Sequence[Column]) -> Column:
        return sum(x * (r.block_m == each) for x, each in zip(values, TILE_HEIGHTS, strict=True))

    tiles_m = by_height([np.maximum(each, np.float32(1e-3)) for each in work.tiles])
    tiles_n, steps = np.ceil(n / r.block_n), np.ceil(k / r.block_k)
    blocks, slots = tiles_m * tiles_n, r.units * r.occupancy
    # The average tile. Its empty rows are multiplied, but neither loaded nor stored.
    rows, columns = work.rows / tiles_m, n / tiles_n
    tile_fill = rows * columns / (r.block_m * r.block_n)

    # The busiest compute unit sets the time. The more the count of blocks varies from batch to
    # batch, the less sharply it steps up.
    full_waves = np.floor(blocks / slots)
    blur = by_height(work.deviations) * tiles_n / r.units
    blur = np.minimum(3 * blur + constants.drift * full_waves, _ONE)
    last = np.maximum(blocks - full_waves * slots, np.float32(1e-3))
    last_share = last / r.units
    last_per_unit = np.ceil(last_share) + blur * (last_share + _HALF - np.ceil(last_share))
    last_per_unit = np.where(full_waves > 0, last_per_unit, np.maximum(last_per_unit, _ONE))

    worked = steps * np.maximum(r.pads, tile_fill)
    math, stall, latency = worked * r.math_us, worked * r.stall_us, steps * r.latency_us
    loads = steps * (rows * r.a_load_us + columns * r.b_load_us)
    traffic = _least_bytes(work, itemsize, hardware)
    if refetches:
        traffic = _dram_bytes(r, work, itemsize, hardware, tiles_m, tiles_n)
    dram = traffic * r.dram_us / blocks
    store = r.block_m * r.block_n * r.store_us * np.maximum(r.pads * _HALF, tile_fill)

    def wave_us(per_unit: Column, count: Column) -> Column:
        """One wave of `count` blocks. While one starts or ends, the others on its unit work."""
        together, ends = np.maximum(per_unit, _ONE), r.block_us + store
        compute = together * math + (stall + ends) / together
        bound = _soft_maximum(compute, together * (loads + store), count * dram, latency + ends)
        return (bound + constants.exposed_share * ends) * np.minimum(per_unit, _ONE)

    # The grid is for the worst routing. Its spare blocks pass through beside the last wave.
    pairs, most = work.pairs, work.local_experts + _ONE
    groups = np.where(r.every_expert, most, np.minimum(most, pairs))
    grid = (groups + (pairs - groups) / r.block_m) * tiles_n
    each_idle = np.maximum(constants.idle_block_us / slots, np.float32(constants.dispatch_us))
    idle = np.maximum(grid - blocks, _ZERO) * each_idle
    ending = wave_us(last_per_unit, last)
    ending = np.maximum(ending, idle) + constants.idle_share * np.minimum(ending, idle)
    busy = full_waves * wave_us(r.occupancy, slots) + ending
    unit_blocks, waves = full_waves * r.occupancy + last_per_unit, np.ceil(blocks / slots)
    terms = Terms(
        r.launch_us,
        unit_blocks * math + waves * stall,
        unit_blocks * loads,
        blocks * dram,
        waves * latency,
        waves * (r.block_us + store),
        idle,
    )
    schedule = {
        "occupancy": r.occupancy,
        "waves": waves,
        "tile_fill": tile_fill,
        "wave_fill": blocks / (unit_blocks * r.units),
        "blocks": blocks,
        "steps": steps,
    }
    return GroupedCost(r.launch_us + busy, terms, schedule)


def _least_bytes(work: Work, size: int, hardware: Hardware) -> Column:
    """The traffic to memory if the cache kept everything."""
    rows = work.active * work.n + np.minimum(work.rows, work.rows_of_a)
    written = work.pairs * work.n * (_constants(hardware).write_back_share * max(size, 2))
    return rows * work.k * size + written


def _dram_bytes(
    r: Rates, work: Work, size: int, hardware: Hardware, tiles_m: Column, tiles_n: Column
) -> Column:
    """The traffic to memory. Blocks that run together share operands, and so does the cache."""
    limits, constants = hardware.limits, _constants(hardware)
    cache = constants.usable_cache * max(limits.l2_bytes, limits.llc_bytes)
    row_bytes, active = work.k * size, np.maximum(work.active, np.float32(1e-3))
    weight_bytes = row_bytes * work.n
    # Those blocks cover a window of the tiles: `group_m` rows of them, or more if whole rows fit.
    slots = r.units * r.occupancy
    window_m = np.maximum(np.minimum(r.group_m, tiles_m), slots / tiles_n)
    window_n = np.clip(slots / window_m, _ONE, tiles_n)
    window_bytes = row_bytes * work.rows * np.minimum(window_m / tiles_m, _ONE)

    # An expert's weights are fetched again by each window that it reaches into, and a window's
    # rows by each window along N, unless the cache has kept them in between.
    b_fetches = _ONE + np.maximum(tiles_m / active - _ONE, _ZERO) / window_m * _missed(
        weight_bytes * np.maximum(window_m * active / tiles_m, _ONE), cache
    )
    a_bytes = np.minimum(work.rows, work.rows_of_a) * row_bytes
    gathered = (work.rows * row_bytes - a_bytes) * _missed(2 * a_bytes, cache)
    again = (tiles_n / window_n - _ONE) * _missed(2 * window_bytes, cache)
    written = work.pairs * work.n * (constants.write_back_share * max(size, 2))
    fetched = a_bytes + gathered + again * work.rows * row_bytes
    return active * weight_bytes * b_fetches + fetched + written


def _missed(between: Column, cache: float) -> Column:
    """The share of an operand that has left the cache, after so many bytes between two uses."""
    ratio = np.square(between / np.float32(cache))
    return ratio / (_ONE + ratio)


def _soft_maximum(*terms: Column) -> Column:
    """The 4-norm: near the maximum, but above it when overlapping terms are close and interfere."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(each)) for each in terms)))
