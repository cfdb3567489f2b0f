"""Which configurations of the implicit GEMM are worth offering for a problem."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from types import MappingProxyType

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.applicability import MAX_GRID_BLOCKS, MAX_WORKSPACE_BYTES
from tilecast.kernels.conv.addressing import power_of_two
from tilecast.kernels.conv.implicit_plan import Plan, plan_of
from tilecast.kernels.conv.implicit_profile import accesses, implicit_tiling
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.tiled_space import ASYNC_COPY_BYTES
from tilecast.kernels.tiled_space import KNOBS as GEMM_KNOBS
from tilecast.kernels.tiling import ceil_div

_MOST_SPLITS = 1024
_SHAPE = ("block_m", "block_n", "block_k", "num_warps", "num_stages")
# Any number of splits is legal: it costs no binary, and the best one just fills the device.
KNOBS = MappingProxyType(
    {name: GEMM_KNOBS[name] for name in _SHAPE}
    | {"split_k": tuple(range(1, _MOST_SPLITS + 1)), "repack": (0, 1)}
)
Row = tuple[int, ...]

_MOST_CONFIGS = {"nvidia": 64, "amd": 32}
# Rows, columns and warps.
_TILES = (
    *((128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8), (64, 256, 4), (64, 256, 8)),
    *((128, 64, 4), (128, 64, 8), (256, 64, 4), (256, 64, 8), (64, 128, 4), (64, 64, 4)),
    *((256, 32, 4), (128, 32, 4), (64, 32, 4), (32, 128, 4), (32, 64, 4), (32, 32, 4)),
    *((256, 16, 4), (128, 16, 4), (64, 16, 4), (16, 128, 4), (16, 64, 4), (16, 32, 2), (16, 16, 1)),
)
# The bytes in a row of a step, and the stages. The likeliest come first, and the last may be cut.
_PIPELINES = ((128, 3), (64, 4), (128, 4), (128, 2), (64, 3), (256, 3), (128, 5), (64, 2), (32, 3))
_SHORT_PIPELINES = ((64, 2), (128, 2), (32, 2))
# A side under this is offered only where the problem has little more, or too few tiles.
_SMALL_SIDE = 64
_LEAST_STEPS_PER_SPLIT = 4
# Past these, a thread spills. Each is for matrix instructions, and then for multiply-adds.
_MOST_SUMS = {"nvidia": (128, 64), "amd": (64, 32)}
_MOST_ACCESSES = {"nvidia": 40, "amd": 24}


def implicit_space(problem: Conv, hardware: Hardware) -> list[Row]:
    plans = [plan_of(problem, False)]
    plans += [repacked] if (repacked := plan_of(problem, True)).copies else []
    turns = itertools.zip_longest(*(_fitting(plan, hardware) for plan in plans))
    return [row for turn in turns for row in turn if row][: _MOST_CONFIGS[hardware.vendor]]


def _fitting(plan: Plan, hardware: Hardware) -> list[Row]:
    rows = np.array(list(_rows(plan, hardware)))
    knobs = dict(zip(KNOBS, rows.T, strict=True))
    fits = (
        (
            implicit_tiling(knobs, plan, hardware).shared_bytes
            <= hardware.limits.shared_bytes_per_block
        )
        & (plan.workspace_bytes(knobs["split_k"]) <= MAX_WORKSPACE_BYTES)
        & (plan.tiles(knobs["block_m"], knobs["block_n"]) <= MAX_GRID_BLOCKS)
        & (sum(accesses(knobs, plan, hardware)) <= _MOST_ACCESSES[hardware.vendor])
    )
    return [tuple(row) for row in rows[fits].tolist()]


def _rows(plan: Plan, hardware: Hardware) -> Iterator[Row]:
    variant, k = plan.variant, plan.sizes[2]
    prefetched = max(variant.a_access_bytes, variant.b_access_bytes) >= ASYNC_COPY_BYTES
    gathered = plan.image_vector("y" if plan.problem.direction == "backward_data" else "x")
    prefetched &= gathered * variant.itemsize >= ASYNC_COPY_BYTES
    pipelines = _PIPELINES if prefetched and hardware.vendor == "nvidia" else _SHORT_PIPELINES
    least, tiles = min(KNOBS["block_k"]), list(_tiles(plan, hardware))
    for row_bytes, stages in pipelines:
        depth = row_bytes // variant.itemsize
        # The compiler unrolls a whole step of multiply-adds, so those must stay short.
        deepest = (32 if hardware.vendor == "nvidia" else 16) if variant.itemsize == 4 else 128
        if not least <= depth <= min(max(power_of_two(k), 32), deepest):
            continue
        if stages > max(ceil_div(k, depth) + 1, 2):
            continue
        for rows, columns, warps in tiles:
            for splits in _splits(plan, hardware, plan.tiles(rows, columns), ceil_div(k, depth)):
                yield rows, columns, depth, warps, stages, splits, int(bool(plan.copies))


def _tiles(plan: Plan, hardware: Hardware) -> Iterator[Row]:
    (m, n, k), limits = plan.sizes, hardware.limits
    most_sums = _MOST_SUMS[hardware.vendor][plan.variant.itemsize == 4]
    # With little work, small tiles spread it over more of the device.
    steps = ceil_div(k, _SMALL_SIDE * _LEAST_STEPS_PER_SPLIT)
    is_small = plan.tiles(_SMALL_SIDE, _SMALL_SIDE) * steps < limits.compute_units

    def suits(side: int, size: int) -> bool:
        awkward = side == 32 and size < 4 * side and size % _SMALL_SIDE != 0
        needed = side >= _SMALL_SIDE or 2 * side >= size or is_small or awkward
        return needed and side <= max(power_of_two(size), 32)

    for rows, columns, warps in _TILES:
        # A warp group needs this many rows, and may win even where some are padding.
        grouped = rows == limits.warp_group_rows and m > 16
        fits = rows * columns <= most_sums * warps * limits.warp_size
        if fits and (suits(rows, m) or grouped) and suits(columns, n):
            yield rows, columns, warps


def _splits(plan: Plan, hardware: Hardware, tiles: int, steps: int) -> list[int]:
    """Those that fill the device once and twice. Small tiles share a unit, so they go further."""
    units = hardware.limits.compute_units
    room = (MAX_WORKSPACE_BYTES - plan.copied_bytes) // (plan.plane * 4)
    most = min(steps // _LEAST_STEPS_PER_SPLIT, _MOST_SPLITS, room)
    wanted = (max(min(blocks // tiles, most), 1) for blocks in (units, 2 * units))
    # Rounded so that no split is left without work.
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in wanted})
