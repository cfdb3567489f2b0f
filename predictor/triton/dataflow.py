"""What the IR alone says of a kernel's tiles: where each comes from and goes, and its life."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tilecast.predictor.triton.ir import Block, Module, Operation, Value

DOTS = ("dot", "dot_scaled")
_LOOPS = ("for", "while")
# These give another view of a tile, and move nothing.
_VIEWS = ("trans", "reshape", "expand_dims", "broadcast", "splat", "bitcast")
_STORES = ("store", "descriptor_store", "atomic_rmw")
_NOT_ELEMENTWISE = (*DOTS, *_LOOPS, *_STORES, "load", "descriptor_load", "scan", "if", "yield")
# How many of a section's fullest sets of live tiles are kept.
_FULLEST = 3


def _dependents(operation: Operation) -> list[Operation]:
    """Returns the operations that depend on its result, within one trip of its loop."""
    found, seen = [operation], {operation}
    for each in found:
        users = {user for result in each.results for user in result.users} - seen
        seen |= users
        found += (user for user in users if user.name not in _LOOPS)
    return list(seen - {operation})


@lru_cache(maxsize=4096)
def dependent_dots(operation: Operation) -> frozenset[Operation]:
    return frozenset(each for each in _dependents(operation) if each.name in DOTS)


@lru_cache(maxsize=4096)
def feeds_dot_of(loop: Operation, load: Operation) -> bool:
    """Whether a load and a product that needs it both lie in the loop, outside every branch."""
    body = loop.regions[0][0].operations
    return load in body and not dependent_dots(load).isdisjoint(body)


@lru_cache(maxsize=4096)
def starts_loop(operation: Operation) -> bool:
    return any(each.name == "for" for each in _dependents(operation))


def origin(value: Value) -> Value:
    """Returns the tile that a value is a view of."""
    while value.source and value.source.name in _VIEWS:
        value = value.source.operands[0]
    return value


def is_loaded(value: Value) -> bool:
    source = origin(value).source
    return bool(source and source.name.endswith("load"))


@lru_cache(maxsize=4096)
def is_selected(tile: Value) -> bool:
    """Whether a `where` lies between the tile and the loads that it is computed from."""
    found = [tile]
    for source in (each.source for each in found):
        if source and source.name == "select":
            return True
        if source and not source.name.endswith("load"):
            found += (v for v in source.operands if not v.type.is_index and v not in found)
    return False


def factors(dot: Operation) -> tuple[Value, Value]:
    is_scaled = dot.name == "dot_scaled" and "scale" in dot.text.split(",")[0]
    return dot.operands[0], dot.operands[2 if is_scaled else 1]


@lru_cache(maxsize=256)
def places(module: Module) -> dict[Operation, int]:
    """Numbers the kernel's operations in the order of its text."""
    return {operation: at for at, operation in enumerate(module.kernel.inner())}


@lru_cache(maxsize=256)
def product_layouts(module: Module) -> dict[Value, Operation]:
    """Returns the tiles that are spread over threads as a product's sums are, with that product."""
    ties: dict[Value, list[Value]] = defaultdict(list)
    for operation in places(module):
        for one, other in _tied(operation):
            is_uniform = any(
                v.source and v.source.name in ("constant", *_VIEWS) for v in (one, other)
            )
            if one.type.shape == other.type.shape != () and not is_uniform:
                ties[one].append(other)
                ties[other].append(one)
    found: dict[Value, Operation] = {}
    for dot in (each for each in places(module) if each.name in DOTS):
        waiting = [dot.results[0]]
        for tile in waiting:
            if tile not in found:
                found[tile] = dot
                waiting += ties[tile]
    return found


def _tied(operation: Operation) -> Iterator[tuple[Value, Value]]:
    """Yields pairs of values that share a layout if they share a shape."""
    results = operation.results
    if operation.name in DOTS:
        yield from ((results[0], each) for each in operation.operands[2:])
    elif operation.name in ("for", "if"):
        sides = [r[0].operations[-1].operands for r in operation.regions if results]
        if operation.name == "for":
            sides += [operation.operands[3:], operation.regions[0][0].arguments[1:]]
        for side in sides:
            yield from zip(results, side, strict=False)
    elif results and operation.name not in (*_NOT_ELEMENTWISE, *_VIEWS):
        yield from ((results[0], each) for each in operation.operands if not each.type.is_index)


@lru_cache(maxsize=256)
def load_turns(module: Module) -> dict[Operation, int]:
    """Returns how many loads of its section must finish in turn before each load can start.

    A load needs its address. And it is not moved above a store or a product, which need their data.
    """
    turns: dict[Operation, int] = {}

    def visit(operations: Iterable[Operation], ready: dict[Value, int], floor: int) -> int:
        for operation in operations:
            turn = max((ready.get(each, 0) for each in operation.operands), default=0)
            for block in (block for region in operation.regions for block in region):
                if operation.name in _LOOPS:
                    visit(block.operations, {}, 0)
                elif operation.name == "if":
                    floor = visit(block.operations, ready, max(floor, turn))
            if operation.name.endswith(("load", "descriptor_gather")):
                turns[operation] = max(turn, floor)
                turn = turns[operation] + 1
            elif operation.name in (*DOTS, *_STORES, *_LOOPS):
                floor = max(floor, turn)
            if turn:
                ready.update(dict.fromkeys(operation.results, turn))
        return floor

    visit((each for block in module.kernel.regions[0] for each in block.operations), {}, 0)
    return turns


