"""Copies of a call's PyTorch tensors, so that trials never write to the caller's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

# Kernels are compiled for their pointers' alignment, so a copy keeps its address modulo this.
_ALIGNMENT = 256


class NoScratchError(Exception):
    """The arguments cannot be copied."""


class Operand(NamedTuple):
    argument: str
    original: Any
    copy: Any
    # Which block of memory it lies in. Operands that may alias share one.
    block: int


class Scratch:
    """Whole storages are copied, because a kernel is given a pointer and may pass a view's end."""

    def __init__(self, arguments: Mapping[str, Any], room_bytes: float) -> None:
        self._arguments = arguments
        found = [(name, each) for name, value in arguments.items() for each in tensors_in(value)]
        if alien := next((name for name, each in found if not torch.is_tensor(each)), None):
            raise NoScratchError(f"{alien} is not a PyTorch tensor")
        found = [(name, tensor) for name, tensor in found if tensor.data_ptr()]
        blocks = _overlapping([_bytes_of(tensor) for _, tensor in found])
        if (need := sum(_end(block) - block[0].data_ptr() for block in blocks)) > room_bytes:
            raise NoScratchError(f"copies of its tensors need {need:,} bytes, which are not free")
        # For each block, pairs of a copy's bytes and the original's.
        self._blocks: list[list[tuple[Any, Any]]] = []
        self._copies: dict[int, Any] = {}
        self.operands: list[Operand] = []
        for block in blocks:
            self._copy(block, found)

    def arguments(self) -> dict[str, Any]:
        """With new descriptors each time, since a config's hook sets their block shapes."""

        def swap(tensor: Any) -> Any:
            return self._copies.get(id(tensor), tensor)

        return {name: _rebuilt(value, swap) for name, value in self._arguments.items()}

    def restore(self, operands: Collection[Operand]) -> None:
        for block in {operand.block for operand in operands}:
            for ours, theirs in self._blocks[block]:
                ours.copy_(theirs)

    def _copy(self, block: list[Any], found: list[tuple[str, Any]]) -> None:
        first, end = block[0], _end(block)
        start = first.data_ptr() // _ALIGNMENT * _ALIGNMENT
        pinned = first.is_cpu and torch.cuda.is_available() and first.is_pinned()
        memory = torch.empty(end - start, dtype=torch.uint8, device=first.device, pin_memory=pinned)
        pairs = [(memory.narrow(0, each.data_ptr() - start, len(each)), each) for each in block]
        for name, tensor in found:
            if tensor.device == first.device and first.data_ptr() <= tensor.data_ptr() < end:
                offset = (tensor.data_ptr() - start) // tensor.element_size()
                twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                twin.set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())
                self._copies[id(tensor)] = twin
                self.operands.append(Operand(name, tensor.detach(), twin, len(self._blocks)))
        self._blocks.append(pairs)


def tensors_in(value: Any) -> Iterator[Any]:
    """Tensor descriptors and `triton.reinterpret` keep their tensor in `base`."""
    if isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)
    elif torch.is_tensor(base := getattr(value, "base", None)):
        yield base
    elif hasattr(value, "data_ptr"):
        yield value


def _rebuilt(value: Any, swap: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_rebuilt(each, swap) for each in value)
    if torch.is_tensor(getattr(value, "base", None)):
        wrapper = copy.copy(value)
        wrapper.base = swap(value.base)
        return wrapper
    return swap(value)


def _bytes_of(tensor: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _overlapping(storages: list[Any]) -> list[list[Any]]:
    """By address, since DLPack gives one piece of memory several storages."""
    distinct = {(str(each.device), each.data_ptr(), len(each)): each for each in storages}
    blocks: list[list[Any]] = []
    for _, each in sorted(distinct.items()):
        if blocks and blocks[-1][0].device == each.device and each.data_ptr() < _end(blocks[-1]):
            blocks[-1].append(each)
        else:
            blocks.append([each])
    return blocks


def _end(block: list[Any]) -> int:
    return int(max(each.data_ptr() + len(each) for each in block))
