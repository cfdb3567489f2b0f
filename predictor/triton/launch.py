"""From the arguments of launches to what they write, and to what they ask of the GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.network import Floats
from tilecast.predictor.triton.demand import Demand, demand_of
from tilecast.predictor.triton.front_end import FrontEnd
from tilecast.predictor.triton.lowering import Options
from tilecast.predictor.triton.walk import Buffer, work_of
from tilecast.predictor.triton.work import Work
from tilecast.predictor.triton.writes import written_parameters

# A table of whole numbers is read if it has at most this many, since it may hold loops' bounds.
MOST_NUMBERS = 1 << 18
# Triton's own defaults.
_WARPS, _STAGES = 4, {"nvidia": 3, "amd": 2}


class LaunchReader:
    """Reads launches of one `triton.jit` function on the same tensors.

    `arguments` always has the kernel's and the compiler's, by name. Reading a tensor's numbers
    waits for its device, so that is done only with `may_read`.
    """

    def __init__(self, function: Any, hardware: Hardware, may_read: bool = True) -> None:
        self._hardware, self._may_read = hardware, may_read
        self.front_end = FrontEnd(function, hardware)
        # By the tensor's `id`. Holding the tensor keeps that from being used again.
        self._buffers: dict[int, tuple[Any, Buffer]] = {}
        self._works: dict[tuple[Any, ...], Work] = {}

    def written(self, arguments: Mapping[str, Any]) -> frozenset[str] | None:
        """Returns the arguments that it may write through, or None if it may write anywhere."""
        reading = self.front_end.read(arguments)
        places = written_parameters(reading.module)
        return None if places is None else frozenset(reading.names[at] for at in places)

    def demand(self, arguments: Mapping[str, Any], grid: Sequence[int]) -> Demand:
        module, _, given = self.front_end.read(arguments)
        pairs = zip(module.parameters, given, strict=True)
        values = tuple(self._buffer(each) if p.type.is_pointer else each for p, each in pairs)
        if (key := (module, values, *grid)) not in self._works:
            self._works[key] = work_of(module, values, grid)
        stages = arguments.get("num_stages")
        options = Options(
            arguments.get("num_warps") or _WARPS,
            _STAGES[self._hardware.vendor] if stages is None else max(stages, 1),
            arguments.get("maxnreg"),
        )
        return demand_of(module, self._works[key], options, self._hardware)

    def _buffer(self, argument: Any) -> Buffer | None:
        # A tensor descriptor, and a tensor that `triton.reinterpret` wraps, have a `base`.
        tensor = getattr(argument, "base", argument)
        if not hasattr(tensor, "element_size"):
            return None
        if id(tensor) not in self._buffers:
            sides = list(zip(tensor.shape, tensor.stride(), strict=True))
            count = int(np.prod([length for length, step in sides if step]))
            span = 1 + sum((length - 1) * step for length, step in sides) if count else 0
            is_table = str(tensor.dtype).endswith(("int32", "int64")) and span <= MOST_NUMBERS
            buffer = Buffer(count * tensor.element_size())
            if is_table and self._may_read and not tensor.is_meta:
                buffer = buffer._replace(contents=cache(partial(_numbers, tensor, span)))
            self._buffers[id(tensor)] = tensor, buffer
        return self._buffers[id(tensor)][1]


def _numbers(tensor: Any, span: int) -> Floats:
    return tensor.as_strided((span,), (1,)).cpu().numpy().astype(np.int64)
