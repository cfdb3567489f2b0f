"""A convolution's lookup takes short cuts, and must agree with the whole order."""

from dataclasses import replace

import pytest

from tests.scripted import ScriptedRuntime, attempted
from tilecast import Conv, Selector, load_hardware
from tilecast.kernels.conv.catalogue import Direct, Fft, Im2col, Winograd
from tilecast.kernels.conv.problem import DIRECTIONS
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.predictor.analytical.conv import conv_cost
from tilecast.predictor.ranker import CandidateOptions
from tilecast.predictor.residual.gemm import GemmRanker

LAYER = Conv(8, 64, 14, 96, 3, padding=1, dtype="fp16", layout="NHWC")
ODD = [
    Conv(3, 5, 1, 7, 1),
    Conv(31, 3, (224, 15), 24, (7, 2), stride=(2, 9), padding=(3, 0)),
    Conv(16, 96, 28, 96, 3, groups=96, dilation=2),
    Conv(97, 520, 56, 264, 3, padding=1),
    Conv(4096, 64, 224, 64, 1),
]


@pytest.mark.parametrize(("hardware", "layout"), [("h100", "NCHW"), ("mi300x", "NHWC")])
def test_a_lookup_explain_and_the_whole_order_agree_on_odd_layers(hardware, layout):
    selector = Selector(hardware)
    for each in (replace(p, direction=way) for p in ODD for way in DIRECTIONS):
        problem = replace(each, layout=layout, dtype="fp16")
        top, every = selector.find_top_solutions(problem), selector.find_all_solutions(problem)
        assert top == every[:5]
        explained = selector.explain(problem)[: len(top)]
        assert [e.candidate for e in explained] == [e.candidate for e in top]
        candidates = [e.candidate for e in every]
        assert not any(e.why_not(problem, selector.hardware) for e in candidates)
        # Candidates that are given, and not listed, take another way to their costs.
        listed = selector.model.ranker("conv", selector.hardware, CandidateOptions())
        given = conv_cost(problem, candidates, selector.hardware).total_us.tolist()
        assert dict(zip(candidates, given, strict=True)) == listed.analytical_us(problem)


def test_a_guided_search_times_what_a_lookup_picks():
    selector = ScriptedRuntime().selector()
    top = [each.candidate for each in selector.find_top_solutions(LAYER, 4)]
    assert [each.candidate for each in attempted(selector.tune(LAYER, k=4))] == top


def test_a_lookup_does_not_list_the_long_shots(monkeypatch):
    for family in (Im2col, Winograd, Fft, Direct):
        monkeypatch.setattr(family, "offers", lambda *_: pytest.fail("it was listed"))
    assert len(Selector("h100").find_top_solutions(replace(LAYER, n=64, size=56), 8)) == 8


def test_the_gemm_s_model_may_pick_a_kernel_from_outside_the_catalogue(monkeypatch):
    unusual = TritonTiled().sweep(block_m=[64], block_n=[64], block_k=[32], group_m=[32])
    monkeypatch.setattr(GemmRanker, "_candidates", lambda *_: unusual)
    found = Selector("h100").find_all_solutions(LAYER)
    assert {e.config["group_m"] for e in found if e.kernel == "conv_gemm_fwd"} == {32}


def test_a_budget_of_compute_units_has_its_own_splits():
    def splits(hardware):
        found = Selector(hardware).find_all_solutions(replace(LAYER, n=256, direction="wrw"))
        return max(e.config["split_k"] for e in found if "implicit" in e.kernel)

    whole = load_hardware("h100")
    assert splits(whole) > splits(whole.with_budget(16))
