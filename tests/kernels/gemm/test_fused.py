"""Other types, scales, epilogues and padded rows: in the kernels, the check and the model."""

from dataclasses import replace

import numpy as np
import pytest

from tests.interpreter import interpreted_runtime
from tests.kernels.gemm.fused import ACTIVATIONS, assert_right, operands, reference_on
from tests.operands import launched
from tests.scripted import attempted, selector_over
from tilecast import Family, Gemm, InvalidInputError, Selector, load_hardware
from tilecast.bench.arrays.tensors import bind_tensors
from tilecast.kernels.family import Buffers
from tilecast.kernels.gemm.cpu import NumpyMatmul
from tilecast.kernels.gemm.naive import TritonNaive
from tilecast.kernels.gemm.persistent import TritonPersistent
from tilecast.kernels.gemm.problem import EXTRAS, OPERAND_STEPS
from tilecast.kernels.gemm.skinny import TritonSkinny
from tilecast.kernels.gemm.stream_k import TritonStreamK
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.kernels.reference import sample_operands
from tilecast.kernels.vendor.gemm import VENDOR

H100 = load_hardware("h100")
TILE = {"block_m": 16, "block_n": 32, "block_k": 64}
# The interpreter is wrong for bf16.
FP16 = {"out_dtype": "fp16"}
ELEMENTWISE = [
    Gemm(9, 40, 136, "fp16", beta=0.5, epilogue="bias,relu"),
    Gemm(9, 40, 136, "fp16", "NN", batch=2, out_dtype="fp32", epilogue="bias,gelu"),
    Gemm(9, 40, 136, "fp32", alpha=-0.5, epilogue="gelu_tanh"),
    Gemm(9, 40, 144, "fp8", dtype_b="e5m2", scaling="tensor", epilogue="bias,silu", **FP16),
]
TILED_ONLY = [
    Gemm(9, 40, 136, "int8", batch=2, beta=1),
    Gemm(9, 40, 136, "int8", "NN", scaling="row", epilogue="bias", **FP16),
    Gemm(9, 40, 136, "fp16", dtype_b="int8", scaling="row"),
    Gemm(9, 40, 136, "fp16", "TN", dtype_b="fp32"),
    Gemm(9, 136, 200, "fp8", batch=2, scaling="block128", **FP16),
    Gemm(9, 20, 136, "int8", "TN", scaling="block128", out_dtype="fp32"),
    Gemm(9, 40, 136, "fp16", batch=2, beta=0.5, epilogue="relu", lda=140, ldb=144, ldc=44),
    Gemm(9, 20, 136, "fp16", batch=2, epilogue="bias,silu,residual", ldc=24),
    Gemm(9, 20, 136, "fp16", "TN", batch=2, lda=11, ldb=24, ldc=100),
]
GATED = [
    Gemm(9, 44, 72, "fp16", "NN", batch=2, epilogue="bias,swiglu"),
    Gemm(9, 140, 136, "fp8", scaling="block128", epilogue="swiglu", ldc=72, **FP16),
    Gemm(9, 44, 72, "fp16", batch=2, epilogue="bias,swiglu_pair", ldb=80),
]
MX = [
    Gemm(9, 20, 72, "fp4", batch=2, lda=80, **FP16),
    Gemm(9, 20, 72, "fp8", dtype_b="fp4", epilogue="bias", **FP16),
    Gemm(9, 20, 72, "fp8", "TN", scaling="mx32", **FP16),
]
EVERY = [*ELEMENTWISE, *TILED_ONLY, *GATED, *MX]
OTHERS = [
    *TritonPersistent().sweep(**TILE, programs=3),
    *TritonStreamK().sweep(**TILE, programs=3),
    *TritonSkinny().sweep(**TILE, split_k=(1, 2)),
]
WHOLE, SPLIT = TritonTiled().sweep(**TILE, split_k=(1, 2))
RUNS = [
    *((problem, each) for problem in ELEMENTWISE for each in OTHERS),
    *((problem, each) for problem in (*ELEMENTWISE, *TILED_ONLY) for each in (WHOLE, SPLIT)),
    *((problem, WHOLE) for problem in GATED),
    (TILED_ONLY[4], *TritonTiled().sweep(**TILE | {"block_n": 256})),
    (ELEMENTWISE[3], *TritonNaive().sweep()),
]


