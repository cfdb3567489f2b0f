"""The configs that the implicit GEMM offers for a layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    element,
    power_of_two,
)
from tilecast.kernels.conv.implicit_cost import SHAPE, Tilings, accesses
from tilecast.kernels.conv.implicit_plan import (
    ImplicitPlan,
)
from tilecast.kernels.conv.problem import BACKWARD_DATA
from tilecast.kernels.gemm.tiled_cost import ASYNC_COPY_BYTES
from tilecast.kernels.tiling import (
    MAX_GRID_BLOCKS,
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    Row,
    ceil_div,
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
    # Its values of `SHAPE`, and their configs with no split.
    shapes: Sequence[Row]
    unsplit: Sequence[Row]


def offered(
    in_place: ImplicitPlan, repacked: ImplicitPlan, tilings: Callable[[ImplicitPlan], Tilings]
) -> list[Row]:
    is_thin = in_place.problem.groups > 1 and max(in_place.channels, in_place.filters) < _THIN
    repacks = repacked.copies and not is_thin
    copying = _few(repacked, tilings(repacked), _NARROW_TILES) if repacks else []
    most = _OUTCLASSED_TILES if copying or is_thin else _NARROW_TILES
    return _few(in_place, tilings(in_place), most) + copying


def _few(plan: ImplicitPlan, tilings: Tilings, most: int) -> list[Row]:
    """The plan's configs. If loads are narrow, all are slow, so the `most` least padded do."""
    p, (m, n, k) = plan.problem, plan.sizes
    if plan.workspace_bytes(1) > MAX_WORKSPACE_BYTES:
        return []
    # Whether the gathered image's loads are too narrow to be prefetched.
    gathered = plan.image_vectors["y" if p.direction == BACKWARD_DATA else "x"]
    is_narrow = gathered * element(p).itemsize < ASYNC_COPY_BYTES
    # With little work, small tiles spread it over more of the device.
    steps = ceil_div(k, _SMALL_SIDE * _LEAST_STEPS_PER_SPLIT)
    is_small = plan.tiles(_SMALL_SIDE, _SMALL_SIDE) * steps < tilings.hardware.limits.compute_units
    sizes = (min(m, _LONG_SIDE), min(n, _LONG_SIDE), is_small)
    tiles = _suited(tilings, p.layout, is_narrow, bool(plan.copies), *sizes)
    configs = _with_splits(plan, tiles)
    if not is_narrow:
        return configs
    shapes = dict.fromkeys(config[: len(SHAPE)] for config in configs)
    kept = sorted(shapes, key=lambda shape: plan.tiles(*shape[:2]) * shape[0] * shape[1])[:most]
    return [config for config in configs if config[: len(SHAPE)] in kept]


def _with_splits(plan: ImplicitPlan, tiles: Sequence[_Tile]) -> list[Row]:
    # This is a lookup's longest loop, so it writes out `ceil_div` and `busy_splits`.
    (m, n, k), entries, repack = plan.sizes, plan.entries, int(bool(plan.copies))
    room = (MAX_WORKSPACE_BYTES - plan.copied_bytes) // (plan.partial_size * PARTIAL_SUM_BYTES)
    configs: list[Row] = []
    for rows, columns, fills, most_tiles, shapes, unsplit in tiles:
        if (count := -m // rows * (-n // columns) * entries) > most_tiles:
            configs += unsplit if count <= MAX_GRID_BLOCKS else ()
            continue
        for shape in shapes:
            steps, last = -(-k // shape[2]), 0
            most = min(steps // _LEAST_STEPS_PER_SPLIT, MOST_SPLITS, room)
            for fill in fills:
                wanted = fill // count
                if (
                    splits := -(steps // (-steps // ((wanted if wanted < most else most) or 1)))
                ) > last:
                    configs.append((*shape, last := splits, repack))
    return configs


@lru_cache(maxsize=4096)
def _suited(
    tilings: Tilings, layout: str, is_narrow: bool, repack: bool, m: int, n: int, is_small: bool
) -> Sequence[_Tile]:
    """The tiles that suit the sizes and that do not spill."""

    def suits(side: int, size: int) -> bool:
        awkward = side == 32 and size < 4 * side and size % _SMALL_SIDE != 0
        needed = side >= _SMALL_SIDE or 2 * side >= size or is_small or awkward
        return needed and side <= max(power_of_two(size), 32)

    limits, fitting = tilings.hardware.limits, _fitting(tilings, layout, is_narrow, repack)
    most_sums, found = _MOST_SUMS[tilings.hardware.vendor][tilings.loop.variant.itemsize == 4], []
    for (rows, columns, warps), tile in fitting.items():
        # WGMMA needs this many rows, and may win even where some of them are padding.
        grouped = rows == limits.warp_group_rows and m > 16
        fits = tile.shapes and rows * columns <= most_sums * warps * limits.warp_size
        if fits and (suits(rows, m) or grouped) and suits(columns, n):
            found.append(tile)
    return found or [fitting[_LIGHT_TILE]]


@lru_cache(maxsize=256)
def _fitting(tilings: Tilings, layout: str, is_narrow: bool, repack: bool) -> dict[Row, _Tile]:
    """Every tile, with its shapes that fit shared memory and do not load too much at once."""
    loop, hardware, units = tilings.loop, tilings.hardware, tilings.hardware.limits.compute_units
    kind = (loop.variant.itemsize, hardware, layout, is_narrow)
    every = {tile: list(_shapes(tile, *kind)) for tile in _PIPELINES}
    tilings.add(shape for shapes in every.values() for shape in shapes)

    def fits(shape: Row) -> bool:
        loads = sum(accesses(dict(zip(SHAPE, shape, strict=True)), loop, hardware))
        has_room = tilings.of((*shape, 2)).shared_bytes <= hardware.limits.shared_bytes_per_block
        return bool(has_room and loads <= _MOST_ACCESSES[hardware.vendor])

    def described(rows: int, columns: int, shapes: list[Row]) -> _Tile:
        fills = (units, 2 * units, 4 * units)[: 3 if rows * columns <= _SMALL_SIDE**2 else 2]
        # Partials the size of an image are large, so split only if half of the device would idle.
        most_tiles = (fills[-1] if loop.to_weights else units) // 2
        unsplit = [(*shape, 1, int(repack)) for shape in shapes]
        return _Tile(rows, columns, fills, most_tiles, shapes, unsplit)

    return {tile: described(*tile[:2], list(filter(fits, each))) for tile, each in every.items()}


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
