"""Files with convolutions, as they were first written."""

import json
from dataclasses import replace

import pytest

from tests.conftest import ROOT
from tests.scripted import ScriptedRuntime
from tilecast import Conv, Selector

FORMATS = ROOT / "tests" / "formats"
LAYER = Conv(8, 64, 14, 96, 3, padding=1, dtype="fp16", layout="NHWC")


@pytest.mark.filterwarnings("ignore:the model .* another version of conv")
def test_a_model_gives_the_answers_that_it_gave():
    selector = Selector("h100", model=FORMATS / "model-2-conv.npz")
    expected = dict(json.loads((FORMATS / "model-2-conv.json").read_text()))
    assert len(expected) == 5
    # They are asked for by id, because the shipped model decides which inner GEMMs are offered.
    ranker = selector.engine.candidates.rankers[LAYER.op]
    found = ranker.predict(LAYER, [selector.find_by_id(id) for id in expected])
    assert {each.candidate.id: each.predicted_us for each in found} == pytest.approx(expected, 1e-4)


def test_a_frozen_file_serves_a_winner_of_each_family():
    selector = ScriptedRuntime().selector(frozen=FORMATS / "frozen-2-conv.json")
    winners = [selector.find_best_solution(replace(LAYER, n=n)) for n in (1, 2, 3, 4)]
    assert [(each.candidate.family.algorithm, each.source) for each in winners] == [
        (name, "frozen") for name in ("implicit_gemm", "gemm", "winograd", "direct")
    ]
