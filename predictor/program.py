"""Records a model that is written in numpy, so that the C core can run it.

The model is called once, with stand-ins for a problem's sizes. Whatever does not depend on them is
computed then, by numpy. The rest is recorded as steps in float32, and `_program.h` runs those over
the candidates, with the bits that numpy gives. So a model is written once, and must not branch on a
size.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilecast.predictor import selection
from tilecast.predictor.correction import rough_log2
from tilecast.predictor.network import Floats
from tilecast.predictor.selection import Rows

# Common pairs of an inner and an outer operation, as one step. Each is still rounded by itself.
_JOINED: dict[Any, Callable[..., Any]] = {
    (np.multiply, np.add): lambda x, y, z: x * y + z,
    (np.multiply, np.multiply): lambda x, y, z: x * y * z,
    (np.divide, np.ceil): lambda x, y: np.ceil(x / y),
    (np.square, np.square): lambda x: np.square(np.square(x)),
}
# In the order of `_program.h`. A truth value is 0 or 1.
_OPERATIONS: tuple[Any, ...] = (
    *(np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum),
    *(np.less, np.less_equal, np.equal, np.ceil, np.floor),
    *(np.square, np.sqrt, rough_log2, np.where),
    *_JOINED.values(),
)
_REWRITTEN: dict[Any, Callable[..., Any]] = {
    np.greater: lambda x, y: np.less(y, x),
    np.greater_equal: lambda x, y: np.less_equal(y, x),
    np.not_equal: lambda x, y: 1 - np.equal(x, y),
    np.bitwise_and: np.minimum,
    np.bitwise_or: np.maximum,
    np.floor_divide: lambda x, y: np.floor(x / y),
    np.invert: lambda x: 1 - x,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
# For these operations, a second operand that leaves the first as it is.
_NEUTRAL = {np.add: 0, np.subtract: 0, np.multiply: 1, np.divide: 1}
_CHUNK = 64


class Traced(NDArrayOperatorsMixin):
    """A value in a model that is being recorded: a constant, an input or a step's result."""

    def __init__(
        self,
        known: dict[Hashable, Traced],
        varies: bool,
        operation: Any = None,
        operands: Sequence[Traced] = (),
        constant: Floats = None,
    ) -> None:
        """`varies` tells whether it differs among candidates. `known` has the model's values."""
        self.known, self.varies, self.constant = known, varies, constant
        self.operation, self.operands = operation, operands

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        # A traced value never changes, so `x += y` makes a new one.
        return self.applied(ufunc, inputs) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return self.applied(function, inputs)

    def __bool__(self) -> bool:
        raise TypeError("a recorded model must not branch on a size; use np.where")

    def applied(self, operation: Any, inputs: Sequence[Any]) -> Any:
        if operation in _REWRITTEN:
            return _REWRITTEN[operation](*inputs)
        if operation not in _OPERATIONS:
            raise TypeError(f"{operation.__name__} cannot be recorded")
        operands = [self.like(each) for each in inputs]
        if operation in (np.add, np.multiply) and operands[0].constant is not None:
            operands.reverse()
        last = operands[-1]
        if operation in _NEUTRAL and not last.varies and last.constant == _NEUTRAL[operation]:
            return operands[0]
        made = Traced(self.known, any(each.varies for each in operands), operation, operands)
        return self.known.setdefault((operation, *map(id, operands)), made)

    def like(self, value: Any) -> Traced:
        """The value as a part of this model. A column that is all one number is that number."""
        if isinstance(value, Traced):
            return value
        array = np.asarray(value, np.float32)
        if array.size and (array == array.flat[0]).all():
            array = np.asarray(array.flat[0])
        made = Traced(self.known, array.ndim > 0, constant=array)
        return self.known.setdefault(array.tobytes(), made)


def log2(values: Any) -> Any:
    """`rough_log2`, for a model that may be recorded."""
    is_traced = isinstance(values, Traced)
    return values.applied(rough_log2, [values]) if is_traced else rough_log2(values)


def stacked(columns: Sequence[Any], count: int) -> Floats:
    """A model's outputs as an array's rows. Each is a column, or one number for all."""
    array = np.empty((len(columns), count), np.float32)
    for row, column in zip(array, columns, strict=True):
        row[:] = column
    return array


def columns_of(packed: Sequence[bytes]) -> Floats:
    """Columns, from each candidate's numbers in float32."""
    return np.frombuffer(b"".join(packed), np.float32).reshape(len(packed), -1).T


class _Recording(NamedTuple):
    columns: list[Traced]
    given: list[Traced]
    sizes: list[Traced]
    constants: list[Traced]
    # Those that all candidates share come first.
    steps: list[Traced]
    outputs: list[Traced]


