"""A built candidate that enqueues on its caller's stream and memory, and never waits."""

from __future__ import annotations

from collections.abc import Sequence

from tilecast.bench.driver import Driver, Start
from tilecast.hardware_models.errors import DeviceError


class Launcher:
    """Addresses are of dense arrays, aligned to 16 bytes. Safe to share between threads."""

    def __init__(self, driver: Driver, steps: Sequence[Start], workspace_bytes: int) -> None:
        self._driver, self._steps, self.workspace_bytes = driver, steps, workspace_bytes

    def __call__(
        self,
        stream: int,
        a: int,
        b: int,
        c: int,
        workspace: int = 0,
        bias: int = 0,
        scale_a: int = 0,
        scale_b: int = 0,
    ) -> None:
        addresses = {
            "a": a, "b": b, "c": c, "workspace": workspace,
            "bias": bias, "scale_a": scale_a, "scale_b": scale_b,
        }  # fmt: skip
        for step in self._steps:
            try:
                step(addresses, stream)
            except DeviceError:
                # A thread has no context until its first call to the runtime.
                with self._driver.current():
                    step(addresses, stream)
