"""Each type, scaling and epilogue against float64 on a Hopper GPU. All compile in one batch."""

import pytest

from tests.kernels.gemm import on_gpu
from tests.kernels.gemm.fused import assert_right, operands, reference_on
from tests.kernels.gemm.on_gpu import assert_all_timed, gemm, specialised, tiled

pytestmark = pytest.mark.gpu
selector, pytest_generate_tests = on_gpu.selector, on_gpu.pytest_generate_tests
test_a_kernel_matches_a_float64_product = on_gpu.test_a_kernel_matches_a_float64_product

RESIDENT = {"block_m": 64, "block_n": 64}
GELU = gemm("bf16", epilogue="bias,gelu_tanh")
TENSOR = gemm("fp8", dtype_b="e5m2", out_dtype="fp16", scaling="tensor", epilogue="bias")
WIDE = gemm("bf16", out_dtype="fp32")
INT8 = gemm("int8")
BLOCKS = gemm("fp8", scaling="block128")
SWIGLU = gemm("bf16", epilogue="bias,swiglu")
PADDED = gemm("fp16", epilogue="bias,relu", lda=1024, ldb=1016, ldc=280)
WEIGHTS = gemm("bf16", dtype_b="int8", scaling="row")
# The problem, the family, and enough knobs to find a candidate in the catalogue.
CASES = [
    *((each, *tiled()) for each in (GELU, TENSOR, WIDE, INT8, BLOCKS, SWIGLU, PADDED, WEIGHTS)),
    *((each, *tiled(split_k=2)) for each in (GELU, INT8, PADDED)),
    (BLOCKS, *tiled(2, 16, 256)),
    (gemm("int8", "NN", batch=2, beta=1), *tiled()),
    (gemm("int8", scaling="row", epilogue="bias,silu"), *tiled()),
    (gemm("int8", scaling="block128"), *tiled()),
    (gemm("fp16", "TN", dtype_b="bf16", alpha=0.5, beta=0.5, epilogue="gelu"), *tiled()),
    (gemm("fp16", "NN", dtype_b="fp8"), *tiled()),
    (gemm("fp8", out_dtype="fp8", epilogue="bias"), *tiled()),
    (gemm("fp8", scaling="block128", epilogue="swiglu"), *tiled()),
    (gemm("fp16", "NN", epilogue="swiglu"), *tiled(1, 16)),
    *((each, *specialised()) for each in (GELU, TENSOR, WIDE)),
    (gemm("fp16", beta=0.5, epilogue="gelu"), *specialised(64, 64, swapped=1)),
    (gemm("bf16", epilogue="bias,silu"), *specialised(16, 64, swapped=1, split_k=2)),
    *((each, "triton_persistent", RESIDENT) for each in (GELU, TENSOR, WIDE)),
    (GELU, "triton_stream_k", RESIDENT),
    (GELU.resized(m=13), "triton_skinny", {"block_n": 16, "split_k": 2}),
    (TENSOR.resized(m=13), "triton_skinny", {"block_n": 32}),
]
CHECKED = [GELU, TENSOR, WIDE, INT8, BLOCKS, SWIGLU, PADDED, WEIGHTS]
BY_PYTORCH = [GELU, TENSOR, WIDE, INT8, gemm("fp16", lda=1024, ldb=1016, ldc=280)]
# An H100 multiplies no fp4, but its reference kernel is plain arithmetic.
MX = gemm("fp4", epilogue="bias")
OTHER_LAUNCHES = MX.reference_launches()


@pytest.mark.parametrize("problem", BY_PYTORCH, ids=str)
def test_pytorch_matches_a_float64_product(selector, problem):
    pytest.importorskip("torch")
    arrays, expected = operands(problem)
    assert_right(problem, selector.run(problem, **arrays, only="torch_matmul"), expected)


@pytest.mark.parametrize("problem", CHECKED, ids=str)
def test_the_testbed_passes_each_family_and_pytorch(selector, problem):
    pytest.importorskip("torch")
    assert_all_timed(selector, problem, CASES, ["torch_matmul"] if problem in BY_PYTORCH else [])


def test_the_reference_kernel_decodes_fp4_and_its_scales(selector):
    arrays, expected = operands(MX)
    got = reference_on(selector.engine.tuner.runtime, MX, arrays)
    assert_right(MX, got, expected)
