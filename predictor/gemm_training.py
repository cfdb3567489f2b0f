"""Learning a correction of the analytical model from GEMM times."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.gemm import Gemm
from tilecast.predictor.calibration import HeldOut, Mask, Score, calibrated, hold_out, score
from tilecast.predictor.correction import MOST_NETWORKS, SHORTLIST, WIDTHS
from tilecast.predictor.features import REACH
from tilecast.predictor.fitting import (
    Examples,
    Recipe,
    contender_weights,
    fit_network,
    problem_means,
)
from tilecast.predictor.measurements import Measurements, by_variant, fingerprint
from tilecast.predictor.model import Model, listed
from tilecast.predictor.network import Floats, trust_at
from tilecast.predictor.ranker import Ranker, analytical_signature, analytical_uncertainty
from tilecast.predictor.rankers import require_analytical

RECIPE = Recipe(hidden=WIDTHS[1:-1], members=3)
# Of each problem's timed candidates, in analytical order: all of the first, and a few others, so
# that the correction is sane on the poorer shortlist of a narrow catalogue.
_LEADING, _OTHERS = 48, 12
_LN_2 = math.log(2)


class _Rows(NamedTuple):
    features: Floats
    # Natural logarithms of times, and of a time over its problem's best.
    analytical: Floats
    measured: Floats
    slowdowns: Floats
    shortlisted: Mask
    problems: NDArray[np.int64]

    def predicted_by(self, model: Model) -> Floats:
        predicted = self.analytical
        for network in model.networks:
            trust = trust_at(network.distance(self.features, REACH))
            predicted = predicted + _LN_2 * trust * network.predict(self.features)[0]
        return predicted

    def score(self, predicted: Floats) -> Score:
        columns = (predicted, self.measured, self.slowdowns, self.problems)
        return score(*(column[self.shortlisted] for column in columns))


class Fit(NamedTuple):
    model: Model
    # On the same held-out problems, or empty if there were none: a fit made without them, the
    # base, and then each rival.
    scores: tuple[Score, ...] = ()


def train_gemm(
    measurements: Measurements,
    hardware: Hardware,
    base: Model,
    *,
    seed: int = 0,
    rivals: Sequence[Model] = (),
    seen: Collection[int] = (),
) -> Fit:
    """Adds a network to `base`. No problem whose fingerprint is in `seen` is held out."""
    require_analytical(hardware, {c for times in measurements.times.values() for c in times})
    if len(base.networks) >= MOST_NETWORKS:
        raise InvalidInputError(f"{base.id} has {MOST_NETWORKS} corrections already; start afresh")
    if not (parts := list(_problem_rows(measurements, hardware))):
        return Fit(base if base.networks else Model(hardware.name))
    rows = _Rows(
        *map(np.concatenate, zip(*sorted(parts, key=lambda p: p.problems[0]), strict=True))
    )
    before = rows.predicted_by(base)
    targets = (rows.measured - before) / _LN_2
    examples = Examples(rows.features, targets, contender_weights(rows.slowdowns), rows.problems)

    def fit_and_predict(training: Mask, testing: Mask) -> tuple[Floats, Floats]:
        network = fit_network(examples.where(training), RECIPE, seed)
        mean, spread = network.predict(rows.features[testing])
        return mean * trust_at(network.distance(rows.features[testing], REACH)), spread

    held = hold_out(rows.problems, ~np.isin(rows.problems, list(seen)), fit_and_predict)
    share = _useful_share(examples.where(held.rows), held)
    unseen = _Rows._make(column[held.rows] for column in rows)
    predicted = before[held.rows] + _LN_2 * share * held.mean
    columns = (predicted, unseen.measured, share**2 * held.spread, unseen.problems)
    judged, measured, spread, problems = (column[unseen.shortlisted] for column in columns)
    uncertainty = calibrated(judged, measured, spread, problems, analytical_uncertainty(hardware))
    network = fit_network(examples, RECIPE, seed).scaled(share)._replace(uncertainty=uncertainty)
    model = Model(
        hardware=hardware.name,
        provenance=measurements.provenance,
        networks=(*base.networks, network),
        timed=listed({v: each.candidates for v, each in by_variant(measurements.times).items()}),
        ranks_catalogue=False,
        analytical=analytical_signature(hardware),
    )
    if not len(judged):
        return Fit(model)
    others = (unseen.predicted_by(each) for each in (base, *rivals))
    return Fit(model, tuple(map(unseen.score, (predicted, *others))))


def _problem_rows(measurements: Measurements, hardware: Hardware) -> Iterator[_Rows]:
    for variant, (candidates, problems) in by_variant(measurements.times).items():
        ranker = Ranker(candidates, hardware, variant)
        for problem in problems:
            timed = measurements.times[problem].items()
            times = {ranker.rows[c]: us for c, us in timed if not c.family.last_resort}
            if times:
                yield _rows_of(ranker, problem, times)


def _rows_of(ranker: Ranker, problem: Gemm, times: dict[int, float]) -> _Rows:
    cost = ranker.cost(problem)
    assert cost
    ordered = ranker.in_analytical_order(problem, cost, np.array(list(times)))
    others = ordered[_LEADING:]
    rows = np.concatenate([ordered[:_LEADING], others[:: len(others) // _OTHERS + 1]])
    measured = np.log([times[row] for row in rows.tolist()])
    return _Rows(
        ranker.features(problem, cost, rows),
        np.log(cost.total_us[rows], dtype=float),
        measured,
        measured - math.log(min(times.values())),
        np.arange(len(rows)) < SHORTLIST,
        np.full(len(rows), fingerprint(problem)),
    )


def _useful_share(examples: Examples, held: HeldOut) -> float:
    """How much of the correction holds on unseen problems: little, if it is fitted to noise."""
    if not len(held.rows):
        return 1.0

    def loss(share: float) -> float:
        errors = examples.targets - share * held.mean
        offsets = problem_means(errors, examples.weights, examples.problems)
        return float(examples.weights @ np.abs(errors - RECIPE.forgiven * offsets))

    return float(min(np.linspace(0, 1, 11).tolist(), key=loss))
