"""The model's reasons, candidate by candidate."""

from __future__ import annotations

from tilecast.filters import Scope
from tilecast.kernels.gemm import Gemm
from tilecast.library_offers import LibraryOffers
from tilecast.offers import Offers
from tilecast.results import Explanation


def explain(problem: Gemm, offers: Offers, scope: Scope | None) -> list[Explanation]:
    # A library's candidates are described by its own arrays, and ours by the ranker's.
    if isinstance(offers, LibraryOffers):
        library, candidates = offers.library, offers.candidates()
        rows = {} if offers.why_nothing(problem) else {c: row for row, c in enumerate(candidates)}
        conditions = library.conditions(problem) if rows else []
        cost = offers.ranker.physics.cost(problem) if rows and offers.ranker else None
    else:
        ranker = offers.rankers.ranker(problem)
        unranked = (*offers.choice.own, *filter(None, [offers.choice.vendor]))
        candidates, rows = (*ranker.candidates, *unranked), ranker.rows
        conditions, cost = ranker.conditions(problem), ranker.cost(problem)
    predicted = {each.candidate: each.predicted_us for each in offers.ranked(problem)}
    rejected = [candidate for candidate in candidates if candidate not in predicted]
    explanations = []
    for candidate in (*predicted, *rejected):
        terms, schedule, correction, us = {}, {}, None, predicted.get(candidate)
        if (row := rows.get(candidate)) is None:
            outcomes = {"applies": candidate.why_not(problem, offers.hardware)}
        else:
            outcomes = {condition.name: condition.reason(row) for condition in conditions}
            # A family that cannot run the variant at all tells the ranker so by its limit on M.
            if too_tall := outcomes.get("most_m"):
                reason = candidate.why_not(problem, offers.hardware)
                if reason and too_tall not in reason:
                    outcomes |= {"most_m": None, "applies": reason}
            if cost and us:
                correction = us / float(cost.total_us[row])
                terms = {name: float(term[row]) for name, term in cost.terms._asdict().items()}
                schedule = {name: float(value[row]) for name, value in cost.schedule.items()}
        if scope and scope.rules:
            objection = scope.objection(candidate, problem)
            outcomes["filters"] = objection[1] if objection else None
        bottleneck = max(terms, key=terms.__getitem__, default=None)
        explanations.append(
            Explanation(candidate, outcomes, us, terms, bottleneck, schedule, correction)
        )
    return sorted(explanations, key=lambda each: each.rejection is not None)
