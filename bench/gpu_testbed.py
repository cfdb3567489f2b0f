"""Checking and timing candidates on a GPU. Data and reference stay on the device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from tilecast.bench.builder import Builder
from tilecast.bench.failures import CandidateError, Failure, require_right
from tilecast.bench.gated_timer import GatedTimer
from tilecast.bench.gpu import Gpu
from tilecast.hardware_models.errors import DeviceError
from tilecast.kernels import testbed_launches
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.dtypes import numpy_dtype
from tilecast.kernels.family import Call, Family, overrides
from tilecast.kernels.family_checks import expected_result
from tilecast.kernels.launch import TritonKernel
from tilecast.kernels.operands import Problem, element_of, operand_shapes, scale_shapes
from tilecast.kernels.reference import with_scales
from tilecast.kernels.trial import Status

_WAITS = Failure(Status.RUN_FAILED, "its launch waits for the device, so it cannot be timed")
_ONLY_ONCE = " on its second launch; it must use buffers.stream, and not write to a or b"


def buffer_bytes(problem: Problem) -> dict[str, int]:
    sizes = testbed_launches.input_sizes(problem)
    operands = {name: size * element_of(problem, name).itemsize for name, size in sizes.items()}
    return operands | {"expected": 4 * sizes["c"], "count": 8}


def testbed_kernels(problem: Problem) -> list[TritonKernel]:
    launches = (
        *testbed_launches.reference(problem),
        *testbed_launches.fill_all(problem),
        testbed_launches.count_wrong(problem),
    )
    return list(dict.fromkeys(launch.kernel for launch in launches))


class GpuTestbed:
    def __init__(self, gpu: Gpu, timer: GatedTimer, problem: Problem, builder: Builder) -> None:
        self._gpu, self._timer, self._problem, self._builder = gpu, timer, problem, builder
        addresses = {name: gpu.buffer(name, size) for name, size in buffer_bytes(problem).items()}
        self._addresses = addresses | {"workspace": 0}
        timer.allocate()
        self._fill = gpu.bind(testbed_launches.fill_all(problem), addresses)
        # Where C is not an input it is poisoned, so that an element left unwritten shows.
        reset = testbed_launches.fill(problem, "c", 1.0 if problem.beta else math.nan)
        self._reset = gpu.bind([reset], addresses)
        self._fill()
        self._calls: dict[tuple[Candidate, bool], Call] = {}
        # Whose reference is on the device: a family's own, or ours under "".
        self._reference: str | None = None

    def launch(self, candidate: Candidate) -> None:
        with self._gpu.running(candidate, "running it"):
            self._bound([candidate])[0]()
            self._gpu.driver.synchronize()
        self._fill()

    def check(self, candidate: Candidate) -> None:
        self.expect(candidate.family)
        ours = self._is_ours(candidate)
        try:
            with self._gpu.running(candidate, "checking it"):
                self._compare(candidate, gated=False, synchronize=not ours)
                if not ours:
                    self._compare(candidate, gated=True, synchronize=False)
        except CandidateError:
            # It may have written anywhere, and the next candidate would be blamed.
            self._fill()
            raise

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        distinct = set(candidates)
        alone = candidates[0] if len(distinct) == 1 else None
        with self._gpu.running(alone, "timing it"):
            most_launches = max(map(self._launch_count, distinct))
            times = self._timer.sample(self._bound(candidates, timed=True), most_launches)
        if times is None and all(map(self._is_ours, distinct)):
            raise DeviceError(
                "the stream could not be held while timing, so the times would include the "
                "host's delays; unset CUDA_LAUNCH_BLOCKING and detach any profiler"
            )
        if times is None:
            raise CandidateError(_WAITS, alone)
        return times

    def is_busy(self) -> bool:
        return self._timer.is_busy()

    def _compare(self, candidate: Candidate, gated: bool, synchronize: bool) -> None:
        """Behind the gate, work on any other stream runs too early, and so comes out wrong."""
        gpu, problem, addresses = self._gpu, self._problem, self._addresses
        (call,) = self._bound([candidate])
        need = self._builder.kernel(problem, candidate).workspace_bytes
        # Or the partial sums that one candidate left would stand in for another's.
        poison = gpu.bind(testbed_launches.poison_workspace(problem, need), addresses)
        counting = testbed_launches.count_wrong(problem, candidate.family.tolerance)
        count = gpu.bind([counting], addresses)
        wait = gpu.driver.synchronize if synchronize else lambda: None
        wrong = ctypes.c_int64(0)

        def enqueue() -> None:
            for step in (self._reset, poison, wait, call, wait, count):
                step()

        gpu.driver.copy(addresses["count"], ctypes.addressof(wrong), 8)
        if not gated:
            enqueue()
        elif not self._timer.hold(enqueue, attempts=2):
            raise CandidateError(_WAITS, candidate)
        gpu.driver.copy(ctypes.addressof(wrong), addresses["count"], 8)
        require_right(candidate, problem, wrong.value, _ONLY_ONCE if gated else "")

    def _is_ours(self, candidate: Candidate) -> bool:
        return bool(self._builder.kernel(self._problem, candidate).tools.launches)

    def _launch_count(self, candidate: Candidate) -> int:
        ours = self._builder.kernel(self._problem, candidate).tools.launches
        return len(ours) or candidate.family._most_launches

    def _bound(self, candidates: Sequence[Candidate], timed: bool = False) -> list[Call]:
        problem, addresses, builder = self._problem, self._addresses, self._builder
        needs = {each: builder.kernel(problem, each).workspace_bytes for each in set(candidates)}
        largest = max(needs, key=needs.__getitem__)
        if (address := self._gpu.workspace(largest, needs[largest])) != addresses["workspace"]:
            addresses["workspace"], self._calls = address, {}
        keys = {each: (each, timed and overrides(each.family, "_bind_timed")) for each in needs}
        for each, bare in set(keys.values()) - self._calls.keys():
            buffers = self._gpu.buffers(problem, addresses, needs[each])
            self._calls[each, bare] = builder.bind(problem, each, buffers, bare)
        return [self._calls[keys[each]] for each in candidates]

    def expect(self, family: Family) -> None:
        wanted = family.name if overrides(family, "reference") else ""
        if wanted == self._reference:
            return
        gpu, problem, addresses = self._gpu, self._problem, self._addresses
        if self._reference is not None:
            self._fill()
        if wanted:
            shapes = operand_shapes(problem) | scale_shapes(problem)
            arrays = {
                name: np.empty(shape, numpy_dtype(element_of(problem, name).storage))
                for name, shape in shapes.items()
            }
            for name, array in arrays.items():
                gpu.driver.copy(array.ctypes.data, addresses[name], array.nbytes)
            operands = with_scales(problem, **arrays)
            result = expected_result(family, problem, *operands).astype(np.float32, "C")
            gpu.driver.copy(addresses["expected"], result.ctypes.data, result.nbytes)
        else:
            gpu.bind(testbed_launches.reference(problem), addresses)()
        self._reference = wanted
