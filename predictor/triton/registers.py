"""Estimating the registers that a thread would need not to spill."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.triton.dataflow import Tile, factors, is_loaded, live_tiles, origin, places
from tilecast.predictor.triton.ir import Module, Operation
from tilecast.predictor.triton.lowering import (
    Options,
    instructions,
    is_prefetched,
    uses_warp_groups,
    warp_tile,
)
from tilecast.predictor.triton.work import Section, Work


class _Parts(NamedTuple):
    """What holds one thread's registers in a section. Tiles are counted in words."""

    always: float
    has_products: float
    tiles: float
    # What the steps of an elementwise chain would add, if each were finished before the next.
    steps: float
    # The factors of a product by single warps, and those of them that stay through a loop.
    fragments: float
    kept_fragments: float
    # The instructions that access memory.
    copies: float
    loads_in_loop: float
    loads: float
    stores: float


# The registers for each unit of a part, fitted to the compiler's counts in data/.
_REGISTERS = _Parts(14, 8, 1.0, 0.2, 0.4, 1.5, 1.0, 3.0, 0.6, 1.5)
# A thread holds this many neighbours of a row, and a product takes at most this much of K at once.
_NEIGHBOURS, _DEEPEST_FRAGMENT = 8, 64


def wanted_registers(
    module: Module, work: Work, options: Options, hardware: Hardware, most: float
) -> list[float]:
    """Returns the registers for each section. A thread may have `most`."""
    lanes = hardware.limits.warp_size
    threads, found = options.warps * lanes, []
    warp_tiles: dict[Operation | None, tuple[float, float]] = {
        dot.operation: warp_tile(dot, section, options, hardware)
        for section in work.sections
        for dot in section.dots
    }

    def words(live: Counter[Tile]) -> float:
        return sum(
            n * _words(t, warp_tiles.get(t.product), lanes, threads) for t, n in live.items()
        )

    for section in work.sections:
        live, counts = live_tiles(module)[section.loop], defaultdict[str, float](float)
        between, anywhere = (max(map(words, sets)) for sets in (live.between, live.anywhere))
        for access in section.accesses:
            kind = "copy" if is_prefetched(access, section, options) else access.kind
            counts[kind] += instructions(access, threads)
        is_loop = section.loop is not None
        parts = _Parts(
            *(1, bool(warp_tiles), between, max(anywhere - between, 0)),
            *_fragments(module, section, warp_tiles, options, hardware),
            *(counts["copy"], counts["load"] * is_loop, counts["load"] * (not is_loop)),
            (counts["store"] + counts["atomic"]) * (not is_loop),
        )
        wanted = sum(count * each for count, each in zip(parts, _REGISTERS, strict=True))
        # Sums that cannot all stay in registers are swapped in whole tiles.
        if (carried := words(live.carried)) + _REGISTERS.always > most:
            wanted += carried / 2
        found.append(wanted)
    return found


@lru_cache(maxsize=4096)
def _words(tile: Tile, of_warp: tuple[float, float] | None, lanes: int, threads: int) -> float:
    """`of_warp` is a warp's rows and columns, if the tile has a product's layout."""
    if not tile.spread:
        # With too many warps for the tile, several hold the same sums.
        least = math.prod(of_warp) / lanes if of_warp else 1
        return max(math.prod(tile.shape) / threads, least) * tile.bits / 32
    if of_warp:
        rows, columns = of_warp[0] / 8, of_warp[1] / 4
    else:
        each, width = max(math.prod(tile.spread) / threads, 1), tile.spread[-1]
        columns = max(min(each, _NEIGHBOURS, width), width / threads)
        rows = max(each / columns, 1)
    return (columns if tile.is_row else rows) * max(tile.bits, 16) / 32


def _fragments(
    module: Module,
    section: Section,
    warp_tiles: dict[Operation | None, tuple[float, float]],
    options: Options,
    hardware: Hardware,
) -> tuple[float, float]:
    lanes, place, most, kept = hardware.limits.warp_size, places(module), 0.0, {}
    for dot in (each for each in section.dots if not uses_warp_groups(each, options, hardware)):
        sides = warp_tiles[dot.operation]
        if dot.dtype == "fp32":
            # Without a matrix unit, a thread reads whole rows and columns for its own sums.
            most = max(most, 1.5 * dot.k * math.sqrt(max(dot.m * dot.n / options.warps / lanes, 1)))
            continue
        most = max(most, min(dot.k, _DEEPEST_FRAGMENT) * dot.bits / 32 * sum(sides) / lanes)
        for tile, side in zip(map(origin, factors(dot.operation)), sides, strict=True):
            if section.loop and tile.source and is_loaded(tile):
                is_earlier = place[tile.source] < place[section.loop]
                kept[tile] = is_earlier * dot.k * dot.bits / 32 * side / lanes
    return most, sum(kept.values())
