"""Filling the compile cache for problems that are yet to be timed, on every core."""

from __future__ import annotations

import itertools
import os
import signal
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tilecast.bench.binary_cache import BinaryCache
from tilecast.bench.builder import parallel_builds
from tilecast.bench.triton_compiler import TritonCompiler
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.family import TritonConvFamily
from tilecast.kernels.launch import TritonKernel
from tilecast.kernels.operands import Problem
from tilecast.kernels.triton_families import TritonFamily

# After this, the tuner builds for itself, under its own time-out.
_PATIENCE_S = 30.0
# Enough to keep the cores busy, however many of them share their kernels.
_PROBLEMS_AHEAD = 256


class Ahead:
    """One problem's few kernels would leave most cores idle, and timing would leave them all.

    Failures are ignored: the tuner meets them again, and reports them.
    """

    def __init__(
        self, hardware: Hardware, cache: Path, wanted: Mapping[Problem, Sequence[Candidate]]
    ) -> None:
        from joblib.externals import loky

        self._processes = loky.ProcessPoolExecutor(
            parallel_builds(), initializer=_end_with, initargs=(os.getpid(),)
        )
        self._threads = ThreadPoolExecutor(parallel_builds())
        self._compiler = TritonCompiler(hardware, BinaryCache(cache), self._processes)
        self._hardware, self._lock = hardware, threading.Lock()
        self._compiles: dict[TritonKernel, Future[None]] = {}
        self._kernels: dict[Problem, list[Future[None]]] = {}
        self._later = iter(wanted.items())
        self._advance(_PROBLEMS_AHEAD)

    def wait_for(self, problem: Problem, most_s: float) -> None:
        self._advance(1)
        wait(self._kernels.pop(problem, ()), min(most_s, _PATIENCE_S))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.shutdown(kill_workers=True)

    def _advance(self, count: int) -> None:
        with self._lock:
            for problem, candidates in itertools.islice(self._later, count):
                self._kernels[problem] = list(self._begin(problem, candidates))

    def _begin(self, problem: Any, candidates: Sequence[Candidate]) -> Iterable[Future[None]]:
        for candidate in candidates:
            if not isinstance(family := candidate.family, TritonFamily | TritonConvFamily):
                continue
            for launch in family.launches(candidate.config, problem, self._hardware):
                if launch.kernel not in self._compiles:
                    job = self._threads.submit(self._compile, launch.kernel)
                    self._compiles[launch.kernel] = job
                yield self._compiles[launch.kernel]

    def _compile(self, kernel: TritonKernel) -> None:
        self._compiler.compile(kernel)


def _end_with(tuner: int) -> None:
    """A pool's process would wait for work for ever after the tuner was killed."""

    def watch() -> None:
        while os.getppid() == tuner:
            time.sleep(1)
        os._exit(1)

    # Ctrl-C is for the tuner, which then closes the pool.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
