import numpy as np
import pytest

from tests.interpreter import InterpreterCompiler, InterpreterDriver, interpreted_runtime
from tests.operands import assert_right, operands
from tests.scripted import flat_model
from tilecast import DeviceError, Gemm, InvalidInputError, Selector
from tilecast.bench import gated_timer
from tilecast.bench.runtime import Failure
from tilecast.kernels.trial import Status
from tilecast.kernels.triton_families import TritonTiled

PROBLEM = Gemm(40, 72, 96, "fp16", alpha=0.5, beta=2.0)
PLAIN = Gemm(40, 72, 96, "fp16", alpha=0.5)


def first(problem):
    return Selector("h100").find_best_solution(problem).candidate


def selector_over(runtime):
    """Its model is too unsure to be contradicted, by the interpreter's times or a shared GPU's."""
    return Selector._over(runtime, model=flat_model(100, hardware=runtime.hardware))


@pytest.mark.parametrize("problem", [PROBLEM, Gemm(33, 17, 200, "fp32", "TN", batch=2)])
def test_tunes_and_then_runs_the_winner(gpu_runtime, problem):
    selector = selector_over(gpu_runtime)
    result = selector.tune(problem, k=2)
    assert [trial.status for trial in result.trials] == ["timed", "timed"]
    assert 0 < result.winner.time_us == result.trials[0].time_us <= result.trials[1].time_us
    arrays, expected = operands(problem)
    assert_right(problem, selector.run(problem, **arrays), expected)


def test_strided_host_arrays_are_staged(gpu_runtime):
    arrays, expected = operands(PROBLEM)
    strided = {name: np.repeat(array, 2, axis=1)[:, ::2] for name, array in arrays.items()}
    selector_over(gpu_runtime).run(PROBLEM, **strided)
    assert_right(PROBLEM, strided["c"], expected)


def test_a_problem_larger_than_the_device_is_refused_before_compiling(gpu_runtime):
    with pytest.raises(InvalidInputError, match=r"needs [0-9,.]+ GiB and .* has"):
        selector_over(gpu_runtime).tune(Gemm(500_000, 500_000, 64))


def with_argument(name, value):
    def change(launch):
        names = [parameter.name for parameter in launch.kernel.parameters]
        arguments = dict(zip(names, launch.arguments, strict=True)) | {name: value}
        return [launch._replace(arguments=tuple(arguments.values()))]

    return change


def skip_last_tile(launch):
    return [launch._replace(grid=(launch.grid[0] - 1, launch.grid[1]))]


@pytest.mark.parametrize(
    ("problem", "fault"),
    [
        (PLAIN, skip_last_tile),
        (PROBLEM, skip_last_tile),
        (PLAIN, lambda launch: []),
        (PLAIN, with_argument("alpha", 1.0)),
        (PROBLEM, with_argument("beta", 0.0)),
    ],
)
def test_a_wrong_kernel_is_caught_even_after_a_right_one(gpu_runtime, monkeypatch, problem, fault):
    candidate = first(problem)
    gpu_runtime.build(problem, [candidate], to_test=True)
    (launch,) = candidate.family.launches(candidate.config, problem, gpu_runtime.hardware)
    with gpu_runtime.testbed(problem) as testbed:
        assert testbed.check(candidate) is None
        monkeypatch.setattr(TritonTiled, "launches", lambda *_: fault(launch))
        failure = testbed.check(candidate)
    assert failure.status is Status.WRONG_OUTPUT
    assert "of 2,880 elements differ" in failure.reason


def test_test_data_is_uniform_and_differs_between_operands(interpreter):
    driver, problem = InterpreterDriver(), Gemm(128, 128, 128, "fp32")
    runtime = interpreted_runtime(driver)
    runtime.build(problem, [], to_test=True)
    with runtime.testbed(problem) as testbed:
        driver.synchronize()
        a, b = (driver.memory[testbed._addresses[name]].view(np.float32) for name in "ab")
    assert -1 <= a.min() < -0.99 < 0.99 < a.max() < 1
    assert a.std() == pytest.approx(3**-0.5, rel=0.02)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03
    assert abs(np.corrcoef(a[1:], a[:-1])[0, 1]) < 0.03


