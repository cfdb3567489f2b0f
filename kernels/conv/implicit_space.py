"""The configs that the implicit GEMM offers for a layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    power_of_two,
)
from tilecast.kernels.conv.choice import Choice
from tilecast.kernels.conv.implicit_cost import SHAPE, Shape, Shapes, accesses
from tilecast.kernels.conv.implicit_plan import (
    ImplicitPlan,
)
from tilecast.kernels.tiling import (
    MAX_GRID_BLOCKS,
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    Row,
)

MOST_SPLITS = 1024
# For each tile's rows, columns and warps: the offered bytes of K in a step, and stages. Each entry
# costs a binary for every kind of layer. NCHW has three times as many kinds, so it gets only the
# first.
_PIPELINES = {
    (128, 128, 4): ((128, 3), (64, 4), (128, 2)),
    (128, 128, 8): ((64, 3), (128, 3), (128, 5)),
    (128, 256, 8): ((128, 3), (128, 4)),
    (256, 128, 8): ((128, 3), (128, 4)),
    (256, 64, 4): ((64, 4), (128, 2)),
    (128, 64, 4): ((128, 3), (64, 3), (128, 4)),
    (64, 256, 4): ((64, 4),),
    (64, 128, 4): ((128, 3), (64, 3)),
    (64, 64, 4): ((64, 4), (128, 4)),
    (128, 32, 4): ((64, 4), (128, 3)),
    (64, 32, 4): ((128, 4),),
    (32, 64, 4): ((128, 4),),
    (32, 32, 4): ((128, 4),),
    (128, 16, 4): ((64, 3),),
    (16, 64, 4): ((128, 3),),
    (16, 16, 1): ((64, 3),),
}
# For AMD GPUs, and for loads too narrow to be copied asynchronously.
_SHORT_PIPELINES = ((64, 2), (128, 2))
# How many tiles are offered with narrow loads, and how many if repacking or the direct kernel is
# expected to win anyway.
_NARROW_TILES, _OUTCLASSED_TILES = 4, 1
# The fallback when every tile that suits the problem would spill.
_LIGHT_TILE = (32, 32, 4)
# With groups of fewer channels than this, nearly all of a tile is padding.
_THIN = 4
# A tile side under this is offered only for a problem that is about as small, or has few tiles.
_SMALL_SIDE = 64
_LEAST_STEPS_PER_SPLIT = 4
# A thread spills with more accumulators (with tensor cores, and with FMAs) or more loads a step.
_MOST_SUMS = {"nvidia": (128, 64), "amd": (64, 32)}
_MOST_ACCESSES = {"nvidia": 40, "amd": 24}
# A longer side of the problem suits the same tiles as this one.
_LONG_SIDE = 129


class _Tile(NamedTuple):
    rows: int
    columns: int
    # The blocks to aim for on the device: one or two for each compute unit, or four small ones.
    fills: Row
    # With more tiles than this, it is not split.
    most_tiles: int
    # Each shape with its `block_k`, and their choices with no split.
    shapes: Sequence[tuple[int, Shape]]
    unsplit: Sequence[Choice]


def offered(plan: ImplicitPlan, shapes: Shapes, is_outclassed: bool) -> list[Choice]:
    """The plan's choices. If loads are narrow, all are slow, so the few least padded will do."""
    if plan.workspace_bytes(1) > MAX_WORKSPACE_BYTES:
        return []
    m, n, k = plan.sizes
    # With little work, small tiles spread it over more of the device.
    steps = -(-k // (_SMALL_SIDE * _LEAST_STEPS_PER_SPLIT))
    is_small = plan.tiles(_SMALL_SIDE, _SMALL_SIDE) * steps < shapes.hardware.limits.compute_units
    tiles = _suited(shapes, plan.problem.layout, min(m, _LONG_SIDE), min(n, _LONG_SIDE), is_small)
    choices = _with_splits(plan, tiles)
    if not plan.loop.is_narrow:
        return choices
    every = dict.fromkeys(each.candidate.values[: len(SHAPE)] for each in choices)
    in_order = sorted(every, key=lambda shape: plan.tiles(*shape[:2]) * shape[0] * shape[1])
    kept = in_order[: _OUTCLASSED_TILES if is_outclassed or is_thin(plan) else _NARROW_TILES]
    return [each for each in choices if each.candidate.values[: len(SHAPE)] in kept]


def is_thin(plan: ImplicitPlan) -> bool:
    return plan.problem.groups > 1 and max(plan.channels, plan.filters) < _THIN


def _with_splits(plan: ImplicitPlan, tiles: Sequence[_Tile]) -> list[Choice]:
    # This is a lookup's longest loop, so it writes out `ceil_div`, `busy_splits` and `min`.
    (m, n, k), entries = plan.sizes, plan.entries
    room = (MAX_WORKSPACE_BYTES - plan.copied_bytes) // (plan.partial_size * PARTIAL_SUM_BYTES)
    room = min(room, MOST_SPLITS)
    choices: list[Choice] = []
    for rows, columns, fills, most_tiles, shapes, unsplit in tiles:
        if (count := -m // rows * (-n // columns) * entries) > most_tiles:
            choices += unsplit if count <= MAX_GRID_BLOCKS else ()
            continue
        for depth, shape in shapes:
            steps, last = -(-k // depth), 0
            most = steps // _LEAST_STEPS_PER_SPLIT
            most = most if most < room else room
            for fill in fills:
                wanted = fill // count
                splits = -(steps // (-steps // ((wanted if wanted < most else most) or 1)))
                if splits > last:
                    choices.append(shape[last := splits])
                if wanted >= most:
                    break
    return choices


@lru_cache(maxsize=4096)
def _suited(shapes: Shapes, layout: str, m: int, n: int, is_small: bool) -> Sequence[_Tile]:
    """The tiles that suit the sizes and that do not spill."""

    def suits(side: int, size: int) -> bool:
        awkward = side == 32 and size < 4 * side and size % _SMALL_SIDE != 0
        needed = side >= _SMALL_SIDE or 2 * side >= size or is_small or awkward
        return needed and side <= max(power_of_two(size), 32)

    limits, fitting = shapes.hardware.limits, _fitting(shapes, layout)
    most_sums, found = _MOST_SUMS[shapes.hardware.vendor][shapes.loop.variant.itemsize == 4], []
    for (rows, columns, warps), tile in fitting.items():
        # WGMMA needs this many rows, and may win even where some of them are padding.
        grouped = rows == limits.warp_group_rows and m > 16
        fits = tile.shapes and rows * columns <= most_sums * warps * limits.warp_size
        if fits and (suits(rows, m) or grouped) and suits(columns, n):
            found.append(tile)
    return found or [fitting[_LIGHT_TILE]]


@lru_cache(maxsize=256)
def _fitting(shapes: Shapes, layout: str) -> dict[Row, _Tile]:
    """Every tile, with its shapes that fit shared memory and do not load too much at once."""
    loop, hardware, units = shapes.loop, shapes.hardware, shapes.hardware.limits.compute_units
    kind = (loop.variant.itemsize, hardware, layout, loop.is_narrow)
    every = {tile: list(_shapes(tile, *kind)) for tile in _PIPELINES}
    shapes.of([shape for each in every.values() for shape in each])

    def fits(shape: Shape) -> bool:
        loads = sum(accesses(dict(zip(SHAPE, shape.knobs, strict=True)), loop, hardware))
        has_room = shape.tiling(2).shared_bytes <= hardware.limits.shared_bytes_per_block
        return bool(has_room and loads <= _MOST_ACCESSES[hardware.vendor])

    def described(rows: int, columns: int, knobs: list[Row]) -> _Tile:
        fills = (units, 2 * units, 4 * units)[: 3 if rows * columns <= _SMALL_SIDE**2 else 2]
        # Partials the size of an image are large, so split only if half of the device would idle.
        most_tiles = (fills[-1] if loop.to_weights else units) // 2
        kept = [(shape.knobs[2], shape) for shape in shapes.of(knobs) if fits(shape)]
        return _Tile(rows, columns, fills, most_tiles, kept, [shape[1] for _, shape in kept])

    return {tile: described(*tile[:2], each) for tile, each in every.items()}


def _shapes(
    tile: tuple[int, int, int], itemsize: int, hardware: Hardware, layout: str, is_narrow: bool
) -> Iterator[Row]:
    # The compiler unrolls a whole step of multiply-adds, so those must stay short.
    deepest = (32 if hardware.vendor == "nvidia" else 16) if itemsize == 4 else 128
    pipelines: Sequence[Row] = _PIPELINES[tile]
    if is_narrow:
        pipelines = _SHORT_PIPELINES[:1]
    elif hardware.vendor != "nvidia":
        pipelines = _SHORT_PIPELINES
    elif layout == "NCHW":
        pipelines = pipelines[:1]
    rows, columns, warps = tile
    for row_bytes, stages in pipelines:
        if (depth := row_bytes // itemsize) <= deepest:
            yield rows, columns, depth, warps, stages
