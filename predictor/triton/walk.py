"""Walking a kernel's IR with one call's arguments, to count the work that its programs do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilecast.predictor.network import Floats
from tilecast.predictor.triton import indices
from tilecast.predictor.triton.indices import SAMPLES, Index
from tilecast.predictor.triton.ir import Block, Module, Operation, Type, Value
from tilecast.predictor.triton.work import Access, Dot, Reduction, Section, Work

_ACCESSES = {
    **dict.fromkeys(("load", "descriptor_load", "descriptor_gather"), "load"),
    **dict.fromkeys(("store", "descriptor_store", "descriptor_scatter"), "store"),
    **dict.fromkeys(("atomic_rmw", "atomic_cas", "descriptor_reduce"), "atomic"),
}
# Instructions for each element. Any operation that is not listed takes one.
_INSTRUCTIONS = {
    **dict.fromkeys(("constant", "splat", "broadcast", "expand_dims", "reshape", "trans"), 0.0),
    **dict.fromkeys(("bitcast", "make_range", "join", "split", "poison", "trunci", "negf"), 0.0),
    **dict.fromkeys(("mulf", "addf", "subf", "truncf"), 0.7),  # Many fuse, or go in pairs.
    **dict.fromkeys(("divsi", "divui", "remsi", "remui", "extern_elementwise", "erf"), 16.0),
    **dict.fromkeys(("log", "log2", "sin", "cos", "precise_sqrt", "precise_divf"), 16.0),
    **dict.fromkeys(("exp", "divf", "elementwise_inline_asm"), 3.0),
    "gather": 6.0,
}
_SPECIAL = frozenset(("exp", "exp2", "divf", "sqrt", "rsqrt", "extern_elementwise"))
# Neighbouring elements share most of their address arithmetic, and all of a vector's.
_INDEX_SHARE = 0.25
_MOST_GUESSED_TRIPS, _MOST_TRIPS, _WIDEST_VECTOR = 256, 1 << 24, 16
_GOLDEN = (math.sqrt(5) - 1) / 2
# Where each sample lies in a loop, from 0 to 1. Any first 2, 4, 8... are evenly spaced.
_PLACES = np.array([int(f"{at:08b}"[::-1], 2) / SAMPLES for at in range(SAMPLES)])


class Buffer(NamedTuple):
    """The memory behind a pointer parameter."""

    bytes: int
    # Returns its whole numbers, if it holds few enough and they can be read.
    contents: Callable[[], Floats | None] = lambda: None


def work_of(module: Module, values: Sequence[Any], grid: Sequence[int]) -> Work:
    """`values` has a number or a `Buffer` for each of the module's parameters."""
    with np.errstate(all="ignore"):
        return _Walk(module, values, (*map(int, grid), 1, 1, 1)[:3]).work()


