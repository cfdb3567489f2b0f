"""Has the background workers compile our candidates into the binary cache."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tilecast.bench.compile.binary_cache import BinaryCache
from tilecast.bench.compile.builder import Compilers, Tools, parallel_builds
from tilecast.bench.compile.c_compiler import CCompiler
from tilecast.bench.compile.triton_compiler import TritonCompiler
from tilecast.bench.compile.workers import Outcome, Task, pool
from tilecast.bench.failures import CandidateError, Failure
from tilecast.hardware_models.forks import repair_in_child
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import TritonFamily
from tilecast.kernels.launch import Launch
from tilecast.kernels.library import LibraryFamily
from tilecast.kernels.problem import Problem
from tilecast.kernels.trial import Status

# The program's own work comes first, so few processes run.
_MOST_WORKERS = 4
_POLL_S = 0.02
# Why a task that ended in this way left no binary in the cache.
_REASONS = {
    Outcome.BUILT: "the cache folder cannot be written",
    Outcome.NOT_BUILT: "the compiler failed",
    Outcome.CRASHED: "the compiler was killed",
}


class Job(NamedTuple):
    """A candidate to compile. `options` go to a Triton family's `launches`."""

    problem: Problem
    candidate: Candidate
    options: tuple[tuple[str, Any], ...] = ()

    def launches(self, hardware: Hardware) -> list[Launch]:
        if not isinstance(family := self.candidate.family, TritonFamily):
            return []
        config = self.candidate.config
        return list(family.launches(config, self.problem, hardware, **dict(self.options)))

    def compile(self, hardware: Hardware, compilers: Compilers) -> None:
        tools = Tools(hardware, compilers)
        if launches := self.launches(hardware):
            tools.triton(launches)
        else:
            self.candidate.family.build(self.candidate.config, self.problem, tools)


class _NotCachedError(Exception):
    pass


class _OnlyCached(BinaryCache):
    """With this cache, a compiler raises where it would have begun to compile."""

    def get(self, key: str) -> bytes:
        if (content := super().get(key)) is None:
            raise _NotCachedError
        return content


class CacheFiller:
    """Compiles for one device. A job is ready when this process finds its binaries cached."""

    def __init__(self, hardware: Hardware, c_command: str, folder: Path) -> None:
        self._settings = (hardware, c_command, folder)
        cache = _OnlyCached(folder)
        self._hardware = hardware
        self._cached = Compilers(
            CCompiler(c_command, cache), TritonCompiler(hardware, cache), cache
        )
        # None for binaries that are in the cache, or else why they never will be.
        self._outcomes: dict[Hashable, str | None] = {}
        self._repeated: set[Hashable] = set()
        self._most_workers = min(parallel_builds() - 1, _MOST_WORKERS)
        self._forget_work()
        repair_in_child(self, CacheFiller._forget_work)

    def request(self, job: Job) -> Hashable:
        """Queues the job unless its binaries are cached. Returns a ticket for `is_ready`."""
        # Problems that need the same binaries share a ticket.
        ticket = frozenset(each.kernel for each in job.launches(self._hardware)) or job
        with self._lock:
            if self._outcomes.get(ticket) or ticket in self._jobs:
                return ticket
            if isinstance(job.candidate.family, LibraryFamily) or self._is_cached(job):
                self._outcomes[ticket] = None
            else:
                self._submit(ticket, job)
        return ticket

    def is_ready(self, ticket: Hashable) -> bool:
        """Whether building would compile nothing. Raises `CandidateError` if the compile failed."""
        with self._lock:
            if ticket in self._jobs:
                self._collect(ticket)
            if ticket in self._jobs:
                return False
            reason = self._outcomes.get(ticket, "it was left to the parent process")
        if reason:
            raise CandidateError(Failure(Status.COMPILE_FAILED, reason, local=True))
        return True

    def wait(self) -> None:
        while self._jobs:
            time.sleep(_POLL_S)
            with self._lock:
                for ticket in list(self._jobs):
                    self._collect(ticket)

    def _is_cached(self, job: Job) -> bool:
        try:
            job.compile(self._hardware, self._cached)
        except _NotCachedError:
            return False
        return True

    def _submit(self, ticket: Hashable, job: Job) -> None:
        call = partial(_compile, job, *self._settings)
        self._jobs[ticket] = job, pool.submit(call, self._most_workers)

    def _collect(self, ticket: Hashable) -> None:
        job, task = self._jobs[ticket]
        if not task.outcome:
            return
        try:
            reason = None if self._is_cached(job) else _REASONS[task.outcome]
        except CandidateError as error:
            reason = error.failure.reason
        # The program may have changed Triton's variables meanwhile, as Inductor does.
        if reason == _REASONS[Outcome.BUILT] and ticket not in self._repeated:
            self._repeated.add(ticket)
            self._submit(ticket, job)
        else:
            self._outcomes[ticket] = reason
            del self._jobs[ticket]

    def _forget_work(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, tuple[Job, Task]] = {}


def _compile(job: Job, hardware: Hardware, c_command: str, folder: Path) -> None:
    job.compile(hardware, Compilers.for_hardware(hardware, c_command, folder))