class Tile(NamedTuple):
    """What decides the registers that a live tile takes."""

    shape: tuple[int, ...]
    bits: int
    is_loaded: bool
    # The product whose layout it has. For a vector, that of the tile which it is broadcast to.
    product: Operation | None
    # For a row or a column: the shape of that tile, and whether it lies along the last axis.
    spread: tuple[int, ...] = ()
    is_row: bool = False


class Live(NamedTuple):
    """A section's fullest sets of tiles that are live together."""

    # Between chains of elementwise steps, which can be computed a few elements at a time.
    between: list[Counter[Tile]]
    anywhere: list[Counter[Tile]]
    # Those that a loop hands from one trip to the next.
    carried: Counter[Tile]


@lru_cache(maxsize=256)
def live_tiles(module: Module) -> dict[Operation | None, Live]:
    """Returns the live tiles in each loop, and under None, outside every loop."""
    found: dict[Operation | None, tuple[set[frozenset[Value]], ...]]
    found = defaultdict(lambda: (set(), set()))
    for block in module.kernel.regions[0]:
        for loop, is_between, live in _live_sets(block, frozenset(), None):
            found[loop][not is_between].add(live)
    tiles = {value for both in found.values() for sets in both for live in sets for value in live}
    described = {value: _described(value, product_layouts(module)) for value in tiles}
    bits = {value: value.type.size * value.type.bits for value in tiles}
    order = {value: at for at, value in enumerate(r for o in places(module) for r in o.results)}

    def fullest(sets: set[frozenset[Value]]) -> list[Counter[Tile]]:
        def size(live: frozenset[Value]) -> tuple[int, int]:
            return sum(map(bits.__getitem__, live)), sum(order.get(each, 0) for each in live)

        kept = sorted(sets, key=size)[-_FULLEST:]
        return [Counter(map(described.__getitem__, live)) for live in kept] or [Counter()]

    def carried(loop: Operation | None) -> Counter[Tile]:
        values = _held(loop.regions[0][0].arguments if loop else ())
        return Counter(described[each] for each in values if each in described)

    return {
        loop: Live(fullest(between), fullest(within | between), carried(loop))
        for loop, (between, within) in found.items()
    }


def _described(value: Value, layouts: dict[Value, Operation]) -> Tile:
    shape = value.type.shape
    tile = Tile(shape, value.type.bits, is_loaded(value), layouts.get(value))
    if sum(side > 1 for side in shape) > 1:
        return tile
    waiting, seen = [value], {value}
    for vector in waiting:
        for result in (result for user in vector.users for result in user.results[:1]):
            sides = result.type.shape
            if result.type.size == value.type.size and result not in seen:
                seen.add(result)
                waiting.append(result)
            elif result.source and result.source.name == "broadcast":
                users = (each for user in result.users for each in user.results)
                product = next((layouts[each] for each in users if each in layouts), None)
                return tile._replace(
                    product=product, spread=sides, is_row=vector.type.shape[-1] > 1
                )
    return tile


def _live_sets(
    block: Block, after: frozenset[Value], loop: Operation | None
) -> Iterator[tuple[Operation | None, bool, frozenset[Value]]]:
    """Yields the tiles that are live at each operation. `after` are live beyond the block."""
    live = after
    for operation in reversed(block.operations):
        live = live.difference(operation.results)
        if operation.name in (*_LOOPS, "if"):
            inner = list(operation.inner())
            own = {value for each in inner for value in each.results}
            own |= {v for o in (operation, *inner) for r in o.regions for v in r[0].arguments}
            live |= _held(value for each in inner for value in each.operands) - own
            for each in (each for region in operation.regions for each in region):
                yield from _live_sets(each, live, loop if operation.name == "if" else operation)
        if operation.name == "reduce":
            yield loop, True, live  # Its operand is consumed as it is made.
        live |= _held(operation.operands)
        loaded = _held(operation.results if operation.name.endswith("load") else ())
        yield loop, operation.name in _NOT_ELEMENTWISE, live | loaded


def _held(values: Iterable[Value]) -> frozenset[Value]:
    """Returns the tiles of data behind the values. Indices are cheap to compute again."""
    return frozenset(
        tile
        for tile in (_narrowest(each) for each in values if each.type.shape)
        if tile.type.shape and not tile.type.is_pointer
        if not tile.type.is_index or is_loaded(tile)
        if not (tile.source and tile.source.name == "constant")
        if not (is_loaded(tile) and _only_multiplied(tile))
    )


def _narrowest(value: Value) -> Value:
    """A tile that is widened can be kept narrow, and widened at each use."""
    value = origin(value)
    return (
        origin(value.source.operands[0]) if value.source and value.source.name == "extf" else value
    )


def _only_multiplied(tile: Value) -> bool:
    """Whether a tile goes straight to products, and so can stay in shared memory."""
    return all(
        user.name in DOTS or (user.name in _VIEWS and _only_multiplied(user.results[0]))
        for user in tile.users
    )
