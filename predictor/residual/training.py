"""Fitting a `ResidualModel` to measured times."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import LISTED_OPS
from tilecast.kernels.family import Family
from tilecast.kernels.library import LibraryFamily
from tilecast.kernels.problem import BUILT_IN, Problem
from tilecast.kernels.table import candidate_row, problem_row
from tilecast.predictor.calibration import (
    Examples,
    Fit,
    Mask,
    Recipe,
    calibrated,
    contender_weights,
    fit_network,
    hold_out,
    problem_means,
    score,
)
from tilecast.predictor.correction import MOST_NETWORKS
from tilecast.predictor.measurements import Group, Measurements, by_variant, fingerprint, in_order
from tilecast.predictor.network import Floats, Network, listed, trust_at
from tilecast.predictor.ranker import CandidateOptions, Ranker, predicted_solution
from tilecast.predictor.residual.gemm_features import SHORTLIST, analytical_signature
from tilecast.predictor.residual.ranker import ResidualRanker, require_analytical
from tilecast.predictor.table.model import TableModel

if TYPE_CHECKING:
    from tilecast.predictor.residual.model import ResidualModel

# Each operation's ranker gives the shape of its networks.
RECIPE = Recipe(hidden=(), members=0)
# Besides a problem's leading candidates, about this many others are trained on, so that the
# correction also holds when filters leave only poorer candidates.
_OTHERS = 12
_ENOUGH_TO_CALIBRATE = 20
# How many standard errors a gain must exceed to count as real.
_SIGNIFICANCE = 2.0
_LN_2 = math.log(2)
# Takes the examples, the recipe and the seed.
Fitter = Callable[[Examples, Recipe, int], Network]


class _Rows(NamedTuple):
    """Training data, with a row for each timed pair of problem and candidate."""

    features: Floats
    # Natural logarithms of times, and of a time over its problem's best.
    analytical: Floats
    measured: Floats
    slowdowns: Floats
    shortlisted: Mask
    problems: NDArray[np.int64]

    def where(self, rows: Mask | NDArray[np.intp]) -> _Rows:
        return _Rows._make(column[rows] for column in self)

    @staticmethod
    def join(parts: Iterable[_Rows]) -> _Rows:
        return _Rows._make(map(np.concatenate, zip(*parts, strict=True)))

    def predicted_by(self, model: ResidualModel, kind: str, reach: Floats) -> Floats:
        """ln(predicted time) of each row, with the model's corrections of this kind."""
        predicted = self.analytical
        for network in (each for each in model.networks if each.kind == kind):
            trust = trust_at(network.distance(self.features, reach))
            predicted = predicted + _LN_2 * trust * network.predict(self.features)[0]
        return predicted