@pytest.mark.parametrize(("problem", "candidate"), RUNS, ids=str)
def test_a_kernel_matches_a_float64_product(interpreter, problem, candidate):
    arrays, expected = operands(problem)
    assert_right(problem, launched(interpreted_runtime(), problem, candidate, arrays), expected)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_activation_is_as_exact_as_fp32_at_any_size(interpreter, activation):
    sizes = np.concatenate([np.linspace(0, 20, 250), np.logspace(-30, 30, 37), [np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(1, -1, 1)
    problem = Gemm(1, x.size, 1, "fp32", epilogue=activation)
    arrays = {"a": np.ones((1, 1, 1), np.float32), "b": x, "c": np.zeros((1, 1, x.size), x.dtype)}
    with np.errstate(all="ignore"):
        got = launched(interpreted_runtime(), problem, WHOLE, arrays).ravel() / x.ravel()
        exact = ACTIVATIONS[activation](x.ravel().astype(float)) / x.ravel()
    np.testing.assert_allclose(got, exact, rtol=0, atol=2e-7)


@pytest.mark.parametrize("problem", EVERY, ids=str)
def test_both_references_match_a_float64_product(interpreter, problem):
    arrays, expected = operands(problem)
    on_host = problem.reference(**problem.reference_arguments(arrays))
    np.testing.assert_allclose(on_host, expected, rtol=1e-9, atol=1e-9)
    on_device = reference_on(interpreted_runtime(), problem, arrays)
    np.testing.assert_allclose(on_device, expected, rtol=1e-5, atol=2e-5)


def test_run_keeps_the_padding_of_c(interpreter):
    arrays, expected = operands(problem := TILED_ONLY[-1])
    interpreted_runtime().run(problem, WHOLE, arrays)
    assert_right(problem, arrays["c"], expected)


class Careless(Family):
    """Computes the problem on the host, with one fault."""

    name, on_cpu, takes = "careless", True, (*EXTRAS, *OPERAND_STEPS)
    operand_faults = ("bias", "residual", "b_up", "scale_a", "scale_b")
    knobs = {"fault": ("none", "activation", "other", "padding", *operand_faults)}  # noqa: RUF012

    def why_not(self, config, problem, hardware):
        bends = problem.activation not in (None, "swiglu")
        has = {"none": True, "activation": bends, "other": bends, "padding": problem.ldc}
        return None if has.get(config["fault"], config["fault"] in problem.operands) else "no such"

    def launch(self, kernel, problem, buffers):
        fault, arrays = kernel["fault"], {name: getattr(buffers, name) for name in problem.operands}
        if fault in arrays:
            neutral = 0 if "scale" not in fault else 127 if problem.scale_mode == "mx32" else 1
            arrays[fault] = np.full_like(arrays[fault], neutral)
        if fault in ("activation", "other"):
            other = ["gelu" if problem.activation == "silu" else "silu"] * (fault == "other")
            steps = ["bias"] * problem.has_bias + other + ["residual"] * problem.has_residual
            problem = replace(problem, epilogue=steps)
        with np.errstate(over="ignore"):
            buffers.c[...] = problem.reference(**problem.reference_arguments(arrays))
        if fault == "padding":
            buffers.c[..., -1] = 0


class CarelessOnGpu(Careless):
    on_cpu = False

    def __init__(self, driver):
        self.driver = driver

    def launch(self, kernel, problem, buffers):
        def on_host(buffer):
            memory = self.driver.memory[buffer.address][: buffer.nbytes]
            return memory.view(buffer.dtype).reshape(buffer.shape)

        arrays = {name: on_host(getattr(buffers, name)) for name in problem.operands}
        self.driver.enqueue(
            lambda: Careless.launch(self, kernel, problem, buffers.replace(**arrays))
        )


def failed_faults(runtime, family, problem):
    """Returns, for each fault that applies, whether the check caught it."""
    from tilecast.bench.failures import CandidateError

    caught = {}
    for each in family.sweep(**family.knobs):
        caught[each] = None if family.why_not(each.config, problem, H100) else False
    applying = [each for each, verdict in caught.items() if verdict is False]
    for load in getattr(runtime, "_support", lambda _: ())(problem):
        load()
    with runtime.testbed(problem) as testbed:
        for each in applying:
            try:
                testbed.check(each)
            except CandidateError as error:
                assert error.failure.status == "wrong_output", error.failure
                caught[each] = True
    return {each.config["fault"]: caught[each] for each in applying}


LONG = [
    Gemm(4, 8, 32768, "fp8", scaling="tensor", epilogue="bias,gelu"),
    Gemm(4, 8, 32768, "bf16", epilogue="bias,silu"),
    Gemm(4, 16, 32768, "fp8", epilogue="bias,swiglu"),
    Gemm(4, 8, 4096, "bf16", out_dtype="fp8", epilogue="bias,relu"),
]


@pytest.mark.parametrize("problem", [*EVERY, *LONG], ids=str)
def test_the_hosts_check_passes_only_the_kernel_that_leaves_nothing_out(problem):
    runtime = Selector.for_device("cpu", False).engine.tuner.runtime
    caught = failed_faults(runtime, Careless(), problem)
    assert caught == {fault: fault != "none" for fault in caught}


@pytest.mark.parametrize(
    "problem", [ELEMENTWISE[3], *TILED_ONLY[:2], TILED_ONLY[-2], *GATED[1:], MX[0]], ids=str
)
def test_the_devices_check_passes_only_the_kernel_that_leaves_nothing_out(interpreter, problem):
    runtime = interpreted_runtime()
    caught = failed_faults(runtime, CarelessOnGpu(runtime.driver), problem)
    assert caught == {fault: fault != "none" for fault in caught}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("activation", ["", "relu", "gelu_tanh"])
def test_the_check_passes_sums_that_are_rounded_before_the_bias_is_added(dtype, activation):
    problem = Gemm(200, 272, 1008, dtype, epilogue=f"bias,{activation}")
    arrays = sample_operands(problem)
    kind, (a, b, bias) = arrays["c"].dtype, (arrays[x].astype(float) for x in ("a", "b", "bias"))
    sums = (a @ b.swapaxes(1, 2)).astype(kind).astype(float)
    got = ACTIVATIONS[problem.activation](sums + bias).astype(kind)
    assert problem.count_wrong("c", got, problem.reference(a, b, bias=bias), 1.0) == 0


def test_a_search_times_our_kernels_with_their_epilogue_and_the_store_keeps_them_apart(
    interpreter, tmp_path
):
    plain = Gemm(9, 20, 72, "fp16")
    fused = replace(plain, epilogue="bias,gelu")
    options = {"candidates": [WHOLE, SPLIT], "model": "none", "timing": "fixed,runs=1"}
    selector = selector_over(interpreted_runtime(), store=tmp_path, **options)
    assert [trial.status for trial in attempted(selector.tune(fused))] == ["timed"] * 2
    again = selector_over(interpreted_runtime(), store=tmp_path, **options)
    assert [again.find_best_solution(each).source for each in (fused, plain)] == [
        "stored",
        "predicted",
    ]


@pytest.mark.parametrize(
    "problem", [x for x in EVERY if x.b_type in ("fp16", "fp32", "int8")], ids=str
)
def test_the_cpu_runs_every_problem_whose_types_it_has(problem):
    arrays, expected = operands(problem)
    assert_right(problem, Selector.for_device("cpu", False).run(problem, **arrays), expected)


def test_the_c_kernel_takes_an_epilogue_in_fp32():
    arrays, expected = operands(problem := Gemm(9, 40, 72, "fp32", beta=2, epilogue="bias,gelu"))
    got = Selector.for_device("cpu", False).run(problem, **arrays, only="cpu_tiled")
    assert_right(problem, got, expected)


@pytest.mark.parametrize("problem", [ELEMENTWISE[0], TILED_ONLY[0], TILED_ONLY[-1]], ids=str)
def test_a_family_is_never_offered_what_its_takes_does_not_list(problem):
    class Plain(Family):
        name, on_cpu = "plain", True

        def cost_us(self, config, problem, hardware):
            return 1e-3

        def launch(self, kernel, problem, buffers):
            raise AssertionError("it ran")

    (candidate,) = Plain().sweep()
    selector = Selector.for_device("cpu", False, families=[Plain()])
    assert problem.extras[0] in candidate.why_not(problem, selector.hardware)
    assert selector.find_best_solution(Gemm(8, 8, 8)).kernel == "plain"
    assert selector.find_best_solution(problem).kernel == NumpyMatmul.name


@pytest.mark.parametrize("hardware", ["h100", "a100", "mi355x"])
def test_every_offered_candidate_can_run_its_problem(hardware):
    selector = Selector(hardware)
    for small in (*ELEMENTWISE, *TILED_ONLY, *GATED):
        problem = small.resized(m=512, n=1024, k=2048)
        if not problem.variant.refusal(selector.hardware):
            top = selector.find_top_solutions(problem, 5)
            assert [each.candidate.why_not(problem, selector.hardware) for each in top] == [
                None
            ] * 5


def test_what_no_kernel_of_ours_takes_is_refused_with_a_reason():
    problem = Gemm(64, 64, 64, "fp8", scaling="mx32")
    assert "mx32" in WHOLE.why_not(problem, H100)
    assert not Selector("h100", candidates=[WHOLE]).find_top_solutions(problem)
    assert "vendor's library" in Selector("h100").find_top_solutions(problem).note
    assert "split-K" in SPLIT.why_not(GATED[0], H100)
    assert "dense rows" in OTHERS[0].why_not(TILED_ONLY[-1], H100)
    with pytest.raises(InvalidInputError, match="no fp4 instructions"):
        Selector("h100").find_best_solution(Gemm(64, 64, 64, "bf16", dtype_b="fp4"))


def test_predictions_follow_the_work():
    def best_us(m, model=None, **fields):
        selector = Selector("h100", model=model)
        return selector.find_best_solution(Gemm(m, 8192, 8192, **fields)).predicted_us

    plain = best_us(4096, dtype="bf16")
    assert best_us(4096, dtype="bf16", epilogue="bias") == plain
    # The correction has seen no activation, and may move a time by more than this one costs.
    bare, fused = (best_us(4096, "none", dtype="bf16", epilogue=each) for each in ((), "gelu"))
    assert bare < fused < 1.2 * bare
    assert 0.97 * plain < best_us(4096, dtype="bf16", epilogue="gelu") < 1.2 * plain
    assert 0.4 * plain < best_us(4096, dtype="int8") < 0.8 * plain
    assert best_us(4096, dtype="fp8") < best_us(4096, dtype="fp8", scaling="block128")
    # Decoding is bound by reading the weights.
    assert best_us(1, dtype="bf16", dtype_b="int8") < 0.85 * best_us(1, dtype="bf16")


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(9, 40, 72, "fp32", "TN", alpha=0.5, epilogue="bias", lda=12, ldb=48),
        Gemm(9, 40, 72, "fp32", beta=0.5, ldc=44),
        Gemm(9, 40, 72, "fp32", batch=2, epilogue="bias"),
        Gemm(9, 40, 72, "fp32", epilogue="bias,relu"),
        Gemm(24, 40, 72, "int8"),
        Gemm(16, 48, 64, "fp8", scaling="tensor", epilogue="bias", out_dtype="fp16"),
    ],
    ids=str,
)
def test_pytorchs_one_call_matches_a_float64_product(problem):
    pytest.importorskip("torch")
    assert VENDOR.why_not(problem, H100) is None
    arrays, expected = operands(problem)
    buffers = Buffers(workspace=np.empty(0, np.uint8), **arrays)
    bind_tensors(lambda tensors: VENDOR.family.bind(None, problem, tensors), buffers)()
    assert_right(problem, arrays["c"], expected)


@pytest.mark.parametrize(
    "problem",
    [*ELEMENTWISE, *TILED_ONLY[:-1], *GATED, *MX, Gemm(9, 8, 8, "fp16", epilogue="bias", ldc=16)],
    ids=str,
)
def test_pytorch_is_refused_what_it_has_no_one_call_for(problem):
    assert VENDOR.why_not(problem, H100)


def test_pytorchs_own_types_for_fp4_and_its_scales_are_taken():
    torch = pytest.importorskip("torch")
    from tilecast.bench.arrays.operands import bind_operands

    arrays, _ = operands(MX[0])
    kinds = {"a": torch.float4_e2m1fn_x2, "scale_a": torch.float8_e8m0fnu}
    tensors = {name: torch.from_numpy(arrays[name]).view(kind) for name, kind in kinds.items()}
    bound = bind_operands(MX[0], arrays | tensors)
    assert all(np.array_equal(bound[name], arrays[name]) for name in kinds)
