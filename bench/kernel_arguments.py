"""The `void **kernelParams` of a Triton kernel, built once and pointed at buffers for each call."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilecast.kernels.launch import Launch, Region, Tiles

_C_TYPES: dict[str, Any] = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class TensorMap(Protocol):
    """The copy engine's description of one array."""

    @property
    def memory(self) -> Any: ...

    def point_at(self, address: int) -> None: ...


class KernelArguments:
    """A driver copies the values as it enqueues, so `lock` is held from `point_at` until then."""

    def __init__(self, launch: Launch, maps: Sequence[Callable[[Tiles], TensorMap]] = ()) -> None:
        self._values: list[Any] = []
        self._pointers: list[tuple[str, int, ctypes.c_void_p]] = []
        self._maps: list[tuple[str, int, TensorMap]] = []
        for parameter, argument in zip(launch.kernel.parameters, launch.arguments, strict=True):
            if isinstance(argument, Tiles):
                made = maps[len(self._maps)](argument)
                self._maps.append((argument.buffer, argument.offset_bytes, made))
                self._values.append(made.memory)
                self._values += map(ctypes.c_int32, argument.shape)
                self._values += map(ctypes.c_int64, argument.strides)
            elif isinstance(argument, str | Region):
                region = Region(argument) if isinstance(argument, str) else argument
                self._values.append(pointer := ctypes.c_void_p())
                self._pointers.append((*region, pointer))
            else:
                self._values.append(_C_TYPES.get(parameter.type, ctypes.c_void_p)(argument))
        # Triton appends a global and a profiling scratch pointer, which our kernels never use.
        self._values += [ctypes.c_void_p(), ctypes.c_void_p()]
        self._array = (ctypes.c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        self.address, self.lock = ctypes.addressof(self._array), threading.Lock()

    def point_at(self, addresses: Mapping[str, int]) -> None:
        for name, offset, pointer in self._pointers:
            pointer.value = addresses[name] + offset
        for name, offset, tensor_map in self._maps:
            tensor_map.point_at(addresses[name] + offset)
