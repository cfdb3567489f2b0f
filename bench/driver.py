"""The few calls that a GPU driver must offer. Everything above them is written once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tilecast.hardware_models.present_gpu import Reported
from tilecast.kernels.launch import Launch
from tilecast.kernels.trial import Binary

Enqueue = Callable[[], None]
# Enqueues one launch, given the address of each named buffer and a stream.
Start = Callable[[Mapping[str, int], int], None]


class Driver(Protocol):
    """Work goes to one stream of the driver's own. A failed call raises `DeviceError`,
    which is an `OutOfMemoryError` if that was the cause."""

    @property
    def reported(self) -> Reported: ...

    @property
    def device_id(self) -> str:
        """The same in every process, however each numbers its devices."""

    @property
    def stream(self) -> int: ...

    def current(self) -> AbstractContextManager[None]:
        """Every call below is made inside this. The thread's own device is restored after it."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def owns(self, address: int) -> bool:
        """Whether the address is in this device's memory."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two of host and device memory. Complete on return."""

    def host_flag(self) -> tuple[ctypes.c_int32, int]:
        """A word of host memory, and the address at which running kernels see it."""

    def load(self, binary: Binary) -> Any: ...

    def launcher(self, function: Any, launch: Launch) -> Start:
        """Packs the arguments once, so that enqueueing costs as little as it can."""

    def event(self) -> Any: ...

    def record(self, event: Any) -> None: ...

    def has_happened(self, event: Any) -> bool: ...

    def elapsed_us(self, start: Any, stop: Any) -> float: ...

    def synchronize(self) -> None:
        """Waits for all of this process's work on the device, on every stream."""

    def close(self) -> None: ...
