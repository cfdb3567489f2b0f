"""The implicit GEMM: right in the interpreter, and compiled for real."""

import random
import subprocess

import pytest

from tests.kernels.conv.geometries import random_convs
from tests.kernels.conv.staged import product
from tests.kernels.conv.triton_checks import (
    H100,
    TARGETS,
    assert_matches,
    compiled,
    configs,
)
from tilecast import load_hardware
from tilecast.kernels.conv.addressing import reciprocal
from tilecast.kernels.conv.implicit_gemm import ImplicitGemm
from tilecast.kernels.conv.problem import DIRECTIONS, Conv
from tilecast.kernels.tiling import MAX_WORKSPACE_BYTES

SMALL = {"block_m": 64, "block_n": 32, "block_k": 16, "num_warps": 4, "num_stages": 2}


def layer(c, size, k, taps, **more):
    return Conv(128, c, size, k, taps, **{"padding": taps // 2, "dtype": "fp16"} | more)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_matches_the_reference(interpreter, direction):
    family, rng = ImplicitGemm(direction), random.Random(direction)
    problems = random_convs(2, 1, direction=direction, groups=1, c=3, k=19)
    problems += random_convs(2, 2, direction=direction, groups=1, c=16, k=8)
    problems += random_convs(2, 3, direction=direction, groups=2, c=6, k=16)
    problems += random_convs(2, 4, direction=direction, groups=1, filter=1, padding=0)
    problems += random_convs(2, 5, direction=direction, groups=1, filter=1, padding=0, stride=1)
    for problem in problems:
        offered = configs(family, problem)
        for repack in {config["repack"] for config in offered}:
            config = rng.choice([each for each in offered if each["repack"] == repack])
            assert_matches(family, config, problem, bias=rng.random() < 0.5)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_splits_add_up_and_the_bias_is_added_once(interpreter, direction, layout):
    problem = Conv(
        2, 5, 9, 6, 3, stride=(2, 1), padding=1, direction=direction, layout=layout, dtype="fp32"
    )
    config = SMALL | {"split_k": 3, "repack": int(layout == "NCHW")}
    assert_matches(ImplicitGemm(direction), config, problem, bias=True)


@pytest.mark.parametrize(("stride", "dilation"), [(2, 2), (3, 2), (4, 6), (5, 3)])
def test_each_phase_finds_its_own_taps(interpreter, stride, dilation):
    geometry = {"stride": (2, stride), "dilation": (1, dilation), "padding": (1, 3)}
    problem = Conv(1, 2, (4, 27), 3, (3, 4), direction="bwd", dtype="fp32", **geometry)
    assert_matches(ImplicitGemm("backward_data"), SMALL | {"split_k": 1, "repack": 0}, problem)


def test_reciprocals_divide_exactly_up_to_two_to_the_31():
    rng = random.Random(0)
    for divisor in (1, 2, 3, 7, 49, 2**16 + 1, 2**31 - 1, *rng.sample(range(1, 2**31), 50)):
        shift, factor = divmod(reciprocal(divisor).value, 2**32)
        last = (2**31 - 1) // divisor * divisor
        for index in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert index * factor >> shift == index // divisor


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_space_has_configs_and_all_apply(name, direction):
    family, hardware = ImplicitGemm(direction), load_hardware(name)
    large = [layer(3, 224, 64, 7, stride=2, direction=direction)]
    large += [layer(6, 56, 400, 1, groups=2, stride=2, direction=direction)]
    for problem in large + random_convs(12, 5, direction=direction):
        offered = configs(family, problem, hardware)
        assert 0 < len(offered) <= 80, problem
        for config in offered[::4]:
            assert all(value in family.knobs[knob] for knob, value in config.items())
            assert family.why_not(config, problem, hardware) is None
            assert family.workspace_bytes(config, problem) <= MAX_WORKSPACE_BYTES


def test_it_says_why_not():
    family, config = ImplicitGemm("forward"), SMALL | {"split_k": 1, "repack": 0}
    small = layer(16, 8, 16, 1, layout="NHWC")
    assert "32-bit offsets" in family.why_not(config, layer(512, 256, 8, 1), H100)
    assert "splits" in family.why_not(config | {"split_k": 2}, small, H100)
    assert "repacking" in family.why_not(config | {"repack": 1}, small, H100)
    assert "workspace" in family.why_not(config | {"repack": 1}, layer(512, 56, 8, 3), H100)
    deep = config | {"block_m": 256, "block_k": 256, "num_stages": 4}
    assert "shared memory" in family.why_not(deep, small, H100)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_layers_of_other_sizes_share_a_binary(direction):
    family, config = ImplicitGemm(direction), SMALL | {"split_k": 1, "repack": 0}
    common = {"direction": direction, "layout": "NHWC"}
    problems = layer(64, 56, 64, 3, **common), layer(176, 7, 352, 5, groups=2, **common)
    first, second = (family.launches(config, each, H100)[0].kernel for each in problems)
    assert first == second


def test_a_depthwise_layer_is_offered_one_tile():
    problem = layer(88, 28, 88, 3, groups=88)
    assert len(configs(ImplicitGemm("forward"), problem)) == 1


def test_a_strided_backward_pass_is_described_without_its_idle_taps():
    problem = layer(64, 56, 64, 3, stride=2, direction="bwd", layout="NHWC")
    config = SMALL | {"split_k": 1, "repack": 0}
    assert (
        product(ImplicitGemm("backward_data"), [config], problem, H100).gemm.flops == problem.flops
    )


def test_it_compiles_within_its_estimate(python, tmp_path):
    pytest.importorskip("triton")
    jobs, estimates = [], []
    for name, direction in zip(("h100", "h100", *TARGETS), DIRECTIONS * 3, strict=False):
        family, hardware = ImplicitGemm(direction), load_hardware(name)
        problem = layer(64, 28, 64, 3, direction=direction, layout="NHWC", dtype="bf16")
        config = configs(family, problem, hardware)[0]
        jobs.append((family.launches(config, problem, hardware)[0].kernel, hardware))
        estimate = product(family, [config], problem, hardware).tilings[0].shared_bytes
        # On gfx950, Triton 3.9 pads the rows that it copies straight to LDS.
        estimates.append(estimate + (estimate // 32 if name == "mi355x" else 0))
    for binary, estimate in zip(compiled(python, tmp_path, jobs), estimates, strict=True):
        assert binary["shared_bytes"] <= estimate and binary["spills"] == 0


def test_a_steps_multiplies_overlap_and_its_loads_are_wide(python, tmp_path):
    triton = pytest.importorskip("triton")
    config = SMALL | {"block_m": 128, "block_n": 256, "block_k": 64, "num_warps": 8}
    config |= {"num_stages": 3, "split_k": 1, "repack": 0}
    (launch,) = ImplicitGemm("forward").launches(
        config, layer(256, 14, 256, 3, layout="NHWC"), H100
    )
    compiled(python, tmp_path, [(launch.kernel, H100)])
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", *tmp_path.rglob("*.cubin")]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (code.count("HGMMA"), code.count("WARPGROUP.ARRIVE")) == (4, 1)
    assert code.count("LDGSTS") == code.count("LDGSTS.E.BYPASS.128") > 0
