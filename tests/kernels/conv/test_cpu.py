"""The CPU's convolution families."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.conv.geometries import conv_operands, random_convs
from tests.kernels.conv.staged import assert_right, config_of, offered, product
from tilecast import Selector
from tilecast.bench.compile.builder import Compilers, Tools
from tilecast.kernels.conv.cpu import CpuIm2col, CpuNaive
from tilecast.kernels.conv.problem import DIRECTIONS, Conv
from tilecast.kernels.dtypes import DTYPES, numpy_dtype
from tilecast.kernels.family import Buffers


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    with Selector.for_device("cpu", store=False) as selector:
        hardware = selector.hardware
    return Tools(hardware, Compilers.for_hardware(hardware, "cc", tmp_path_factory.mktemp("c")))


def computed(family, config, problem, tools, arrays):
    workspace = np.full(family.workspace_bytes(config, problem) + 16, 0xFF, np.uint8)
    kernel = family.build(config, problem, tools)
    call = family.bind(kernel, problem, Buffers(**arrays, workspace=workspace))
    call()
    call()
    assert (workspace[-16:] == 0xFF).all()
    return arrays["c"]


def problems(direction):
    found = random_convs(30, seed=3, direction=direction)
    return found + [replace(each, dtype="bf16") for each in found[:5]]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("gemm", ["cpu_tiled", "numpy_matmul"])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_im2col_matches_the_reference(tools, in_chunks, gemm, direction):
    family = CpuIm2col(direction)
    if in_chunks:
        family.room_bytes = 0
    for problem in problems(direction):
        arrays, expected = conv_operands(problem)
        got = computed(family, config_of(family, gemm), problem, tools, arrays)
        assert_right(problem, got, expected)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_naive_kernel_matches_the_reference(tools, direction):
    for problem in problems(direction):
        arrays, expected = conv_operands(problem)
        assert_right(problem, computed(CpuNaive(direction), {}, problem, tools, arrays), expected)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("factor", [1.0, 0.3, 1.5])
def test_the_naive_kernel_rounds_every_value_as_numpy_does(tools, dtype, factor):
    problem, kind = Conv(1, 1, 256, 1, 1, dtype=dtype), numpy_dtype(DTYPES[dtype].storage)
    x = np.arange(2**16, dtype=np.uint16).view(kind).reshape(problem.shapes["x"])
    arrays = {"a": x, "b": np.full((1, 1, 1, 1), factor, kind), "c": np.zeros_like(x)}
    got = computed(CpuNaive("forward"), {}, problem, tools, arrays)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * arrays["b"].astype(np.float32)).astype(kind)
        np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_im2col_offers_and_describes_the_best_gemms(tools):
    family, problem = CpuIm2col("forward"), Conv(128, 64, 56, 64, 3, padding=1, dtype="fp32")
    configs = offered(family, problem, tools.hardware)
    made = product(family, configs, problem, tools.hardware)
    assert made.repeats > 1 and made.repeats * made.gemm.flops == problem.flops
    assert len(made.tilings) == len(configs) > 0
