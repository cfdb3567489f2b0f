"""The direct convolution: right in the interpreter, and compiled for real."""

import itertools
import random
import re

import numpy as np
import pytest

from tests.kernels.conv.geometries import random_convs
from tests.kernels.conv.triton_checks import H100, TARGETS, assert_matches, compiled, configs
from tilecast import load_hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.direct import Direct
from tilecast.kernels.conv.implicit_gemm import ImplicitGemm
from tilecast.kernels.conv.problem import DIRECTIONS, Conv
from tilecast.predictor.analytical.conv import conv_cost

LAYOUTS = ("NCHW", "NHWC")


def depthwise(channels, size, **more):
    settings = {"padding": 1, "groups": channels, "dtype": "fp16"} | more
    return Conv(128, channels, size, channels, 3, **settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_matches_the_reference(interpreter, direction, layout):
    family, rng = Direct(direction), random.Random(direction + layout)
    for groups, c, k in ((8, 8, 8), (1, 2, 3), (2, 4, 6)):
        fixed = {"groups": groups, "c": c, "k": k, "direction": direction, "layout": layout}
        fixed["filter"] = (rng.randint(1, 3), rng.randint(1, 4))
        (problem,) = random_convs(1, rng.random(), **fixed)
        assert_matches(family, rng.choice(configs(family, problem)), problem, rng.random() < 0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_strided_depthwise_layer_spans_several_blocks(interpreter, direction, layout):
    settings = {"direction": direction, "layout": layout, "dtype": "fp16"}
    problem = Conv(2, 12, (7, 9), 12, 3, stride=2, padding=1, groups=12, **settings)
    span, splits = (9, 2) if direction == "backward_weights" else (1, 1)
    config = {"block_pixels": 32, "block_channels": 8, "num_warps": 4}
    assert_matches(Direct(direction), config | {"span": span, "split_k": splits}, problem, True)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_space_is_small_and_applies_and_is_predicted(direction):
    family = Direct(direction)
    large = [depthwise(88, 56, direction=direction, layout=layout) for layout in LAYOUTS]
    for problem in large + random_convs(30, 5, direction=direction):
        offered = configs(family, problem)
        assert 0 < len(offered) <= 16, problem
        for config in offered:
            assert all(value in family.knobs[knob] for knob, value in config.items())
            assert family.why_not(config, problem, H100) is None
        candidates = [Candidate(family, tuple(config.values())) for config in offered]
        times = conv_cost(problem, candidates, H100).total_us
        assert (np.isfinite(times) & (times > 0)).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_model_prefers_it_only_for_thin_groups(direction, layout):
    def best(problem):
        families = Direct(direction), ImplicitGemm(direction)
        offered = [Candidate(f, (*c.values(),)) for f in families for c in configs(f, problem)]
        return offered[conv_cost(problem, offered, H100).total_us.argmin()].family.algorithm

    assert best(depthwise(88, 28, direction=direction, layout=layout)) == "direct"
    assert best(depthwise(88, 28, direction=direction, layout=layout, groups=1)) == "implicit_gemm"


def test_it_says_why_not():
    family, problem = Direct("forward"), depthwise(8, 8)
    config = configs(family, problem)[0]
    assert "32-bit offsets" in family.why_not(config, depthwise(512, 256), H100)
    assert "split_k" in family.why_not(config | {"split_k": 2}, problem, H100)
    wide = Conv(1, 4096, 3, 4096, 3, direction="wrw", dtype="fp16")
    assert "workspace" in Direct("backward_weights").refusal(wide, H100)


def test_lanes_follow_pixels_in_nchw_and_load_them_singly(python, tmp_path):
    """The hint that coalesces these accesses would give wrong results if it ever widened them."""
    pytest.importorskip("triton")
    family, problem = Direct("backward_weights"), depthwise(88, 28, direction="wrw")
    kernel = family.launches(configs(family, problem)[0], problem, H100)[0].kernel
    compiled(python, tmp_path, [(kernel, H100)])
    (ptx,), (ir,) = tmp_path.rglob("*.ptx"), tmp_path.rglob("*.ttgir")
    assert set(re.findall(r"ld\.global\S*", ptx.read_text())) == {"ld.global.b16"}
    (layout,) = set(re.findall(r"tt\.load .*, (#blocked\d*)>", ir.read_text()))
    assert re.search(rf"{layout} = .*order = \[1, 0\]", ir.read_text())


def test_it_compiles_without_spills(python, tmp_path):
    pytest.importorskip("triton")
    jobs = []
    cases = itertools.product(LAYOUTS, DIRECTIONS)
    for name, (layout, direction) in zip(TARGETS, cases, strict=True):
        family, hardware = Direct(direction), load_hardware(name)
        problem = depthwise(88, 28, stride=2, direction=direction, layout=layout, dtype="bf16")
        launches = family.launches(configs(family, problem, hardware)[0], problem, hardware, True)
        jobs += [(launch.kernel, hardware) for launch in launches]
    assert {binary["spills"] for binary in compiled(python, tmp_path, jobs)} == {0}
