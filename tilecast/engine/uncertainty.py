"""How far to trust a ranking: which candidates could still win, and whether times contradict it.

`times` maps each candidate timed so far to its microseconds.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from tilecast.engine.candidates import CandidateSet
from tilecast.kernels.candidate import Candidate
from tilecast.predictor.ranker import Solution
from tilecast.predictor.residual.gemm_features import SHORTLIST

Times = Mapping[Candidate, float]

# A candidate is worth timing if it is expected to gain this share of the best time.
_WORTHWHILE_GAIN = 0.008
_MOST_AT_ONCE = 12
# An error of this many standard deviations contradicts the model. Errors have heavy tails, so even
# a good model exceeds it on a few problems in 100.
_SURPRISE = 3.5
# No smaller miss is worth a wider search, however sure the model was.
_LEAST_MISS = math.log(1.07)
# A wider search probes this many of the analytical model's best, and these points of its order.
_ANALYTICAL_PROBES = 5
_PROBES = (1 / 16, 1 / 4, 1 / 2, 1)
_LEAST_CORRELATION = 0.5
_NORMAL = statistics.NormalDist()


class Prediction:
    """A model's ranking of one problem, best first, beside the analytical model's times.

    Errors are in log time. `order_share` is the part of the uncertainty that differs between
    candidates, and so can change their order.
    """

    def __init__(self, ranked: Sequence[Solution], analytical: Times, order_share: float) -> None:
        self.ranked = [solution.candidate for solution in ranked]
        self._predicted = {s.candidate: math.log(s.predicted_us or 1) for s in ranked}
        self._deviation = {s.candidate: s.uncertainty or 0.0 for s in ranked}
        self._analytical = {c: math.log(analytical[c]) for c in self.ranked}
        self._order_share = order_share

    @classmethod
    def of(cls, ranked: Sequence[Solution], offers: CandidateSet) -> Prediction:
        problem = ranked[0].problem
        ranker = offers.rankers[problem.op]
        # A user's cost model is its own analytical one.
        analytical = {each.candidate: each.predicted_us or 1 for each in ranked}
        analytical |= ranker.analytical_us(problem)
        return cls(ranked, analytical, ranker.order_share(problem, ranked[0].uncertainty or 0))

    def covers(self, candidate: Candidate) -> bool:
        return candidate in self._predicted

    def contenders(self, times: Times, waiting: Sequence[Candidate]) -> list[Candidate]:
        """Returns those of `waiting` that could still win. With no times, the first is one."""
        if not waiting:
            return []
        predicted = self._predicted
        if times:
            # The best time, on the model's scale once its common error is taken out.
            errors = [math.log(us) - predicted[candidate] for candidate, us in times.items()]
            best = math.log(min(times.values())) - statistics.median(errors)
            best_deviation = self._order_deviation(self._first(times)) / math.sqrt(len(times))
        else:
            best, best_deviation = predicted[waiting[0]], self._order_deviation(waiting[0])

        def could_win(candidate: Candidate) -> bool:
            deviation = max(math.hypot(self._order_deviation(candidate), best_deviation), 1e-6)
            z = (best - predicted[candidate]) / deviation
            return deviation * (z * _NORMAL.cdf(z) + _NORMAL.pdf(z)) > _WORTHWHILE_GAIN

        shortlist = set(self.ranked[:SHORTLIST])
        found = [c for c in waiting if c in shortlist and could_win(c)]
        return (found if times else list(dict.fromkeys([waiting[0], *found])))[:_MOST_AT_ONCE]

    def contradiction(self, times: Times) -> str | None:
        """Says what the model got wrong, or returns None if its uncertainty explains the times."""
        first, fastest = self._first(times), min(times, key=times.__getitem__)
        best_us, deviation = times[fastest], self._deviation[first]
        took = f"took {best_us:.3g} us where {math.exp(self._predicted[first]):.3g} was predicted"
        # Averaging takes out some of each candidate's own error, and none of the common one.
        own = self._order_share**2
        expected = deviation * math.sqrt(1 - own + own / len(times))
        errors = [math.log(us) - self._predicted[candidate] for candidate, us in times.items()]
        # Unless the best time is off too, one or two poor picks are to blame, and cost nothing.
        miss = min(abs(statistics.median(errors)), abs(math.log(best_us) - self._predicted[first]))
        if miss > max(_SURPRISE * expected, _LEAST_MISS):
            return f"the model's best pick {took}"
        learned, analytical = (
            statistics.fmean(abs(math.log(us) - model[c]) for c, us in times.items())
            for model in (self._predicted, self._analytical)
        )
        if learned > max(expected, 1.5 * analytical + _LEAST_MISS):
            return f"the model's best pick {took}, and the analytical model was much closer"
        # Two, because one pick may fail for reasons of its own, such as a library's busy threads.
        leading = [times[candidate] for candidate in self.ranked if candidate in times][:2]
        lead = math.log(min(leading) / best_us)
        pair = math.hypot(self._order_deviation(first), self._order_deviation(fastest))
        if lead > max(_SURPRISE * pair, _LEAST_MISS):
            return (
                f"the model's first two picks were {math.expm1(lead):.0%} slower than a later one"
            )
        return None

    def probes(self, waiting: Sequence[Candidate]) -> list[Candidate]:
        """Returns the analytical model's best few, and a few more from along its whole order."""
        ordered = sorted(filter(self.covers, waiting), key=self._analytical.__getitem__)
        spread = (ordered[math.ceil(share * len(ordered)) - 1] for share in _PROBES if ordered)
        return list(dict.fromkeys([*ordered[:_ANALYTICAL_PROBES], *spread]))

    def analytical_order_holds(self, times: Times) -> bool:
        """Whether the winner is on the shortlist, and the times rise down the analytical order."""
        if min(times, key=times.__getitem__) not in self.shortlist():
            return False
        analytical, measured = np.array([(self._analytical[c], us) for c, us in times.items()]).T
        if np.ptp(analytical) == 0 or np.ptp(measured) == 0:
            return False
        return bool(np.corrcoef(analytical, np.log(measured))[0, 1] >= _LEAST_CORRELATION)

    def shortlist(self) -> list[Candidate]:
        return self.ranked[:SHORTLIST]

    def _first(self, times: Times) -> Candidate:
        return next(candidate for candidate in self.ranked if candidate in times)

    def _order_deviation(self, candidate: Candidate) -> float:
        return self._order_share * self._deviation[candidate]
