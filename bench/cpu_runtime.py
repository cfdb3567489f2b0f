"""The CPU as a device."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from tilecast.bench.arrays import bind_operands
from tilecast.bench.c_compiler import CCompiler, Defines
from tilecast.bench.runtime import Failure, Setup, require_memory, wrong_output
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.cpu_families import CpuTiled, NumpyMatmul
from tilecast.kernels.dtypes import DTYPES, numpy_dtype
from tilecast.kernels.gemm import Gemm, operand_shapes, operand_sizes, operand_strides, variant_of
from tilecast.kernels.reference import Array, logical_operands, reference_result, tolerance_for

# The last-level cache is shared with the rest of the machine, so it cannot be held cold.
_METHOD = "host clock, warm cache"
# An operand and its float64 copy; for C, also the temporaries of the comparison.
_TESTBED_BYTES_PER_ELEMENT = {"a": 12, "b": 12, "c": 48}
# A check must outlast the scheduler's tick, at which other threads' time is counted.
_IDLE_CHECK_S, _MOST_IDLE_CHECKS = 0.012, 30
# Cores that were idle run at as little as half speed for their first 50 ms or so.
_RAMP_UP_US = 80_000
# A short kernel is launched over and over for this long, and its last launch is the sample.
_WARM_UP_US = 500

Call = Callable[[], None]
Binder = Callable[[Sequence[Candidate], Array, Array, Array], dict[Candidate, Call]]


class _Job(ctypes.Structure):
    """`Job` in cpu_gemm.c."""

    _fields_ = (
        ("pointers", ctypes.c_void_p * 4),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
        ("blocking", ctypes.c_int64 * 5),
        ("scales", ctypes.c_float * 2),
    )


class CpuRuntime:
    is_real = True

    def __init__(self, hardware: Hardware, compiler: CCompiler) -> None:
        self.hardware = hardware
        self._compiler = compiler
        self._libraries: dict[Defines, ctypes.CDLL] = {}

    @cached_property
    def setup(self) -> Setup:
        return Setup.on(self.hardware, self._compiler.identity, _METHOD)

    def build(
        self, problem: Gemm, candidates: Sequence[Candidate], to_test: bool
    ) -> dict[Candidate, Failure]:
        if to_test:
            sizes = operand_sizes(problem)
            need = sum(sizes[name] * each for name, each in _TESTBED_BYTES_PER_ELEMENT.items())
            require_memory(problem, need, self.hardware)
        builds = {
            c: self._defines(problem, c) for c in candidates if isinstance(c.family, CpuTiled)
        }
        failures = {}
        if missing := set(builds.values()) - set(self._libraries):
            for defines, library in self._compiler.load(missing).items():
                if isinstance(library, Failure):
                    failures[defines] = library
                else:
                    self._libraries[defines] = library
        return {c: failures[defines] for c, defines in builds.items() if defines in failures}

    def _defines(self, problem: Gemm, candidate: Candidate) -> Defines:
        config = candidate.config
        return (
            DTYPES[variant_of(problem).dtype].triton_name.upper(),
            f"MICRO_M={config['micro_m']}",
            f"MICRO_N={config['micro_n']}",
            f"LANES={self.hardware.limits.warp_size}",
        )

    def _bind(
        self, problem: Gemm, candidates: Sequence[Candidate], a: Array, b: Array, c: Array
    ) -> dict[Candidate, Call]:
        """The calls share one scratch buffer, so they must not run at once."""
        need = max(candidate.workspace_bytes(problem) for candidate in candidates)
        scratch = np.zeros(need + 64, np.uint8)
        scratch = scratch[-scratch.ctypes.data % 64 :]
        return {
            candidate: self._tiled_call(problem, candidate, (a, b, c, scratch))
            if isinstance(candidate.family, CpuTiled)
            else partial(_numpy_matmul, problem, *logical_operands(problem, a, b), c)
            for candidate in candidates
        }

    def _tiled_call(self, problem: Gemm, candidate: Candidate, arrays: Sequence[Array]) -> Call:
        config = candidate.config
        scratch_floats = candidate.workspace_bytes(problem) // config["threads"] // 4
        blocking = [config[knob] for knob in ("block_m", "block_n", "block_k", "threads")]
        job = _Job(
            tuple(array.ctypes.data for array in arrays),
            (problem.m, problem.n, problem.k, problem.batch),
            operand_strides(problem),
            (*blocking, scratch_floats),
            (problem.alpha, problem.beta),
        )
        job.arrays = arrays  # The job holds only their addresses.
        return partial(self._libraries[self._defines(problem, candidate)].gemm, ctypes.byref(job))

    @contextmanager
    def testbed(self, problem: Gemm) -> Iterator[CpuTestbed]:
        # An overflow to infinity is a result like any other, and the check judges it.
        with np.errstate(all="ignore"):
            yield CpuTestbed(problem, partial(self._bind, problem))

    def run(self, problem: Gemm, candidate: Candidate, operands: Mapping[str, object]) -> None:
        arrays = []
        for name, array in bind_operands(problem, operands).items():
            if not isinstance(array, np.ndarray):
                raise InvalidInputError(f"{name} is on a GPU; move it to the CPU, or use that GPU")
            arrays.append(array)
        a, b, c = (np.require(array, requirements=["C", "A"]) for array in arrays)
        self._bind(problem, [candidate], a, b, c)[candidate]()
        if c is not arrays[2]:
            arrays[2][...] = c

    def close(self) -> None:
        self._libraries.clear()


def _numpy_matmul(problem: Gemm, left: Array, right: Array, c: Array) -> None:
    if c.dtype != np.float32:  # numpy reaches BLAS only in fp32 and wider.
        left, right = left.astype(np.float32), right.astype(np.float32)
    in_place = c.dtype == np.float32 and not problem.beta
    product = np.matmul(left, right, out=c if in_place else None)
    if problem.alpha != 1:
        product *= np.float32(problem.alpha)
    if problem.beta:
        product += np.float32(problem.beta) * c.astype(np.float32, copy=False)
    if not in_place:
        c[...] = product


class CpuTestbed:
    def __init__(self, problem: Gemm, bind: Binder) -> None:
        self._problem, self._bind = problem, bind
        dtype = numpy_dtype(DTYPES[variant_of(problem).dtype].storage)
        noise = np.random.default_rng(0)
        self._a, self._b, self._c_before = (
            (2 * noise.random(shape, np.float32) - 1).astype(dtype, copy=False)
            for shape in operand_shapes(problem).values()
        )
        self._expected = reference_result(problem, self._a, self._b, self._c_before)
        if not problem.beta:
            # Poisoned, so that an element left unwritten shows.
            self._c_before[...] = np.nan
        self._c = self._c_before.copy()

    def check(self, candidate: Candidate) -> Failure | None:
        self._c[...] = self._c_before
        self._bind([candidate], self._a, self._b, self._c)[candidate]()
        wrong = tolerance_for(self._problem).count_wrong(self._c, self._expected)
        return wrong_output(wrong, self._problem)

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        calls = self._bind(list(set(candidates)), self._a, self._b, self._c)
        times = [0.0] * len(candidates)
        _wait_for_idle_threads()
        # The vendor's library goes last, because its threads would spin through what follows.
        for family in (CpuTiled, NumpyMatmul):
            places = [i for i, each in enumerate(candidates) if isinstance(each.family, family)]
            self._launch_for(_RAMP_UP_US, [calls[candidates[place]] for place in places])
            for place in places:
                times[place] = self._launch_for(_WARM_UP_US, [calls[candidates[place]]])
        return times

    def _launch_for(self, duration_us: float, calls: Sequence[Call]) -> float:
        """Launches them in turn until that much time is spent, and gives the last one's time."""
        spent_us = time_us = 0.0
        for call in itertools.cycle(calls):
            if self._problem.beta:
                self._c[...] = self._c_before
            start = time.perf_counter_ns()
            call()
            time_us = (time.perf_counter_ns() - start) / 1e3
            if (spent_us := spent_us + time_us) >= duration_us:
                break
        return time_us


def _wait_for_idle_threads() -> None:
    """A BLAS keeps its threads spinning for a while after a call, on cores that we want."""
    for _ in range(_MOST_IDLE_CHECKS):
        before = time.process_time()
        time.sleep(_IDLE_CHECK_S)
        if time.process_time() - before < _IDLE_CHECK_S / 4:
            return
