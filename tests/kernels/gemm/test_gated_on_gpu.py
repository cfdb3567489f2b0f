"""swiglu in the Hopper kernel, a pair of weights, and a residual, against float64 on a GPU."""

import pytest

from tests.kernels.gemm import on_gpu
from tests.kernels.gemm.on_gpu import assert_all_timed, gemm, specialised, tiled

pytestmark = pytest.mark.gpu
selector, pytest_generate_tests = on_gpu.selector, on_gpu.pytest_generate_tests
test_a_kernel_matches_a_float64_product = on_gpu.test_a_kernel_matches_a_float64_product


def in_turn(*sides):
    name, knobs = specialised(*sides)
    return name, knobs | {"in_turn": 1}


# Each half of N ends within a tile. The wide problem gives each block several tiles.
PAIR = gemm("bf16", n=592, epilogue="swiglu_pair")
WIDE = gemm("bf16", m=1000, n=9232, k=136, epilogue="swiglu_pair")
JOINED = gemm("fp16", n=592, batch=2, epilogue="bias,swiglu")
RESIDUAL = gemm("bf16", epilogue="bias,gelu,residual")
CASES = [
    (PAIR, *specialised(128, 256)),
    (PAIR, *specialised(192, 128)),
    (PAIR, *specialised(128, 256, 1)),
    (PAIR.resized(m=13), *specialised(16, 128, 1)),
    (WIDE, *specialised(128, 256)),
    (WIDE, *in_turn(192, 128, 1)),
    (WIDE, *in_turn(64, 256)),
    (JOINED, *in_turn(128, 128)),
    (JOINED, *specialised(96, 256, 1)),
    (gemm("bf16", n=588, epilogue="swiglu"), *specialised(128, 128)),
    (gemm("fp8", n=592, epilogue="swiglu"), *specialised(128, 128)),
    (PAIR, *tiled()),
    (PAIR.resized(m=13), *tiled(1, 16, 32)),
    (RESIDUAL, *specialised()),
    (RESIDUAL, *specialised(16, 64, 1, 2)),
    (RESIDUAL, *tiled()),
    (RESIDUAL, *tiled(2)),
]
CHECKED = [PAIR, RESIDUAL]


@pytest.mark.parametrize("problem", CHECKED, ids=str)
def test_the_testbed_passes_both_families(selector, problem):
    assert_all_timed(selector, problem, CASES)