class Program:
    """A recorded model of `count` candidates.

    `model` takes `sizes` numbers and then `given` columns, and returns a list of columns.
    """

    def __init__(
        self, model: Callable[..., Iterable[Any]], count: int, sizes: int, given: int = 0
    ) -> None:
        known: dict[Hashable, Traced] = {}
        inputs = [Traced(known, varies=place >= sizes) for place in range(sizes + given)]
        outputs = [inputs[0].like(each) for each in model(*inputs)]
        used = _needed(list(known.values()), outputs)
        self._count = count
        self._recording = _Recording(
            [each for each in used if not each.operation and each.varies],
            inputs[sizes:],
            inputs[:sizes],
            [each for each in used if not each.operation and not each.varies],
            sorted((each for each in used if each.operation), key=lambda each: each.varies),
            outputs,
        )
        core = selection.core
        self.compiled = core.Program(*self._packed()) if core else None
        self.run = self.compiled.run if self.compiled else self._run

    def _run(
        self,
        sizes: tuple[Any, ...],
        rows: Rows | None,
        given: Floats,
        packed: Sequence[bytes] = (),
        /,
    ) -> Floats:
        """The outputs for the `rows`, or for all, as an array's rows. A single output is flat.

        `given` has the given columns for just those candidates, or is None. A model with no columns
        of its own serves any number of candidates, whose last given columns come `packed`.
        """
        r, count = self._recording, self._count if rows is None else len(rows)
        if packed:
            count, last = len(packed), columns_of(packed)
            given = last if given is None else np.concatenate((given, last))
        values = {id(each): each.constant for each in r.constants}
        values |= {id(e): e.constant if rows is None else e.constant[rows] for e in r.columns}
        values |= zip(map(id, r.sizes), np.array(sizes, float).astype(np.float32), strict=True)
        if r.given:
            values |= zip(map(id, r.given), given.reshape(len(r.given), count), strict=True)
        for step in r.steps:
            result = step.operation(*(values[id(each)] for each in step.operands))
            values[id(step)] = np.asarray(result, np.float32)
        outputs = stacked([values[id(each)] for each in r.outputs], count)
        return outputs[0] if len(outputs) == 1 else outputs

    def _packed(self) -> tuple[object, ...]:
        """Its numbers, in the order of the `Program` struct of `_program.h`."""
        r = self._recording
        slots, slot_count = _slots(r)
        steps = [
            [_OPERATIONS.index(e.operation), *(slots[id(x)] for x in (e, *e.operands)), 0, 0][:5]
            for e in r.steps
        ]
        columns = stacked([each.constant for each in r.columns], self._count)
        places = np.arange(self._count, dtype=np.int32)
        if not r.given:
            seen: dict[bytes, int] = {}
            places[:] = [seen.setdefault(row.tobytes(), len(seen)) for row in columns.T]
        distinct = int(places.max(initial=-1)) + 1
        chunks = -(-distinct // _CHUNK)
        stored = np.ones((len(r.columns), chunks * _CHUNK), np.float32)
        stored[:, places] = columns
        memory = np.ones((slot_count, _CHUNK), np.float32)
        for each in r.constants:
            memory[slots[id(each)]] = each.constant
        return (
            *(self._count, distinct, len(r.columns), len(r.given), len(r.sizes), slot_count),
            *(len(r.outputs), len(steps), sum(not each.varies for each in r.steps)),
            np.array(steps, np.int32),
            np.array([slots[id(each)] for each in r.outputs], np.int32),
            places,
            stored.reshape(len(r.columns), chunks, _CHUNK).swapaxes(0, 1).copy(),
            memory,
        )


def _needed(values: list[Traced], outputs: list[Traced]) -> list[Traced]:
    """The values that lead to the outputs, once pairs of steps have been joined."""
    uses = Counter(map(id, outputs))
    for each in reversed(values):
        uses.update(map(id, each.operands if uses[id(each)] else ()))
    for outer in (each for each in values if uses[id(each)]):
        for place, inner in enumerate(outer.operands):
            joined = _JOINED.get((inner.operation, outer.operation))
            if joined and uses[id(inner)] == 1 and inner.varies == outer.varies:
                others = (*outer.operands[:place], *outer.operands[place + 1 :])
                outer.operation, outer.operands = joined, (*inner.operands, *others)
                uses[id(inner)] = 0
                break
    return [each for each in values if uses[id(each)]]


def _slots(r: _Recording) -> tuple[dict[int, int], int]:
    """Each value's slot, and their count. Slots are used again, so that all fit the first cache."""
    numbers = itertools.count()
    slots = {id(each): next(numbers) for each in (*r.columns, *r.given, *r.sizes, *r.constants)}
    last_use = {id(x): step for step in r.steps for x in step.operands}
    kept = {*slots, *map(id, r.outputs)}
    # A shared value must outlast every chunk of candidates.
    kept |= {id(x) for step in r.steps if step.varies for x in step.operands if not x.varies}
    free: list[int] = []
    for step in r.steps:
        slots[id(step)] = free.pop() if free else next(numbers)
        ended = {id(x) for x in step.operands if last_use[id(x)] is step} - kept
        free += sorted(slots[each] for each in ended)
    return slots, next(numbers)
