import math
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest

from tests.recorded import H100, efficiency, recorded, shapes, trained
from tilecast import Candidate, Gemm, Selector, load_hardware
from tilecast.kernels.gemm.catalogue import candidates_for
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.predictor.correction import rough_exp2, rough_log2
from tilecast.predictor.evaluation import model_outcomes
from tilecast.predictor.measurements import Measurements, fingerprint
from tilecast.predictor.residual.gemm_features import SHORTLIST
from tilecast.predictor.residual.model import ANALYTICAL


def test_it_ranks_unseen_shapes_near_the_noise_ceiling():
    model, unseen = trained()
    assert efficiency(ANALYTICAL, unseen, 1) < 0.95
    assert efficiency(model, unseen, 1) >= 0.98
    assert efficiency(model, unseen, 5) >= 0.996


def test_it_carries_over_to_a_sibling_gpu():
    model, unseen = trained()
    assert (
        efficiency(model, recorded("gemm_h200").of(unseen.times), 1, load_hardware("h200")) > 0.97
    )


def test_its_times_are_close_and_its_uncertainty_is_calibrated():
    model, unseen = trained()
    picks = [pick for each in model_outcomes(model, H100, unseen).values() for pick in each.picks]
    errors = [abs(math.log(pick.measured_us / pick.predicted_us)) for pick in picks]
    assert statistics.median(errors) < 0.04
    inside = [error < 1.645 * pick.uncertainty for error, pick in zip(errors, picks, strict=True)]
    assert 0.85 < statistics.mean(inside) < 0.95


def test_the_shipped_model_on_problems_of_every_kind_that_it_never_saw():
    model, fresh = Selector("h100").model, recorded("fresh_h100")
    assert model.trained_on.isdisjoint(map(fingerprint, fresh.times))
    assert efficiency(model, fresh, 1) >= 0.96
    assert efficiency(model, fresh, 5) >= 0.99


def test_the_h100_s_model_never_saw_the_layers_that_are_scored():
    seen = Selector("h100").model.trained_on
    assert fingerprint(Gemm(4096, 4096, 4096, "bf16")) in seen
    assert fingerprint(Gemm(4096, 6144, 4096, "bf16")) not in seen


def test_the_shipped_model_s_uncertainty_is_calibrated():
    outcomes = model_outcomes(Selector("h100").model, H100, recorded("fresh_h100"))
    picks = [pick for each in outcomes.values() for pick in each.picks]
    inside = [abs(math.log(x.measured_us / x.predicted_us)) < 1.645 * x.uncertainty for x in picks]
    assert 0.85 < statistics.mean(inside) < 0.96


def test_it_learns_from_only_the_top_5_of_each_shape():
    table = shapes(slice(200))
    tiled = [
        each
        for each in candidates_for(H100, next(iter(table.times)).variant)
        if each.kernel == "triton_tiled"
    ]
    analytical = Selector("h100", model="none", candidates=tiled)
    sparse = {
        problem: {each.candidate: times[each.candidate] for each in top if each.candidate in times}
        for problem, times in table.times.items()
        for top in [analytical.find_top_solutions(problem, 5)]
    }
    model = ANALYTICAL.fit(Measurements(sparse), H100).model
    assert efficiency(model, shapes(slice(200, None)), 1) >= 0.965


def test_the_order_of_the_rows_changes_nothing_and_the_seed_does(hasty):
    table = shapes(slice(12))
    turned = {p: dict(reversed(times.items())) for p, times in reversed(table.times.items())}
    first = ANALYTICAL.fit(table, H100).model
    assert ANALYTICAL.fit(Measurements(turned), H100).model.id == first.id
    assert ANALYTICAL.fit(table, H100, seed=1).model.id != first.id


def test_a_correction_fitted_to_noise_is_scaled_away():
    rng, analytical = random.Random(0), Selector("h100", model="none")
    noisy = {
        problem: {s.candidate: s.predicted_us * rng.lognormvariate(0, 0.2) for s in top}
        for problem in shapes(slice(30)).times
        for top in [analytical.find_top_solutions(problem, 5)]
    }
    selector = Selector("h100", model=ANALYTICAL.fit(Measurements(noisy), H100).model)
    corrections = [e.correction for p in noisy for e in selector.explain(p)[:5]]
    assert statistics.median(abs(math.log(each)) for each in corrections) < 0.04


@pytest.mark.parametrize("count", [1, 2])
def test_very_few_problems_give_a_model_that_admits_its_doubt(hasty, count):
    table = shapes(slice(count))
    selector = Selector("h100", model=ANALYTICAL.fit(table, H100).model)
    assert selector.find_best_solution(next(iter(table.times))).uncertainty > 0.1


@pytest.mark.parametrize(
    ("problem", "cus"),
    [
        (Gemm(1 << 19, 1 << 19, 4096), 0),
        (Gemm(1, 2, 1 << 24), 0),
        (Gemm(1024, 1024, 1024, "fp32"), 0),
        (Gemm(1024, 1024, 1023), 0),
        (Gemm(1024, 1024, 1024), 32),
    ],
)
def test_far_outside_its_training_it_is_the_analytical_model(problem, cus):
    model = replace(trained()[0], ranks_catalogue=True)
    learned, plain = (Selector("h100", cus=cus, model=each) for each in (model, "none"))
    assert learned.find_all_solutions(problem) == plain.find_all_solutions(problem)


def test_it_fades_by_degrees_and_grows_less_sure():
    selector = Selector("h100", model=trained()[0])
    doubts = [
        selector.find_best_solution(Gemm(64, 1024, 1 << k)).uncertainty for k in (13, 16, 17, 19)
    ]
    assert doubts[0] < 0.06 < doubts[1] < doubts[2] < doubts[3] == pytest.approx(0.165)


def test_a_knob_value_that_training_never_saw_is_less_certain():
    tiles = [Candidate(TritonTiled(), (side, 64, 64, 4, 3, 1, 8)) for side in (16, 8, 2)]
    found = Selector("h100", model=trained()[0], candidates=tiles).find_all_solutions(
        Gemm(8, 4096, 512)
    )
    doubts = {each.candidate: each.uncertainty for each in found}
    assert doubts[tiles[0]] < doubts[tiles[1]] < doubts[tiles[2]] == pytest.approx(0.165)


def test_only_the_shortlist_is_reordered_and_nothing_after_it_is_faster():
    problem, model = Gemm(700, 5120, 3072), replace(trained()[0], ranks_catalogue=True)
    learned, plain = (
        Selector("h100", model=m).find_all_solutions(problem) for m in (model, "none")
    )
    ours, theirs = ([each.candidate for each in found] for found in (learned, plain))
    assert ours[:SHORTLIST] != theirs[:SHORTLIST]
    assert (set(ours[:SHORTLIST]), ours[SHORTLIST:]) == (
        set(theirs[:SHORTLIST]),
        theirs[SHORTLIST:],
    )
    times = [each.predicted_us for each in learned]
    assert times == sorted(times)


def test_the_rough_logarithm_and_power_are_as_close_as_they_claim():
    values = np.geomspace(1e-6, 1e13, 9999, dtype=np.float32)
    assert np.abs(rough_log2(values) - np.log2(values)).max() < 0.002
    exponents = np.linspace(-20, 20, 9999, dtype=np.float32)
    assert np.abs(rough_exp2(exponents) / np.exp2(exponents.astype(float)) - 1).max() < 1e-5
