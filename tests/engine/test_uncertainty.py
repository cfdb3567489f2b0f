"""Searches that size and widen themselves."""

import statistics
from dataclasses import replace

import pytest

from benchmarks.model_quality import reversed_times
from benchmarks.tables import measurements, replaying
from tests.recorded import trained
from tests.scripted import ScriptedRuntime, attempted, flat_model
from tilecast import Conv, Gemm, Selector
from tilecast.bench.failures import Failure
from tilecast.kernels.trial import Status

PROBLEM = Gemm(512, 512, 2048)
PLAIN = Selector("h100", model="none")
PREDICTED = {s.candidate: s.predicted_us for s in PLAIN.find_all_solutions(PROBLEM)[:-1]}
ORDER = list(PREDICTED)


def tuned(times, k=5, uncertainty=0.03, **device):
    selector = ScriptedRuntime(time=times.get, **device).selector(model=flat_model(uncertainty))
    return selector.tune(PROBLEM, k)


def outcomes(table, model, k, count=None):
    selector = replaying(table, model)
    results = [selector.tune(problem, k) for problem in list(table.times)[:count]]
    scores = [min(table.times[r.winner.problem].values()) / r.winner.time_us for r in results]
    timed = [sum(trial.status == "timed" for trial in each.trials) for each in results]
    return statistics.geometric_mean(scores), statistics.mean(timed)


def test_auto_finds_nearly_the_best_with_few_timings():
    model, unseen = trained()
    efficiency, timed = outcomes(unseen, model, "auto")
    assert efficiency >= 0.995
    assert timed <= 4.5


def test_auto_times_more_the_less_sure_the_model_is():
    counts = [
        len(attempted(tuned(PREDICTED, "auto", uncertainty))) for uncertainty in (0.001, 0.05, 0.3)
    ]
    assert 1 == counts[0] < counts[1] < counts[2] <= 24


def test_auto_pulls_in_the_next_when_its_only_pick_fails():
    broken = {ORDER[0]: Failure(Status.WRONG_OUTPUT, "wrong")}
    assert tuned(PREDICTED, "auto", 0.001, checks=broken.get).winner.candidate != ORDER[0]


def test_an_inverted_correction_is_noticed():
    model, unseen = trained()
    inverted = replace(model, networks=(model.networks[0].scaled(-1),))
    assert outcomes(unseen, inverted, 5, count=60)[0] > 0.99


def test_times_that_bear_the_model_out_widen_nothing():
    result = tuned(PREDICTED)
    assert (len(attempted(result)), result.note) == (5, None)


@pytest.mark.parametrize("place", [0, 2])
def test_one_poor_pick_is_no_contradiction(place):
    assert tuned(PREDICTED | {ORDER[place]: 1000.0}).note is None


def test_a_device_that_is_slower_all_round_costs_only_a_sample():
    result = tuned({candidate: 2 * us for candidate, us in PREDICTED.items()})
    assert (result.search, result.winner.candidate, len(attempted(result))) == (
        "guided",
        ORDER[0],
        14,
    )
    assert "was predicted, so 9 others were sampled; they were slower" in result.note


def test_when_a_sample_beats_the_picks_the_shortlist_is_timed():
    times = (
        PREDICTED | {c: 1.5 * PREDICTED[c] for c in ORDER[:5]} | {ORDER[22]: PREDICTED[ORDER[0]]}
    )
    result = tuned(times)
    assert (result.search, result.winner.candidate) == ("guided", ORDER[22])
    assert "the whole shortlist was timed" in result.note


def test_a_later_pick_that_wins_by_far_is_a_contradiction():
    result = tuned(PREDICTED | {each: 1.6 * PREDICTED[each] for each in ORDER[:2]})
    assert "first two picks were" in result.note


def test_when_the_order_is_backwards_the_search_is_full():
    times = reversed_times(PREDICTED)
    result = tuned(times)
    assert (result.search, result.winner.time_us) == ("full", min(times.values()))
    assert "did not follow the model" in result.note
    assert (
        len({trial.candidate for trial in attempted(result)})
        == len(attempted(result))
        == len(ORDER)
    )


@pytest.mark.parametrize(("costly", "checks"), [(True, 8), (False, 0)])
def test_a_model_that_proved_wrong_is_checked_on_the_next_problems(costly, checks):
    slowed = ORDER[:5] if costly else ORDER
    device = ScriptedRuntime(time=(PREDICTED | {c: 2 * PREDICTED[c] for c in slowed}).get)
    selector = device.selector(model=flat_model(0.03))
    assert selector.tune(PROBLEM).note
    device.time = PREDICTED.get
    notes = [selector.tune(replace(PROBLEM, alpha=100.0 + turn)).note for turn in range(10)]
    assert ["recent problem" in (note or "") for note in notes] == [i < checks for i in range(10)]


def test_a_mistake_in_one_direction_is_checked_in_that_direction_alone():
    selector = replaying(measurements("conv_layers_h100"), None)
    layer = Conv(128, 256, 56, 512, 1, stride=2, dtype="fp16", layout="NCHW", direction="bwd")
    assert "whole shortlist" in selector.tune(layer).note
    other = Conv(128, 64, 56, 64, 3, padding=1, dtype="fp16", layout="NCHW")
    assert selector.tune(other).note is None
    assert "recent problem" in selector.tune(replace(other, direction="bwd")).note
