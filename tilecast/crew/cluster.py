"""Workers on a Ray cluster: an actor for each device."""

from __future__ import annotations

import logging
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tilecast.crew.crew import Identity, Outcome, identity_of
from tilecast.crew.mirror import Changes, Home, Mirror
from tilecast.hardware_models.errors import (
    DeviceError,
    InvalidInputError,
    TilecastError,
    UnavailableError,
    warn,
)
from tilecast.opening import StoreChoice
from tilecast.selector import Selector
from tilecast.settings import Settings
from tilecast.store.folder import Store

try:
    import ray
except ImportError:
    raise UnavailableError(
        "the ray back end needs Ray, which is not installed; install tilecast with its ray extra"
    ) from None

if TYPE_CHECKING:
    from tilecast.crew.hiring import Opener

# How long an actor may take to find a place and open its device.
_START_S = 120.0
# Those of the environment that shape a result. The rest are each host's own affair.
_SETTINGS = ("TILECAST_TIMING", "TILECAST_FROZEN")


class _Station:
    """What runs in an actor. tilecast's errors and warnings travel back as values."""

    def __init__(self, opener: Opener, device: str, folder: str, settings: dict[str, str]) -> None:
        # So that relative paths mean what they meant to the user, where the folder is shared.
        with suppress(OSError):
            os.chdir(folder)
        os.environ |= settings | {"TILECAST_SHARED": "0"}
        self._opener, self._device, self._mirror = opener, device, Mirror()
        self._selector: Selector | None = None

    def call(
        self, news: Changes, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, list[str], Changes]:
        self._mirror.take(news)
        with warnings.catch_warnings(record=True) as caught:
            try:
                self._selector = self._selector or self._opener(self._device, self._mirror.folder)
                outcome = function(self._selector, *arguments)
            except TilecastError as error:
                outcome = error
        return outcome, [str(each.message) for each in caught], self._mirror.changes()

    def close(self) -> None:
        if self._selector:
            self._selector.close()
        self._mirror.close()


class RayWorker:
    """It is ready once `greet` has returned."""

    identity: Identity

    def __init__(self, start: Callable[[], Any], home: Home) -> None:
        self._start, self._home, self._seen = start, home, 0
        self._actor, self.name, self._is_idle = start(), "a worker", False
        self._greeting = self._send(_introduction, ())

    def greet(self, deadline: float) -> None:
        self.name, self.identity = self._receive(self._greeting, deadline - time.monotonic())

    def call(self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        outcome: Outcome = self._receive(self._send(function, arguments))
        return outcome

    def replacement(self) -> RayWorker | None:
        new = RayWorker(self._start, self._home)
        try:
            new.greet(time.monotonic() + _START_S)
        except TilecastError as error:
            warn(f"no worker takes the place of {self.name}: {error}")
            new.close()
            return None
        return new

    def close(self) -> None:
        if ray.is_initialized():
            # A busy actor would not answer, and a cluster has too many to wait for each.
            if self._is_idle:
                self._is_idle = False
                ray.wait([self._actor.close.remote()], timeout=2)
            ray.kill(self._actor)

    def _send(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._is_idle = False
        news, self._seen = self._home.since(self._seen)
        return self._actor.call.remote(news, function, arguments)

    def _receive(self, answer: Any, timeout_s: float | None = None) -> Any:
        try:
            outcome, said, changes = ray.get(answer, timeout=timeout_s and max(timeout_s, 1))
        except ray.exceptions.GetTimeoutError:
            raise DeviceError(f"the cluster had no room for it within {_START_S:.0f} s") from None
        except ray.exceptions.RayError as error:
            raise DeviceError(" ".join(str(error).split())[-300:]) from None
        self._is_idle = True
        self._home.take(changes)
        for message in said:
            warn(message)
        if isinstance(outcome, TilecastError):
            raise outcome
        return outcome


@contextmanager
def cluster_workers(
    opener: Opener, device: str, store: StoreChoice, most: int | None
) -> Iterator[list[RayWorker]]:
    """On the cluster that Ray finds: the one at RAY_ADDRESS, a running one, or a new local one."""
    kind = device.strip().lower()
    if kind not in ("auto", "cpu", "cuda", "hip") and not kind.startswith("replay:"):
        raise InvalidInputError(f"Ray hands out the devices, so not {device}; use auto or cpu")
    with ExitStack() as stack:
        ours = Store(None) if store is False else Settings.from_environment().open_store(store)
        home = Home(stack.enter_context(closing(ours)))
        if not ray.is_initialized():
            _connect()
            stack.callback(ray.shutdown)
        count, needs = _places(kind, most)
        actor: Any = ray.remote(**needs, scheduling_strategy="SPREAD")(_Station)
        # A worker that has reserved no GPU must not find one.
        name = "cpu" if kind == "auto" and "num_gpus" not in needs else device
        settings = {each: os.environ.get(each, "") for each in _SETTINGS}
        start = partial(actor.remote, opener, name, os.getcwd(), settings)
        workers = [stack.enter_context(closing(RayWorker(start, home))) for _ in range(count)]
        yield _ready(workers)


def _connect() -> None:
    # A cluster that is started here should report to nobody unasked.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, include_dashboard=False)
    except (OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise UnavailableError(
            f"cannot reach the Ray cluster: {cause}; check RAY_ADDRESS"
        ) from None


def _places(kind: str, most: int | None) -> tuple[int, dict[str, Any]]:
    """How many workers, and what each reserves."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if kind in ("cuda", "hip") and not gpus:
        raise UnavailableError("the Ray cluster has no GPU; start its nodes where there are some")
    if gpus and kind in ("auto", "cuda", "hip"):
        return min(gpus, most or gpus), {"num_gpus": 1, "num_cpus": 0}
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    # A host's CPU is one device, so further workers on it take turns to time.
    return min(most or len(nodes), int(ray.cluster_resources().get("CPU", 1))) or 1, {"num_cpus": 1}


def _ready(workers: list[RayWorker]) -> list[RayWorker]:
    deadline, ready, faults = time.monotonic() + _START_S, [], []
    for worker in workers:
        try:
            worker.greet(deadline)
            ready.append(worker)
        except (DeviceError, UnavailableError) as error:
            worker.close()
            faults.append(error)
    if not ready:
        raise UnavailableError(f"no worker could start: {faults[0]}")
    if faults:
        warn(f"{len(faults)} of {len(workers)} workers could not start: {faults[0]}")
    return ready


def _introduction(selector: Selector) -> tuple[str, Identity]:
    return f"worker {os.getpid()} on {socket.gethostname()}", identity_of(selector)
