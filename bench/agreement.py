"""Which configs of a kernel compute the same thing. With no reference, they vote."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from tilecast.bench.scratch import Operand

Voter = TypeVar("Voter", bound=Hashable)

# As a share of an element's size plus a typical one's. Configs add in different orders, and
# `tl.dot` may round fp32 to tf32 in some of them.
_TOLERANCES = {torch.float64: 2**-20, torch.float32: 2**-7, torch.float16: 2**-6}
_COARSE, _EIGHT_BIT = 2**-4, 2**-2
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Both bound the memory that comparing takes.
_CHUNK_ELEMENTS, _MOST_KEPT = 1 << 24, 4


@dataclass
class _Party(Generic[Voter]):
    voters: list[Voter]
    # By place, the operands that its first voter changed. None once they have been let go.
    outputs: dict[int, Any] | None


class Ballot(Generic[Voter]):
    """The largest party is right. Among equals, it is the one with the most senior voter."""

    def __init__(
        self,
        operands: Sequence[Operand],
        is_compared: Callable[[str], bool],
        seniority: Callable[[Voter], int],
    ) -> None:
        self._operands, self._is_compared, self._seniority = operands, is_compared, seniority
        floats = (each.copy.dtype for each in operands if each.copy.is_floating_point())
        self._tolerance = max((_TOLERANCES.get(dtype, _COARSE) for dtype in floats), default=0.0)
        self._parties: list[_Party[Voter]] = []
        # The places of the operands that any voter changed.
        self.written: set[int] = set()
        # The arguments on which voters have differed.
        self.disputed: set[str] = set()

    @property
    def majority(self) -> list[Voter]:
        return self._parties[0].voters if self._parties else []

    @property
    def dissenters(self) -> list[Voter]:
        return [voter for party in self._parties[1:] for voter in party.voters]

    def cast(self, voter: Voter) -> None:
        """With what the operands' copies now hold."""
        operands = self._operands
        changed = {i for i, each in enumerate(operands) if not same_bits(each.copy, each.original)}
        self.written |= changed
        changed = {place for place in changed if self._is_compared(operands[place].argument)}
        kept = [party for party in self._parties if party.outputs is not None]
        if party := next((each for each in kept if self._agrees(each, changed)), None):
            party.voters.append(voter)
        else:
            if len(kept) >= _MOST_KEPT:
                kept[-1].outputs = None
            self._parties.append(_Party([voter], {i: operands[i].copy.clone() for i in changed}))
        self._parties.sort(key=lambda p: (-len(p.voters), min(map(self._seniority, p.voters))))

    def _agrees(self, party: _Party[Voter], changed: set[int]) -> bool:
        assert party.outputs is not None
        for place in changed | party.outputs.keys():
            operand = self._operands[place]
            theirs = party.outputs.get(place, operand.original)
            if not (same_bits(operand.copy, theirs) or _is_close(operand, theirs, self._tolerance)):
                self.disputed.add(operand.argument)
                return False
        return True


def same_bits(one: Any, other: Any) -> bool:
    bits = _BITS[one.element_size()]
    return all(torch.equal(*pair) for pair in _chunks(one.view(bits), other.view(bits)))


def _is_close(operand: Operand, theirs: Any, tolerance: float) -> bool:
    ours, is_narrow = operand.copy, operand.copy.element_size() == 1
    if not ours.is_floating_point():
        # A quantised value may round either way. Any other whole number is exact.
        if ours.dtype != torch.int8 or not tolerance:
            return False
        return all(bool((x.short() - y.short()).abs().max() <= 1) for x, y in _chunks(ours, theirs))
    tolerance = _EIGHT_BIT if is_narrow else tolerance
    wide = torch.float64 if ours.dtype == torch.float64 else torch.float32
    for chunk in _chunks(ours, theirs, operand.original):
        x, y, before = (each.to(wide) for each in chunk)
        # What neither wrote, or only one, may be any rubbish and says nothing of the scale.
        written = (x != before) & (y != before) & (x == x) & (y == y)
        sizes = torch.minimum(x.abs(), y.abs()).nan_to_num(0, 0, 0) * written
        typical = float(torch.linalg.vector_norm(sizes, dtype=torch.float64))
        typical /= math.sqrt(max(int(written.sum()), 1))
        if not torch.isclose(x, y, tolerance, tolerance * typical, equal_nan=True).all():
            return False
    return True


def _chunks(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    shape, count = tensors[0].shape, math.ceil(tensors[0].numel() / _CHUNK_ELEMENTS)
    if count <= 1:
        return iter([tensors])
    longest = shape.index(max(shape))
    return zip(*(tensor.chunk(count, longest) for tensor in tensors), strict=True)