class ResidualTraining:
    """One run of `ResidualModel.fit`, which describes all arguments but the `fitter`."""

    def __init__(
        self,
        base: ResidualModel,
        hardware: Hardware,
        seed: int,
        rivals: Sequence[ResidualModel],
        seen: Collection[int],
        fitter: Fitter = fit_network,
    ) -> None:
        self._base, self._hardware, self._seed = base, hardware, seed
        self._rivals, self._seen, self._fitter = rivals, seen, fitter
        # For the held-out rows of each fit: the measured times, the slowdowns and the problems,
        # and the predictions of the fit, the base and each rival.
        self._truths: list[Sequence[Floats]] = []
        self._predictions: list[Sequence[Floats]] = []

    def run(self, measurements: Measurements) -> Fit[ResidualModel]:
        base, hardware = self._base, self._hardware
        groups = by_variant({p: t for p, t in measurements.times.items() if p.op in BUILT_IN})
        networks = self._corrections(measurements, groups)
        own_ops = sorted({problem.op for problem in measurements.times} - set(BUILT_IN))
        tables = {op: table for op in own_ops if (table := self._table_model(op, measurements))}
        if not (networks or tables):
            return Fit(base if base.weights else replace(base, hardware=hardware.name))
        lists = {
            variant: ours
            for variant, (candidates, problems) in groups.items()
            if problems[0].op in LISTED_OPS
            and (ours := [c for c in candidates if not isinstance(c.family, LibraryFamily)])
        }
        provenance = measurements.provenance
        model = replace(
            base,
            hardware=hardware.name,
            # Without new times of the listed families, the base's versions of them still hold.
            provenance=provenance if lists else provenance.after(base.provenance),
            networks=(*base.networks, *networks),
            timed=listed(_candidates(base, lists)),
            ranks_catalogue=base.ranks_catalogue and not lists,
            refined=0,
            analytical=analytical_signature(hardware) if networks else base.analytical,
            operations={**base.operations, **tables},
        )
        if not self._truths:
            return Fit(model)
        truth = [np.concatenate(column) for column in zip(*self._truths, strict=True)]
        return Fit(model, tuple(score(each, *truth) for each in np.hstack(self._predictions)))

    def _corrections(
        self, measurements: Measurements, groups: Mapping[Any, Group]
    ) -> list[Network]:
        """A new network for each kind of problem of tilecast's own operations."""
        parts: dict[str, list[_Rows]] = defaultdict(list)
        rankers, untrained = {}, replace(self._base, networks=())
        for candidates, problems in groups.values():
            require_analytical(self._hardware, candidates)
            found = untrained.ranker(problems[0].op, self._hardware, CandidateOptions(candidates))
            shares: dict[Ranker, set[Family]] = defaultdict(set)
            for family in dict.fromkeys(each.family for each in candidates):
                shares[found.part_for(family)].add(family)
            for ranker, families in shares.items():
                if not isinstance(ranker, ResidualRanker):
                    continue
                rankers[kind := ranker.network_kind(problems[0])] = ranker
                for problem in problems:
                    timed = measurements.times[problem].items()
                    share = {each: us for each, us in timed if each.family in families}
                    parts[kind] += filter(
                        None, [_rows_of(ranker, problem, share) if share else None]
                    )
        networks = []
        for kind in sorted(filter(parts.get, parts)):
            rows = _Rows.join(sorted(parts.pop(kind), key=lambda rows: rows.problems[0]))
            networks += self._correction(kind, rankers[kind], rows)
        return networks

    def _correction(self, kind: str, ranker: ResidualRanker, rows: _Rows) -> list[Network]:
        base, reach = self._base, ranker.reach
        if sum(network.kind == kind for network in base.networks) >= MOST_NETWORKS:
            raise InvalidInputError(f"{base.id} takes no more corrections; train a new model")
        several = rows.problems[0] != rows.problems[-1]
        # With rivals, a network must show a gain on held-out problems, which needs more than one.
        if self._rivals and not several:
            return []
        new = ~np.isin(rows.problems, list(self._seen))
        before = rows.predicted_by(base, kind, reach)
        network, held, predicted = _fit(ranker, rows, before, new, self._seed, self._fitter)
        if several and (scored := new[held] & rows.shortlisted[held]).any():
            unseen = rows.where(held[scored])
            others = (unseen.predicted_by(each, kind, reach) for each in (base, *self._rivals))
            self._truths.append((unseen.measured, unseen.slowdowns, unseen.problems))
            self._predictions.append([predicted[scored], *others])
        return [network._replace(kind=kind)]

    def _table_model(self, op: str, measurements: Measurements) -> TableModel | None:
        """A new model of a user's operation, or the base's if the new one is no better."""
        times = measurements.of(p for p in measurements.times if p.op == op)
        new = [problem for problem in times.times if fingerprint(problem) not in self._seen]
        if self._rivals and not (new and len(times.times) > 1):
            return None
        fit = TableModel.fit(times.as_table(), self._hardware, self._seed)
        columns = list(fit.model.family.knobs)
        held = {
            (problem, candidate): fit.held_out[cells]
            for problem in new
            for candidate in in_order(times.times[problem])
            if (cells := (tuple(problem_row(problem).values()), candidate_row(candidate, columns)))
            in fit.held_out
        }
        if not (held and fit.scores):
            return None if self._rivals else fit.model
        measured = np.log([times.times[problem][candidate] for problem, candidate in held])
        best = np.log([min(times.times[problem].values()) for problem, _ in held])
        truth = (measured, measured - best, np.array([fingerprint(p) for p, _ in held]))
        models, typical = (self._base, *self._rivals), float(measured.mean())
        others = [self._own_predictions(model, op, held, typical) for model in models]
        predicted, kept = np.array(list(held.values())), fit.model
        if op in self._base.operations and not score(predicted, *truth).beats(
            score(others[0], *truth)
        ):
            predicted, kept = others[0], self._base.operations[op]
        self._truths.append(truth)
        self._predictions.append([predicted, *others])
        return kept

    def _own_predictions(
        self, model: ResidualModel, op: str, pairs: Iterable[tuple[Any, Candidate]], typical: float
    ) -> Floats:
        """ln(time) as a lookup would predict it, or `typical` where it would predict nothing."""
        ranker = model.ranker(op, self._hardware, CandidateOptions())
        times = (predicted_solution(ranker, *pair, self._hardware).predicted_us for pair in pairs)
        return np.array([math.log(us) if us else typical for us in times])


