"""The runtime for any GPU, over its driver."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from tilecast.bench import gated_timer
from tilecast.bench.arrays import DeviceArray, bind_operands
from tilecast.bench.driver import Driver
from tilecast.bench.gpu import Gpu
from tilecast.bench.gpu_testbed import GpuTestbed, buffer_bytes, testbed_kernels
from tilecast.bench.runtime import Failure, Setup, require_memory
from tilecast.bench.triton_compiler import Binary, TritonCompiler
from tilecast.hardware_models.errors import DeviceError, InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import VECTOR_BYTES, Gemm
from tilecast.kernels.launch import Launch, TritonKernel
from tilecast.kernels.trial import Status
from tilecast.kernels.triton_families import TritonFamily


class GpuRuntime:
    is_real = True

    def __init__(self, driver: Driver, hardware: Hardware, compiler: TritonCompiler) -> None:
        self.hardware = hardware
        self._driver, self._compiler = driver, compiler
        self._gpu = Gpu(driver)
        self._timer: gated_timer.GatedTimer | None = None

    @cached_property
    def setup(self) -> Setup:
        return Setup.on(self.hardware, self._compiler.identity, gated_timer.METHOD)

    def build(
        self, problem: Gemm, candidates: Sequence[Candidate], to_test: bool
    ) -> dict[Candidate, Failure]:
        support = []
        if to_test:
            require_memory(problem, sum(buffer_bytes(problem).values()), self.hardware)
            support = [*testbed_kernels(problem), *gated_timer.KERNELS]
        needs = {c: [launch.kernel for launch in self._launches(problem, c)] for c in candidates}
        failures = self._load([kernel for need in needs.values() for kernel in need] + support)
        for kernel in support:
            if failure := failures.get(kernel):
                raise DeviceError(f"cannot build the {kernel.function} kernel: {failure.reason}")
        return {c: failures[k] for c, need in needs.items() for k in need if k in failures}

    def _load(self, kernels: Iterable[TritonKernel]) -> dict[TritonKernel, Failure]:
        if not (missing := [kernel for kernel in kernels if kernel not in self._gpu.functions]):
            return {}
        # Starting the device takes about as long as compiling, so the two overlap.
        with ThreadPoolExecutor(1) as background:
            started = background.submit(self._start_device)
            binaries = self._compiler.compile(missing)
            started.result()
        failures = {}
        with self._driver.current():
            for kernel, binary in binaries.items():
                failure = self._finalise(kernel, binary) if isinstance(binary, Binary) else binary
                if failure:
                    failures[kernel] = failure
        return failures

    def _start_device(self) -> None:
        with self._driver.current():
            pass

    def _finalise(self, kernel: TritonKernel, binary: Binary) -> Failure | None:
        # The compiler accepts any amount, and its figure can differ from the estimate.
        if binary.shared_bytes > (limit := self.hardware.limits.shared_bytes_per_block):
            reason = f"uses {binary.shared_bytes:,} bytes of shared memory; the limit is {limit:,}"
            return Failure(Status.FINALISE_FAILED, reason)
        try:
            self._gpu.functions[kernel] = self._driver.load(binary)
        except DeviceError as error:
            return Failure(Status.FINALISE_FAILED, str(error))
        return None

    def _launches(self, problem: Gemm, candidate: Candidate) -> list[Launch]:
        assert isinstance(candidate.family, TritonFamily)
        return candidate.family.launches(candidate.config, problem, self.hardware)

    @contextmanager
    def _using_device(self) -> Iterator[None]:
        with self._driver.current():
            try:
                yield
            finally:
                self._gpu.release()

    @contextmanager
    def testbed(self, problem: Gemm) -> Iterator[GpuTestbed]:
        with self._using_device():
            self._timer = self._timer or gated_timer.GatedTimer(self._gpu, self.hardware)
            yield GpuTestbed(self._gpu, self._timer, problem, partial(self._launches, problem))

    def run(self, problem: Gemm, candidate: Candidate, operands: Mapping[str, object]) -> None:
        arrays = bind_operands(problem, operands)
        driver, gpu = self._driver, self._gpu
        with self._using_device():
            for name, array in arrays.items():
                if isinstance(array, DeviceArray) and not driver.owns(array.address):
                    raise InvalidInputError(f"{name} is on another device; move it to this one")
            # The arrays' producers may still be writing them, on streams of their own.
            driver.synchronize()
            addresses = {"workspace": gpu.buffer("workspace", candidate.workspace_bytes(problem))}
            dense = {
                name: array if isinstance(array, DeviceArray) else np.ascontiguousarray(array)
                for name, array in arrays.items()
            }
            homes = {
                name: array.address if isinstance(array, DeviceArray) else array.ctypes.data
                for name, array in dense.items()
            }
            for name, array in dense.items():
                # Kernels are compiled for aligned device memory. Anything else is staged.
                if isinstance(array, DeviceArray) and array.address % VECTOR_BYTES == 0:
                    addresses[name] = array.address
                    continue
                addresses[name] = gpu.buffer(name, array.nbytes)
                if name != "c" or problem.beta:
                    driver.copy(addresses[name], homes[name], array.nbytes)
            gpu.bind(self._launches(problem, candidate), addresses)()
            if addresses["c"] != homes["c"]:
                driver.copy(homes["c"], addresses["c"], dense["c"].nbytes)
            driver.synchronize()
        if isinstance(arrays["c"], np.ndarray) and dense["c"] is not arrays["c"]:
            arrays["c"][...] = dense["c"]

    def close(self) -> None:
        if self._gpu.functions:
            with self._driver.current():
                self._gpu.release(larger_than=0)
        self._gpu.functions.clear()
        self._timer = None
        self._driver.close()