def test_every_sample_follows_an_eviction_and_batches_are_gated(interpreter):
    driver, problem = InterpreterDriver(), Gemm(8, 8, 8, "fp16")
    runtime, candidate = interpreted_runtime(driver), first(problem)
    runtime.build(problem, [candidate], to_test=True)
    with runtime.testbed(problem) as testbed:
        assert len(testbed.sample([candidate] * 70)) == 70
    assert [driver.launched[name] for name in ("gate", "evict", "tiled_gemm")] == [2, 70, 70]


def test_times_from_a_stream_that_was_not_held_are_never_used(interpreter, monkeypatch):
    monkeypatch.setattr(gated_timer, "_PATIENCES", (3, 5))
    driver = InterpreterDriver(blocking=True)
    with pytest.raises(DeviceError, match="stream could not be held"):
        selector_over(interpreted_runtime(driver)).tune(PLAIN, k=1)


def test_a_binary_that_overflows_shared_memory_is_never_loaded(interpreter):
    class Greedy(InterpreterCompiler):
        def compile(self, kernels):
            binaries = super().compile(kernels)
            return {k: binary._replace(shared_bytes=300_000) for k, binary in binaries.items()}

    failures = interpreted_runtime(compiler=Greedy()).build(PLAIN, [first(PLAIN)], to_test=False)
    reason = "uses 300,000 bytes of shared memory; the limit is 232,448"
    assert failures == {first(PLAIN): Failure(Status.FINALISE_FAILED, reason)}


def test_only_the_top_k_are_compiled_and_only_once(interpreter):
    compiler = InterpreterCompiler()
    selector = selector_over(interpreted_runtime(compiler=compiler))
    selector.tune(PLAIN, k=2)
    selector.tune(PLAIN, k=2, refresh=True)
    selector.run(PLAIN, **operands(PLAIN)[0])
    assert [kernel.function for kernel in compiler.compiled].count("tiled_gemm") == 2


def test_a_fault_that_kills_the_device_blames_one_candidate_and_stores_nothing(interpreter):
    class Faulting(InterpreterDriver):
        def synchronize(self):
            super().synchronize()
            if self.launched["tiled_gemm"]:
                raise DeviceError("illegal address")

        def free(self, address):
            del self.memory[address]

    selector = selector_over(interpreted_runtime(Faulting()))
    with pytest.raises(DeviceError, match=r"triton_tiled:.* faulted \(illegal address\)"):
        selector.tune(PLAIN)
    assert selector.find_best_solution(PLAIN).source == "predicted"


def test_device_arrays_are_used_in_place_unless_misaligned(interpreter):
    driver = InterpreterDriver()

    class OnDevice:
        def __init__(self, array, offset):
            address = driver.allocate(array.nbytes + offset)
            self.array = driver.memory[address][offset:].view(array.dtype).reshape(array.shape)
            self.array[...] = array
            self.__cuda_array_interface__ = self.array.__array_interface__

    selector = selector_over(interpreted_runtime(driver))
    for offset, staged in ((0, 0), (2, 3)):
        arrays, expected = operands(PROBLEM)
        arrays = {name: OnDevice(array, offset) for name, array in arrays.items()}
        before = len(driver.memory)
        selector.run(PROBLEM, **arrays)
        assert_right(PROBLEM, arrays["c"].array, expected)
        assert len(driver.memory) - before == staged

    elsewhere = selector_over(interpreted_runtime())
    with pytest.raises(InvalidInputError, match="a is on another device"):
        elsewhere.run(PROBLEM, **arrays)


def test_closing_gives_back_all_memory(interpreter):
    driver = InterpreterDriver()
    with selector_over(interpreted_runtime(driver)) as selector:
        selector.tune(PLAIN, k=1)
        assert driver.memory
    assert not driver.memory