class _Walk:
    """Runs each operation once, for all the samples together. `weights` counts each one's runs."""

    def __init__(self, module: Module, values: Sequence[Any], grid: tuple[int, ...]) -> None:
        self._module, self._grid = module, grid
        self._ids = _sampled_programs(grid)
        self._buffers = {at: each for at, each in enumerate(values) if isinstance(each, Buffer)}
        self._known: dict[Value, Index] = {}
        self._sections = [Section(np.ones(SAMPLES))]
        self._section, self._nesting, self._is_known = self._sections[0], 0, True
        for at, (parameter, value) in enumerate(zip(module.parameters, values, strict=True)):
            divisor, base = module.divisors[at], at if parameter.type.is_pointer else None
            if base is not None:
                value, divisor = 0, max(divisor * 8 // max(parameter.type.bits, 8), 1)
            if parameter.type.is_index:
                number = indices.constant(int(value))
                self._known[parameter] = number._replace(
                    divisor=divisor, run_divisor=divisor, base=base
                )

    def work(self) -> Work:
        self._function(self._module.kernel.regions[0])
        extents = {at: each.bytes for at, each in self._buffers.items()}
        return Work(math.prod(self._grid), self._sections, extents, self._is_known)

    def _index(self, value: Value) -> Index:
        return self._known.get(value) or indices.unknown(value.type)

    def _bind(self, values: Sequence[Value], found: Sequence[Index]) -> None:
        self._known.update(zip(values, found, strict=True))

    def _function(self, blocks: Sequence[Block]) -> None:
        """Follows the branches that an early `return` makes. They never form a loop."""
        waiting = {block.label: block for block in blocks}
        jumps = {label: block.operations[-1].jumps() for label, block in waiting.items()}
        weights = {label: np.full(SAMPLES, float(not label)) for label in waiting}
        while waiting:
            later = {target for label in waiting for target, _ in jumps[label]}
            block = waiting.pop(next(label for label in waiting if label not in later))
            self._block(block, weights[block.label])
            last, shares = block.operations[-1], [np.ones(SAMPLES)]
            if last.name == "cond_br":
                # A guard that cannot be computed is taken to let the program through.
                first, second = (len(waiting[label].operations) for label, _ in jumps[block.label])
                taken = self._taken(last.operands[0], float(first > second))
                shares = [taken, 1 - taken]
            for (label, passed), share in zip(jumps[block.label], shares, strict=False):
                arrived = Index((weights[label] > 0).astype(np.int64))
                for argument, value in zip(waiting[label].arguments, passed, strict=True):
                    new = self._index(value)
                    self._known[argument] = indices.chosen(
                        arrived, self._known.get(argument, new), new
                    )
                weights[label] = weights[label] + weights[block.label] * share

    def _taken(self, condition: Value, otherwise: float) -> Floats:
        found = self._index(condition)
        return (found.scalars != 0) * 1.0 if found.is_known else np.full(SAMPLES, otherwise)

    def _block(self, block: Block, weights: Floats) -> list[Index]:
        """Counts the block's work, and returns what it yields."""
        times = float(weights.mean())
        for operation in block.operations:
            name = operation.name
            if name in ("for", "while", "if"):
                {"for": self._for, "while": self._while, "if": self._if}[name](operation, weights)
            elif name in _ACCESSES:
                self._access(operation, weights)
            elif operation.results:
                self._compute(operation, times)
        last = block.operations[-1] if block.operations else None
        is_end = last and last.name in ("yield", "condition")
        return [self._index(each) for each in last.operands] if last and is_end else []

    def _compute(self, operation: Operation, times: float) -> None:
        name, result, section = operation.name, operation.results[0], self._section
        size, cost = result.type.size, _INSTRUCTIONS.get(name, 1.0)
        if name in ("get_program_id", "get_num_programs"):
            axis = "xyz".index(operation.text.split()[0])
            ids = self._ids[axis] if name == "get_program_id" else np.array([self._grid[axis]])
            self._known[result] = Index(ids)
        elif name == "make_tensor_descriptor":
            self._known[result] = self._index(operation.operands[0])
        elif result.type.is_index:
            found = indices.evaluate(operation, [self._index(v) for v in operation.operands])
            self._known[result] = found
            if found.is_known or result.type.is_pointer:
                size, cost = found.values[0].size, cost * (_INDEX_SHARE if size > 1 else 1)
        if name in ("dot", "dot_scaled"):
            section.dots.append(_dot(operation, times))
        elif name in ("reduce", "scan"):
            tile, axis = operation.operands[0].type, operation.number("axis") or 0
            section.reductions.append(Reduction(tile, axis, name == "scan", times))
            steps = len(operation.regions[0][0].operations) - 1
            section.arithmetic[tile.size] += times * steps * (2 if name == "scan" else 1)
        else:
            section.arithmetic[size] += times * cost
            if name in _SPECIAL:
                section.special[size] += times

    def _if(self, operation: Operation, weights: Floats) -> None:
        taken = self._taken(operation.operands[0], 0.5)
        sides = zip(operation.regions, (taken, 1 - taken), strict=False)
        ends = [self._block(region[0], weights * share) for region, share in sides]
        condition = self._index(operation.operands[0])
        for result, *both in zip(operation.results, *ends, strict=False):
            self._known[result] = indices.chosen(condition, *both)

    def _for(self, operation: Operation, weights: Floats) -> None:
        body = operation.regions[0][0]
        first, end, step, *starts = map(self._index, operation.operands)
        trips = self._trips(indices.added(end, first, -1), step)
        places = self._places(trips)
        counter, *carried = body.arguments
        yielded = body.operations[-1].operands if carried else []
        steps = [self._step(*pair) for pair in zip(carried, yielded, strict=True)]
        self._known[counter] = indices.added(first, step, places)
        self._bind(carried, _advanced(starts, steps, places))
        stages = operation.number("tt.num_stages")
        is_innermost = not any(each.name in ("for", "while") for each in operation.inner())
        section = Section(
            weights * trips, operation, _entries(weights, trips), is_innermost, stages
        )
        ends = self._inside(section, body)
        ends = [
            start if step else end for start, step, end in zip(starts, steps, ends, strict=True)
        ]
        self._bind(operation.results, _advanced(ends, steps, trips))

    def _step(self, carried: Value, yielded: Value) -> Index | None:
        """Returns what each trip adds to a value, if that is fixed before the loop."""
        update = yielded.source
        if update and update.name in ("addi", "addptr") and update.operands[0] is carried:
            return self._known.get(update.operands[1])
        return None

    def _while(self, operation: Operation, weights: Floats) -> None:
        """Finds the trips from how far one of them moves the two sides of the condition."""
        test, body = (region[0] for region in operation.regions)
        comparison = test.operations[-1].operands[0].source
        starts, nobody = [self._index(each) for each in operation.operands], np.zeros(SAMPLES)

        def gap(values: Sequence[Index]) -> Index:
            self._bind(test.arguments, values)
            self._bind(body.arguments, self._inside(Section(nobody), test)[1:])
            if not (comparison and comparison.name == "cmpi"):
                return indices.constant(1)._replace(is_known=False)
            x, y = map(self._index, comparison.operands)
            return indices.added(y, x, -1)

        before = gap(starts)
        seconds = self._inside(Section(nobody), body)
        trips = self._trips(before, indices.added(before, gap(seconds), -1))
        steps = [indices.added(b, a, -1) for a, b in zip(starts, seconds, strict=True)]
        gap(_advanced(starts, steps, self._places(trips)))
        self._inside(Section(weights * trips, operation, _entries(weights, trips)), body)
        gap(_advanced(starts, steps, trips))
        self._bind(operation.results, [self._index(each) for each in body.arguments])

    def _trips(self, span: Index, step: Index) -> Floats:
        steps = step.scalars
        trips = np.where(steps == 0, 1, -(-span.scalars // np.where(steps == 0, 1, steps)))
        if span.is_known and step.is_known:
            return np.clip(trips, 0, _MOST_TRIPS)
        self._is_known = False
        return np.clip(np.abs(trips), 1, _MOST_GUESSED_TRIPS)

    def _places(self, trips: Floats) -> Floats:
        """Returns the trip that each sample stands for. Nested loops are sampled out of step."""
        shift = (np.arange(SAMPLES) * self._nesting * _GOLDEN) + 1 / 16
        return ((_PLACES + shift) % 1 * trips).astype(np.int64)

    def _inside(self, section: Section, body: Block) -> list[Index]:
        outer, self._section = self._section, section
        if section.runs.any():
            self._sections.append(section)
        self._nesting += 1
        ends = self._block(body, section.runs)
        self._section, self._nesting = outer, self._nesting - 1
        return ends

    def _access(self, operation: Operation, weights: Floats) -> None:
        kind, operands = _ACCESSES[operation.name], operation.operands
        addresses, times = self._index(operands[0]), float(weights.mean())
        if operation.name.startswith("descriptor"):
            tiles = (each.type for each in (*operation.results, *operands))
            tile = max(tiles, key=lambda each: each.size)
            widest = float(_WIDEST_VECTOR)
            share, pattern = 1.0, (tile.shape[-1] * tile.bits / 8, widest, widest, 1.0)
        else:
            tile, at = operands[0].type._replace(is_pointer=False), 1 if kind == "load" else 2
            is_masked = len(operands) > at and operands[at].type.bits == 1
            mask = self._index(operands[at]) if is_masked else indices.constant(1)
            share = float((weights * mask.share).mean()) / (times or 1)
            pattern = _pattern(addresses, mask, tile)
        if times:
            access = Access(operation, kind, tile, times, share, *pattern, addresses.base)
            self._section.accesses.append(access)
        if operation.name == "load" and tile.is_index:
            buffer = None if addresses.base is None else self._buffers.get(addresses.base)
            self._known[operation.results[0]] = indices.loaded(
                addresses, buffer and buffer.contents()
            )


def _sampled_programs(grid: tuple[int, ...]) -> Sequence[Floats]:
    """Steps through the grid by a stride that shares no factor with it, so each axis is covered."""
    count = max(math.prod(grid), 1)
    stride = max(round(count * _GOLDEN), 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    places = (np.arange(SAMPLES) * stride + count // 2) % count
    return np.unravel_index(places, [max(side, 1) for side in grid], order="F")


def _entries(weights: Floats, trips: Floats) -> float:
    return float((weights * (trips > 0)).mean())


def _advanced(starts: Sequence[Index], steps: Sequence[Index | None], trips: Floats) -> list[Index]:
    pairs = zip(starts, steps, strict=True)
    return [indices.added(start, step, trips) if step else start for start, step in pairs]


def _pattern(addresses: Index, mask: Index, tile: Type) -> tuple[float, float, float, float]:
    """Returns an access's `run_bytes`, `thread_bytes`, `vector_bytes` and `distinct`."""
    first, width = addresses.values[0], max(tile.bits, 8) / 8
    run = held = vector = 1
    distinct = first.size / tile.size
    for axis in (axis for axis, length in enumerate(first.shape) if length > 1):
        line = first[tuple(slice(None) if at == axis else 0 for at in range(first.ndim))]
        steps = np.diff(line)
        distinct *= len(np.unique(line)) / len(line)
        if (length := len(line) // (1 + int(np.count_nonzero(steps != 1)))) > run:
            is_proven = addresses.is_known or length == len(line)
            constancy = mask.constancy[axis] if mask.constancy else length
            run, held = length, min(length, addresses.run_divisor) if is_proven else 1
            vector = min(held, constancy)
    # Rows that follow each other in memory make one run.
    if first.size > run > 1 and np.ptp(first) < first.size:
        run = first.size
    thread_bytes, vector_bytes = (min(each * width, _WIDEST_VECTOR) for each in (held, vector))
    return run * width, thread_bytes, vector_bytes, distinct


def _dot(operation: Operation, times: float) -> Dot:
    a, (*batch, m, n) = operation.operands[0].type, operation.results[0].type.shape
    dtype, passes = {8: "fp8", 16: "fp16"}.get(a.bits, "fp32"), 1
    if a.element == "f32" and "inputPrecision = " in operation.text:
        precision = operation.text.partition("inputPrecision = ")[2].split()[0]
        dtype = {"tf32": "tf32", "bf16": "bf16"}.get(precision[:4], "fp32")
        passes = int(precision.partition("x")[2] or 1)
    return Dot(operation, math.prod(batch), m, n, a.shape[-1], dtype, a.bits, passes, times)
