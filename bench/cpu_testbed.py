"""Checking and timing candidates on the CPU."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence

import numpy as np

from tilecast.bench.builder import Builder
from tilecast.bench.failures import CandidateError, Failure, blaming, require_right
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.cpu_families import CpuTiled
from tilecast.kernels.dtypes import numpy_dtype
from tilecast.kernels.family import Buffers, Call, Family, overrides
from tilecast.kernels.family_checks import expected_result
from tilecast.kernels.operands import Problem, element_of, operand_shapes, operand_sizes
from tilecast.kernels.reference import Array, tolerance_for
from tilecast.kernels.trial import Status

# The last-level cache is shared with the rest of the machine, so it cannot be held cold.
METHOD = "host clock, warm cache"

# An operand, its spare and its float64 copy; for C, also the temporaries of the comparison.
_BYTES_PER_ELEMENT = {"a": 16, "b": 16, "c": 48}
_ALIGNMENT = 64
# A check must outlast the scheduler's tick, at which other threads' time is counted.
_IDLE_CHECK_S, _MOST_IDLE_CHECKS = 0.012, 30
# Cores that were idle run at as little as half speed for their first 50 ms or so.
_RAMP_UP_US = 80_000
_STAYS_WARM_S = 0.005
# A short kernel is launched over and over for this long, and its last launch is the sample.
_WARM_UP_US = 500


def testbed_bytes(problem: Problem) -> int:
    return sum(size * _BYTES_PER_ELEMENT[name] for name, size in operand_sizes(problem).items())


def scratch_for(candidate: Candidate, size: int) -> Array:
    with blaming(candidate, Status.RUN_FAILED, "allocating its workspace"):
        scratch = np.empty(size + _ALIGNMENT, np.uint8)
    return scratch[-scratch.ctypes.data % _ALIGNMENT :][:size]


class CpuTestbed:
    def __init__(self, problem: Problem, builder: Builder) -> None:
        self._problem, self._builder = problem, builder
        dtype = numpy_dtype(element_of(problem, "a").storage)
        noise = np.random.default_rng(0)
        self._pristine = [
            (2 * noise.random(shape, np.float32) - 1).astype(dtype, copy=False)
            for shape in operand_shapes(problem).values()
        ]
        self._expected: dict[Family | None, Array] = {}
        self._a, self._b, self._c = (array.copy() for array in self._pristine)
        # The calls share it, so they must not run at once.
        self._scratch = np.empty(0, np.uint8)
        self._calls: dict[Candidate, Call] = {}
        self._first_us: dict[Candidate, float] = {}
        self._warm_until, self._threads_may_spin = -math.inf, True

    def expect(self, family: Family) -> None:
        if _owner(family) not in self._expected:
            self._expected[_owner(family)] = expected_result(family, self._problem, *self._pristine)

    def launch(self, candidate: Candidate) -> None:
        (call,) = self._bound([candidate])
        # Poisoned, so that an element left unwritten, or another's partial sums, would show.
        self._c[...] = self._pristine[2] if self._problem.beta else np.nan
        self._scratch[: self._need(candidate)] = 0xFF
        self._threads_may_spin = True
        try:
            self._first_us[candidate] = _time_us(call)
        finally:
            spoiled = self._restore_inputs()
        if spoiled:
            raise CandidateError(Failure(Status.WRONG_OUTPUT, "it wrote to a or b"), candidate)

    def check(self, candidate: Candidate) -> None:
        family, problem = candidate.family, self._problem
        self.expect(family)
        expected = self._expected[_owner(family)]
        self.launch(candidate)
        wrong = tolerance_for(problem, family.tolerance).count_wrong(self._c, expected)
        require_right(candidate, problem, wrong)

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        calls, times = self._bound(candidates), [0.0] * len(candidates)
        # Any other kernel may leave a library's threads spinning through what follows.
        for ours in (True, False):
            places = [i for i, c in enumerate(candidates) if _is_ours(c) == ours]
            if not places:
                continue
            if ours and self._threads_may_spin:
                _wait_for_idle_threads()
            if time.monotonic() > self._warm_until or self._threads_may_spin == ours:
                short = [i for i in places if self._first_us.get(candidates[i], 0) < _RAMP_UP_US]
                self._launch_for(_RAMP_UP_US, [calls[place] for place in short])
            for place in places:
                times[place] = self._launch_for(_WARM_UP_US, [calls[place]])
            self._warm_until, self._threads_may_spin = time.monotonic() + _STAYS_WARM_S, not ours
        return times

    def is_busy(self) -> bool:
        """A CPU always has other work, and the median is what keeps it out."""
        return False

    def _launch_for(self, duration_us: float, calls: Sequence[Call]) -> float:
        """Launches them in turn until that much time is spent, and gives the last one's time."""
        time_us, end = 0.0, time.perf_counter() + duration_us / 1e6
        for call in itertools.cycle(calls):
            if self._problem.beta:
                self._c[...] = self._pristine[2]
            time_us = _time_us(call)
            if time.perf_counter() >= end:
                break
        return time_us

    def _bound(self, candidates: Sequence[Candidate]) -> list[Call]:
        largest = max(candidates, key=self._need)
        if self._need(largest) > self._scratch.size:
            self._scratch, self._calls = scratch_for(largest, self._need(largest)), {}
        for each in candidates:
            if each not in self._calls:
                buffers = Buffers(self._a, self._b, self._c, self._scratch[: self._need(each)])
                self._calls[each] = self._builder.bind(self._problem, each, buffers)
        return [self._calls[each] for each in candidates]

    def _need(self, candidate: Candidate) -> int:
        return self._builder.kernel(self._problem, candidate).workspace_bytes

    def _restore_inputs(self) -> bool:
        """Whether they needed it. The next candidate would be blamed for them."""
        spoiled = False
        for used, pristine in zip((self._a, self._b), self._pristine, strict=False):
            if not np.array_equal(used.view(np.uint16), pristine.view(np.uint16)):
                used[...], spoiled = pristine, True
        return spoiled


def _is_ours(candidate: Candidate) -> bool:
    """Whether it is known to use no library's threads. A convolution may wrap such a kernel."""
    return CpuTiled.name in (candidate.kernel, *candidate.values[:1])


def _owner(family: Family) -> Family | None:
    """Of the reference: all that have none of their own share one."""
    return family if overrides(family, "reference") else None


def _time_us(call: Call) -> float:
    start = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - start) / 1e3


def _wait_for_idle_threads() -> None:
    """A BLAS keeps its threads spinning for a while after a call, on cores that we want."""
    for _ in range(_MOST_IDLE_CHECKS):
        before = time.process_time()
        time.sleep(_IDLE_CHECK_S)
        if time.process_time() - before < _IDLE_CHECK_S / 4:
            return