def _fit(
    ranker: ResidualRanker, rows: _Rows, before: Floats, new: Mask, seed: int, fitter: Fitter
) -> tuple[Network, NDArray[np.intp], Floats]:
    """A calibrated network, the rows that were held out, and what fits without them predicted."""
    recipe = RECIPE._replace(hidden=ranker.hidden, members=ranker.members)
    targets = (rows.measured - before) / _LN_2
    examples = Examples(rows.features, targets, contender_weights(rows.slowdowns), rows.problems)

    def fit_and_predict(training: Mask, testing: Mask) -> tuple[Floats, ...]:
        known, features = examples.where(training), rows.features[testing]
        network = fitter(known, recipe, seed)
        mean, spread = network.predict(features)
        trust = _LN_2 * trust_at(network.distance(features, ranker.reach))
        return before[testing] + trust * known.level, trust * (mean - known.level), spread

    enough_are_new = len(np.unique(rows.problems[new])) >= _ENOUGH_TO_CALIBRATE
    parts = hold_out(rows.problems, new | (not enough_are_new), fit_and_predict)
    held, constant, varying, spread = parts or [np.empty(0, np.intp)] * 4
    unseen = rows.where(held)
    share = _useful_share(unseen, constant, varying) if parts else 1.0
    predicted = constant + share * varying
    columns = (predicted, unseen.measured, share**2 * spread, unseen.problems)
    judged, measured, spread, problems = (column[unseen.shortlisted] for column in columns)
    uncertainty = calibrated(judged, measured, spread, problems, ranker.untrained_uncertainty())
    network = fitter(examples, recipe, seed).scaled(share, about=examples.level)
    return network._replace(uncertainty=uncertainty), held, predicted


def _rows_of(
    ranker: ResidualRanker, problem: Problem, timed: Mapping[Candidate, float]
) -> _Rows | None:
    """One problem's training rows, or None if the analytical model knows none of its candidates."""
    ordinary = [each for each in timed if not each.family.last_resort]
    table = ranker.table_among(problem, ordinary)
    cost, places = table.cost(problem), table.rows
    times = {places[c]: timed[c] for c in ordinary if c in places and cost.total_us[places[c]] > 0}
    if not times:
        return None
    leading = ranker.leading or len(times)
    ordered = table.in_analytical_order(problem, cost, np.array(list(times)))
    others = ordered[leading:]
    rows = np.concatenate([ordered[:leading], others[:: len(others) // _OTHERS + 1]])
    measured = np.log([times[row] for row in rows.tolist()])
    return _Rows(
        table.features(problem, cost, rows),
        np.log(cost.total_us[rows], dtype=float),
        measured,
        measured - math.log(min(times.values())),
        np.arange(len(rows)) < SHORTLIST,
        np.full(len(rows), fingerprint(problem)),
    )


def _useful_share(unseen: _Rows, constant: Floats, varying: Floats) -> float:
    """The factor for the `varying` part of a network's correction, on top of its `constant`.

    The best factor is chosen on these same held-out problems, so it is used only if its gain is
    statistically significant. Otherwise it is 0.
    """
    weights = contender_weights(unseen.slowdowns)
    groups = np.unique(unseen.problems, return_inverse=True)[1]

    def losses(share: float) -> Floats:
        errors = unseen.measured - constant - share * varying
        offsets = problem_means(errors, weights, groups)
        return np.bincount(groups, weights * np.abs(errors - RECIPE.offset_share * offsets))

    def efficiency(share: float) -> float:
        columns = (constant + share * varying, unseen.measured, unseen.slowdowns, groups)
        return score(*(column[unseen.shortlisted] for column in columns)).efficiency_at_1

    best: float = min(np.linspace(0, 1, 11).tolist(), key=lambda share: losses(share).sum())
    gains = losses(0) - losses(best)
    by_chance = _SIGNIFICANCE * gains.std() / math.sqrt(max(len(gains) - 1, 1))
    return best if gains.mean() > by_chance and efficiency(best) >= efficiency(0) else 0.0


def _candidates(
    base: ResidualModel, timed: Mapping[Any, list[Candidate]]
) -> dict[Any, list[Candidate]]:
    """For each variant, the candidates of the measurements and those that the base had."""
    earlier = {} if base.ranks_catalogue else base.timed_candidates
    lists: dict[Any, list[Candidate]] = {v: each for v, each in earlier.items() if v}
    for variant, candidates in timed.items():
        lists[variant] = in_order([*lists.get(variant, ()), *candidates])
    # A plain variant is saved with just the fields that every release knows.
    return {(*variant.plain, *variant.extras): each for variant, each in lists.items()}
