"""Turns on a device, among the processes of one host."""

from __future__ import annotations

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilecast.hardware_models.errors import warn

_POLL_S = 0.002
_PATIENCE_S = 60.0


class TurnMissedError(Exception):
    """The deadline came while another tuner had the device."""


class DeviceLock:
    """The system frees it when its holder dies. With no `device_id`, it is always free."""

    def __init__(self, folder: Path, device_id: str | None) -> None:
        self._path = folder / f"tilecast-{device_id}.lock" if device_id else None

    @contextmanager
    def turn(self, deadline: float = math.inf) -> Iterator[None]:
        with ExitStack() as held:
            if path := self._path:
                try:
                    # Whoever waits holds the first lock, so that the last user cannot go again.
                    with _locked(path.with_suffix(".next"), deadline):
                        held.enter_context(_locked(path, deadline))
                except OSError as error:
                    self._path = None
                    warn(
                        f"cannot lock {path} ({error.strerror}), so other tuners may disturb the "
                        "times; set TILECAST_LOCKS to a writable local folder"
                    )
            yield


@contextmanager
def _locked(path: Path, deadline: float) -> Iterator[None]:
    descriptor = _open(path)
    try:
        patience = time.monotonic() + _PATIENCE_S
        while not _try_lock(descriptor):
            if (now := time.monotonic()) > deadline:
                raise TurnMissedError
            if now > patience:
                patience = math.inf
                warn(f"still waiting for another tuner, which holds {path}")
            time.sleep(_POLL_S)
        yield
    finally:
        # A forked child may have a copy of the descriptor, so closing it is not enough.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _open(path: Path) -> int:
    """For reading, and without O_CREAT, both of which another user's file may demand."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
            return descriptor
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
