"""Winograd around the Triton GEMMs: in the interpreter, and compiled for real."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.conv.geometries import conv_operands, interpreted, random_convs
from tests.kernels.conv.staged import assert_right, config_of, offered, product, with_bias
from tilecast import load_hardware
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.conv.winograd import Winograd
from tilecast.kernels.tiling import MAX_WORKSPACE_BYTES

H100 = load_hardware("h100")
LAYOUTS = ("NCHW", "NHWC")
SUITED = {"filter": 3, "stride": 1, "dilation": 1}
# The transforms along one axis: of the pixels, of the taps and of their products.
PIXELS = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
PRODUCTS = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
COMPILING = """
import json, sys
from tests.kernels.conv.staged import config_of
from tilecast import Conv, load_hardware
import pathlib, tempfile
from tilecast.bench.compile.binary_cache import BinaryCache
from tilecast.bench.compile.triton_compiler import TritonCompiler
folder = tempfile.TemporaryDirectory()
cache = BinaryCache(pathlib.Path(folder.name))
from tilecast.kernels.conv.winograd import Winograd

family = Winograd("forward")
for name, dtype, layout in json.loads(sys.argv[1]):
    hardware, problem = load_hardware(name), Conv(8, 64, 14, 64, 3, dtype=dtype, layout=layout)
    for launch in family.launches(config_of(family, "triton_tiled"), problem, hardware, True):
        if launch.kernel.module == "conv_winograd":
            binary = TritonCompiler(hardware, cache).compile(launch.kernel)
            assert getattr(binary, "spills", None) == 0, (name, launch.kernel, binary)
"""


def check(problem, family=None, gemm="triton_tiled", bias=False, **knobs):
    family, (arrays, expected) = family or Winograd(problem.direction), conv_operands(problem)
    if bias:
        arrays, expected = with_bias(problem, arrays, expected)
    got = interpreted(family, config_of(family, gemm, **knobs), problem, H100, arrays)
    assert_right(problem, got, expected, family.tolerance)
    return got


def modelled(x, w):
    """The kernels' roundings in numpy, for NCHW with no padding. The interpreter lacks bf16."""

    def transformed(matrix, values):
        return (matrix @ values.astype(float) @ matrix.T).astype(x.dtype).astype(float)

    tiles = np.lib.stride_tricks.sliding_window_view(x, (4, 4), (2, 3))[:, :, ::2, ::2]
    operands = transformed(PIXELS, tiles), transformed(TAPS, w)
    products = np.einsum("nchwij,kcij->nkhwij", *operands, optimize=True).astype(x.dtype)
    y = transformed(PRODUCTS, products).swapaxes(3, 4)
    return y.reshape(len(x), len(w), *(side - 2 for side in x.shape[2:]))


@pytest.mark.parametrize("direction", Winograd.directions)
@pytest.mark.parametrize(
    ("count", "fixed"),
    [
        (4, {"layout": "NHWC", "groups": 1}),
        (1, {"layout": "NHWC", "groups": 2}),
        # The interpreter is slow with many channels, since each has programs of its own.
        (2, {"layout": "NCHW", "groups": 1, "c": 3, "k": 5}),
        (1, {"layout": "NCHW", "groups": 2, "c": 6, "k": 2, "dtype": "fp32"}),
    ],
    ids=str,
)
def test_it_matches_the_reference(interpreter, count, fixed, direction):
    for problem in random_convs(count, len(direction), direction=direction, **fixed, **SUITED):
        check(problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", Winograd.directions)
def test_a_batch_that_does_not_fit_goes_in_chunks(interpreter, direction, layout):
    problem = Conv(2, 4, (5, 4), 3, 3, padding=(4, 1), direction=direction, layout=layout)
    problem, family = problem.with_dtype("fp32"), Winograd(direction)
    family.room_bytes = family.staging(problem).size_bytes - 1
    assert family.staging(problem).images == 1
    check(problem, family)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bias_is_added_to_each_output_channel(interpreter, layout):
    check(Conv(1, 4, 5, 6, 3, padding=1, groups=2, layout=layout, dtype="fp32"), bias=True)


def test_a_split_gemm_has_a_workspace_of_its_own(interpreter):
    check(Conv(1, 32, 4, 8, 3, layout="NHWC", dtype="fp16"), split_k=2, block_k=16)


def test_the_kernels_round_as_the_model_of_them_does_at_512_channels(interpreter):
    problem = Conv(1, 512, 6, 8, 3, dtype="fp16", layout="NHWC")
    got, (arrays, _) = check(problem, block_k=128), conv_operands(problem)
    x, w, y = (np.moveaxis(each, -1, 1) for each in (arrays["a"], arrays["b"], got))
    assert np.mean(y == modelled(x, w)) > 0.9


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("channels", [1, 16, 512])
def test_its_rounding_passes_the_output_check_and_a_lost_tap_does_not(channels, dtype):
    problem = Conv(2, channels, 18, 64, 3, dtype=dtype)
    arrays, expected = conv_operands(problem)
    tolerance = problem.error_bound(Winograd.tolerance)
    assert tolerance.count_wrong(modelled(arrays["a"], arrays["b"]), expected) == 0
    arrays["b"][..., 0, 0] = 0
    assert tolerance.count_wrong(modelled(arrays["a"], arrays["b"]), expected) > expected.size / 2


@pytest.mark.parametrize("change", [{"filter": (3, 5)}, {"stride": (1, 2)}, {"dilation": 2}])
def test_it_refuses_other_filters(change):
    problem = replace(Conv(1, 8, 9, 8, 3, dtype="fp16"), **change)
    assert "3x3" in Winograd("forward").refusal(problem, H100)


@pytest.mark.parametrize("hardware", [H100, load_hardware("mi300x")], ids=lambda each: each.name)
def test_real_layers_fit_are_described_and_share_their_transforms(hardware):
    transforms = set()
    for (c, side), direction, layout in itertools.product(
        [(64, 56), (512, 7)], Winograd.directions, LAYOUTS
    ):
        problem = Conv(128, c, side, c, 3, padding=1, direction=direction, layout=layout)
        problem, family = problem.with_dtype("fp16"), Winograd(direction)
        configs = offered(family, problem, hardware)
        assert len(configs) == family.offered
        assert all(family.workspace_bytes(c, problem) <= MAX_WORKSPACE_BYTES for c in configs)
        made = product(family, configs, problem, hardware)
        flops = made.repeats * made.gemm.flops
        assert 16 / 36 <= flops / problem.flops < 0.6
        kernels = (each.kernel for each in family.launches(configs[0], problem, hardware))
        transforms |= {each for each in kernels if each.module == "conv_winograd"}
    assert len(transforms) == 3 * len(LAYOUTS)


def test_the_transforms_compile_without_spills(python):
    pytest.importorskip("triton")
    targets = [
        ("h100", "bf16", "NHWC"), ("mi250x", "fp32", "NCHW"), ("mi300x", "bf16", "NHWC"),
        ("mi355x", "fp16", "NHWC"), ("rx7900xtx", "fp16", "NHWC"),
    ]  # fmt: skip
    done = python("-c", COMPILING, json.dumps(targets))
    assert done.returncode == 0, done.stderr
