"""Estimating the shared memory that the compiler will give one program."""

from __future__ import annotations

from collections.abc import Iterator

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.triton.dataflow import (
    factors,
    is_loaded,
    is_selected,
    origin,
    places,
    product_layouts,
    starts_loop,
)
from tilecast.predictor.triton.ir import Module, Operation, Value
from tilecast.predictor.triton.lowering import Options, is_prefetched, stages_of, uses_warp_groups
from tilecast.predictor.triton.work import Access, Section, Work

# Without warp groups, each warp changes this many bytes at once between two layouts.
_CONVERSION_BYTES = 2048
_ROWS_OF_A_WARP = 16


def shared_bytes(module: Module, work: Work, options: Options, hardware: Hardware) -> float:
    """A section holds its prefetched tiles throughout, and others until their last use."""
    place, end, peak = places(module), len(places(module)), 0.0
    grouped = {
        dot.operation
        for section in work.sections
        for dot in section.dots
        if uses_warp_groups(dot, options, hardware)
    }
    # An asynchronous product keeps its operands through a loop that adds to its sums.
    opening = {
        origin(tile): (0, end)
        for dot in work.sections[0].dots
        if dot.operation in grouped and starts_loop(dot.operation)
        for tile in staged_factors(module, work.sections[0], dot.operation)
    }
    for section in work.sections:
        buffers = _buffers(section, grouped, options, hardware)
        spans = dict(opening) if section.loop else {}
        for dot in (each.operation for each in section.dots):
            for tile in map(origin, staged_factors(module, section, dot)):
                if tile.source in buffers:
                    continue
                made = place[tile.source] if tile.source else place[dot]
                is_earlier = section.loop is not None and made < place[section.loop]
                if dot in grouped:
                    spans[tile] = made, end if section.loop else place[dot]
                elif not is_earlier:
                    spans[tile] = place[dot], place[dot]
        uses = [(*span, _bytes(tile)) for tile, span in spans.items()]
        for access in (each for each in section.accesses if each.operation not in buffers):
            at = place[access.operation]
            uses.append((at, at, _scratch_bytes(module, access, grouped, options)))
        passing = (sum(n for first, last, n in uses if first <= at <= last) for at, _, _ in uses)
        least = 4.0 * options.warps * bool(section.reductions)
        peak = max(peak, sum(buffers.values()) + max((*passing, least)))
    return peak


def staged_factors(module: Module, section: Section, dot: Operation) -> Iterator[Value]:
    """Yields the factors that pass through shared memory.

    The first stays in registers if it is another product's sums, or if a loop computes it plainly.
    """
    first, second = factors(dot)
    stays = first in product_layouts(module) or (section.loop and not is_selected(first))
    if is_loaded(first) or not stays:
        yield first
    yield second


def converted_by(module: Module, access: Access) -> Operation | None:
    """Returns the product in whose layout the tile is before a store, or after a load."""
    operation = access.operation
    if sum(side > 1 for side in access.tile.shape) < 2:
        return None
    tiles = map(origin, (*operation.results, *operation.operands))
    return next(filter(None, map(product_layouts(module).get, tiles)), None)


def _buffers(
    section: Section, grouped: set[Operation], options: Options, hardware: Hardware
) -> dict[Operation | None, float]:
    readers = {origin(each).source: dot for dot in section.dots for each in factors(dot.operation)}
    stages, buffers = stages_of(section, options), dict[Operation | None, float]()
    for access in (each for each in section.accesses if is_prefetched(each, section, options)):
        reader = readers.get(access.operation)
        if hardware.limits.async_copy or reader:
            # An asynchronous product still reads one buffer while the next is filled.
            is_read_in_place = reader is not None and reader.operation in grouped
            buffers[access.operation] = (stages - 1 + is_read_in_place) * access.tile_bytes
    return buffers


def _scratch_bytes(
    module: Module, access: Access, grouped: set[Operation], options: Options
) -> float:
    if access.is_bulk:
        return access.tile_bytes
    if not (product := converted_by(module, access)):
        return 0.0
    if product not in grouped:
        return min(access.tile_bytes, _CONVERSION_BYTES * options.warps)
    return access.tile_bytes * min(_ROWS_OF_A_WARP * options.warps / access.tile.shape[-2], 1)


def _bytes(value: Value) -> float:
    return value.type.size * max(value.type.bits, 8) / 8
