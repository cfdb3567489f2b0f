"""im2col around the Triton GEMMs, in the interpreter."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.conv.geometries import conv_operands, interpreted, random_convs
from tests.kernels.conv.staged import (
    assert_right,
    config_of,
    offered,
    product,
    usual_tolerance,
    with_bias,
)
from tilecast import load_hardware
from tilecast.kernels.conv.im2col import Im2col
from tilecast.kernels.conv.problem import DIRECTIONS, Conv
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.kernels.tiling import MAX_WORKSPACE_BYTES

H100 = load_hardware("h100")
LAYOUTS = ("NCHW", "NHWC")


def check(problem, family=None, gemm="triton_tiled", **knobs):
    family = family or Im2col(problem.direction)
    arrays, expected = conv_operands(problem)
    config = config_of(family, gemm, **knobs)
    assert_right(problem, interpreted(family, config, problem, H100, arrays), expected)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_matches_the_reference(interpreter, direction):
    for problem in random_convs(14, seed=DIRECTIONS.index(direction), direction=direction):
        check(problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(8, 8, 8, 1), (3, 5, 3, 1), (3, (6, 10), 5, 3)])
def test_a_batch_that_does_not_fit_goes_in_chunks(interpreter, shape, direction, layout):
    stride = 2 if shape[0] == 8 and layout == "NHWC" else 1
    problem = Conv(4, *shape, stride=stride, direction=direction, layout=layout, dtype="fp16")
    family = Im2col(direction)
    if whole := family.staging(problem).size_bytes:
        family.room_bytes = whole - 1
        assert family.staging(problem).size_bytes <= whole
    check(problem, family)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("gemm", "knobs"),
    [
        ("triton_tiled", {"split_k": 2, "block_k": 16}),
        ("triton_persistent", {"programs": 2}),
        ("triton_stream_k", {"programs": 3, "block_k": 16}),
        ("triton_skinny", {"split_k": 2, "block_k": 64}),
        ("triton_naive", {}),
    ],
)
def test_every_gemm_finds_its_matrices_and_its_own_workspace(interpreter, gemm, knobs, direction):
    layout = "NCHW" if direction == "backward_weights" else "NHWC"
    problem = Conv(2, 8, 4, 24, 3, padding=1, direction=direction, layout=layout, dtype="fp16")
    check(problem, None, gemm, **knobs)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_large_nchw_images_each_get_a_gemm_and_are_not_copied(interpreter, direction):
    problem = Conv(17, 4, 8, 6, 1, groups=1 + (direction == "forward"), direction=direction)
    plan = Im2col(direction).staging(problem := problem.with_dtype("fp16"))
    assert (plan.slices, set(plan.parts)) == (17, {"w"})
    check(problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "groups"), [(8, 1), (5, 1), (5, 2)])
def test_a_bias_is_added_to_each_output_channel(interpreter, size, groups, layout):
    problem = Conv(2, 4, size, 6, 3, padding=1, groups=groups, layout=layout, dtype="fp32")
    family, (arrays, expected) = Im2col("forward"), with_bias(problem, *conv_operands(problem))
    got = interpreted(family, config_of(family, "triton_tiled"), problem, H100, arrays)
    np.testing.assert_allclose(got, expected, atol=usual_tolerance(problem).absolute)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("n", "layout"), [(128, "NHWC"), (1, "NCHW")])
def test_a_pointwise_convolution_is_the_gemm_alone(n, layout, direction):
    problem = Conv(n, 256, 56, 64, 1, direction=direction, layout=layout, dtype="fp16")
    family = Im2col(direction)
    for config in offered(family, problem, H100):
        modules = {each.kernel.module for each in family.launches(config, problem, H100)}
        assert "conv_patches" not in modules


@pytest.mark.parametrize("hardware", [H100, load_hardware("mi300x")], ids=lambda each: each.name)
def test_what_it_offers_for_real_layers_fits_and_is_described(hardware):
    layers = [((3, 230, 64, 7), 2, 1), ((64, 56, 64, 3), 1, 1), ((88, 56, 88, 3), 2, 88)]
    for (shape, stride, groups), direction, layout in itertools.product(
        layers, DIRECTIONS, LAYOUTS
    ):
        settings = {"direction": direction, "layout": layout, "dtype": "fp16"}
        problem = Conv(128, *shape, stride=stride, groups=groups, **settings)
        configs = offered(family := Im2col(direction), problem, hardware)
        assert 4 <= len(configs) <= 12, problem
        assert all(family.workspace_bytes(c, problem) <= MAX_WORKSPACE_BYTES for c in configs)
        assert all(c[knob] in legal for c in configs for knob, legal in family.knobs.items())
        made = product(family, configs, problem, hardware)
        assert problem.flops <= made.repeats * made.gemm.flops < 2 * problem.flops
        assert [each.block_m for each in made.tilings] == [each["block_m"] for each in configs]


def test_an_image_whose_patches_do_not_fit_is_refused():
    problem = Conv(1, 64, 2048, 64, 3, dtype="fp16")
    assert "workspace" in Im2col("forward").refusal(problem, H100)


def test_sums_that_are_added_up_further_avoid_a_gemm_that_would_round_them():
    problem = Conv(8, 64, 56, 64, 3, direction="backward_data", layout="NHWC", dtype="fp16")
    family = Im2col("backward_data")
    assert "fp32" in family.why_not(config_of(family, "triton_specialised"), problem, H100)


def test_its_version_follows_the_gemms(monkeypatch):
    before = Im2col("forward").version
    monkeypatch.setattr(TritonTiled, "version", "other")
    assert Im2col("forward").version != before


def test_a_persistent_tile_that_overflows_shared_memory_in_fp32_is_not_offered():
    def persistent_tiles(direction):
        layer = Conv(128, 256, 14, 256, 3, padding=1, dtype="fp16", direction=direction)
        family, tile = Im2col(layer.direction), {"block_k": 64, "num_warps": 8, "num_stages": 3}
        configs = (
            config_of(family, "triton_persistent") | tile | {"block_m": 128, "block_n": n}
            for n in (128, 256)
        )
        layer = replace(layer, layout="NHWC")
        return [each["block_n"] for each in configs if not family.why_not(each, layer, H100)]

    # Going backward, overlapping patches are added up, so the GEMM writes fp32.
    assert (persistent_tiles("forward"), persistent_tiles("bwd")) == ([128, 256], [128])
