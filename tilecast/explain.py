"""The model's reasons, candidate by candidate."""

from __future__ import annotations

from collections.abc import Sequence

from tilecast.kernels.gemm import Gemm
from tilecast.predictor.ranker import Ranker
from tilecast.predictor.solution import Solution
from tilecast.results import Explanation


def explain(problem: Gemm, ranker: Ranker, ranked: Sequence[Solution]) -> list[Explanation]:
    conditions = ranker.conditions(problem)
    cost = ranker.cost(problem)
    predicted = {solution.candidate: solution.predicted_us for solution in ranked}
    rejected = [candidate for candidate in ranker.candidates if candidate not in predicted]
    explanations = []
    for candidate in (*predicted, *rejected):
        row = ranker.rows[candidate]
        outcomes = {condition.name: condition.reason(row) for condition in conditions}
        terms, schedule, correction = {}, {}, None
        us = predicted.get(candidate)
        if cost and us:
            correction = us / float(cost.total_us[row])
            terms = {name: float(term[row]) for name, term in cost.terms._asdict().items()}
            schedule = {name: float(value[row]) for name, value in cost.schedule.items()}
        bottleneck = max(terms, key=terms.__getitem__, default=None)
        explanations.append(
            Explanation(candidate, outcomes, us, terms, bottleneck, schedule, correction)
        )
    return explanations
