"""The search loop, and the strategies that tell it which candidates to measure next.

A strategy sees only candidates and their trials, never a device.
"""

from __future__ import annotations

import random
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilecast.kernels.candidate import Candidate
from tilecast.kernels.trial import FAILURES, Status, Trial

if TYPE_CHECKING:
    from tilecast.bench.measure.benchmarker import Benchmarker
    from tilecast.engine.uncertainty import Prediction
    from tilecast.predictor.gaussian_process import GaussianProcess


class Batch(NamedTuple):
    """Candidates to build and check."""

    candidates: Sequence[Candidate] = ()
    # Whether to go on and time them, together with any that earlier batches only checked.
    is_timed: bool = True


class Strategy(ABC):
    """Decides what to measure. The `last_resorts` are tried only if nothing else works."""

    def __init__(self, last_resorts: Sequence[Candidate] = ()) -> None:
        self._last_resorts = last_resorts
        self._trials: Mapping[Candidate, Trial] = {}
        self._batches: Iterator[Batch] | None = None

    def ask(self) -> Batch | None:
        """Returns the next batch, or None when the search is over."""
        self._batches = self._batches or self._plan()
        return next(self._batches, None)

    def tell(self, trials: Mapping[Candidate, Trial]) -> None:
        """Takes every trial so far. One that is checked but not yet timed has status `COMPILED`."""
        self._trials = trials

    @abstractmethod
    def _plan(self) -> Iterator[Batch]:
        """Yields the batches. After each yield, `_trials` holds that batch's results."""

    def _fall_back(self) -> Iterator[Batch]:
        if self._last_resorts and not any(trial.time_us for trial in self._trials.values()):
            yield Batch(self._last_resorts)


def run_search(strategy: Strategy, benchmarker: Benchmarker) -> None:
    """Measures what the strategy asks for, until it has finished or the deadline has passed."""
    strategy.tell(benchmarker.progress)
    while not benchmarker.out_of_time and (batch := strategy.ask()):
        benchmarker.admit(batch.candidates)
        if batch.is_timed or benchmarker.out_of_time:
            benchmarker.time()
        strategy.tell(benchmarker.progress)


class Exhaustive(Strategy):
    """Times every candidate, in the order given."""

    def __init__(
        self, candidates: Sequence[Candidate], last_resorts: Sequence[Candidate] = ()
    ) -> None:
        super().__init__(last_resorts)
        self._candidates = candidates

    def _plan(self) -> Iterator[Batch]:
        yield Batch(self._untried())
        yield from self._fall_back()

    def _untried(self) -> list[Candidate]:
        return [candidate for candidate in self._candidates if candidate not in self._trials]


class FirstFew(Exhaustive):
    """Times the first `count` candidates that work. It suits kernels that cost nothing to build."""

    def __init__(self, candidates: Sequence[Candidate], count: int) -> None:
        super().__init__(list(dict.fromkeys(candidates)))
        self._count = count

    def _plan(self) -> Iterator[Batch]:
        while untried := self._untried():
            tried = (self._trials[each] for each in self._candidates if each in self._trials)
            if (missing := self._count - len(_passed(tried))) <= 0:
                break
            yield Batch(untried[:missing], is_timed=False)
        yield Batch()


# The model counts as wrong if widening finds a winner that beats its picks by this factor.
_COSTLY_LEAD = 1.05


class TopK(Exhaustive):
    """Times a model's top `k`, and widens the search if the times contradict the model.

    With no `k`, it times as many as could still win. The `incumbents` and `extras` are always
    timed, the incumbents first in case time is short. Candidates in `too_large` are known to need
    too much workspace. With `recheck`, it tests the model even if the times are no surprise.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        last_resorts: Sequence[Candidate],
        prediction: Prediction,
        k: int | None,
        *,
        incumbents: Sequence[Candidate] = (),
        extras: Collection[Candidate] = (),
        too_large: Collection[Candidate] = (),
        recheck: bool = False,
    ) -> None:
        super().__init__(candidates, last_resorts)
        self._prediction, self._k, self._recheck = prediction, k, recheck
        self._incumbents, self._extras, self._too_large = incumbents, extras, too_large
        self._picks_before_widening: list[Candidate] = []
        # Why the search went beyond the top k, and how far.
        self.note: str | None = None

    @property
    def model_was_wrong(self) -> bool:
        """Whether widening found a winner well ahead of the model's picks."""
        times = self._times()
        picks_us = [times[each] for each in self._picks_before_widening if each in times]
        return bool(picks_us) and min(picks_us) / min(times.values()) > _COSTLY_LEAD

    def _plan(self) -> Iterator[Batch]:
        prediction, k = self._prediction, self._k
        fitting = [each for each in prediction.ranked if each not in self._too_large]
        top = fitting[:k] if k else prediction.contenders({}, fitting)
        yield from self._time_top(top)
        if not self._times():
            if top:
                self.note = (
                    f"all of the model's top {len(top)} failed, so every candidate was tried"
                )
            yield from super()._plan()
            return
        while not (surprise := prediction.contradiction(self._times())) and not k:
            if not (contenders := prediction.contenders(self._times(), self._untried())):
                break
            yield Batch(contenders)
            if not self._times():
                return
        if (surprise or self._recheck) and self._untried():
            yield from self._widen(surprise or "the model was wrong on a recent problem")

    def _time_top(self, top: Sequence[Candidate]) -> Iterator[Batch]:
        ranked = self._prediction.ranked
        # A better-ranked candidate that is too large is asked for too, so that its trial says so.
        ahead = ranked[: ranked.index(top[-1])] if top else ranked
        picks = {*top, *self._extras, *(each for each in ahead if each in self._too_large)}
        first = [*self._incumbents, *(each for each in self._candidates if each in picks)]
        yield Batch(first, is_timed=False)
        # The next candidate replaces each one that fails, unless all of them have failed.
        while (passed := self._count_passed()) < len(top) and (untried := self._untried()):
            if not passed and any(trial.status in FAILURES for trial in self._trials.values()):
                break
            yield Batch(untried[: len(top) - passed], is_timed=False)
        yield Batch()

    def _widen(self, why: str) -> Iterator[Batch]:
        """Times a sample of the other candidates, and then as many more as that calls for."""
        prediction, picks = self._prediction, list(self._times())
        self.note = f"{why}, so others were sampled"
        yield Batch(probes := prediction.probes(self._untried()))
        self._picks_before_widening, times = picks, self._times()
        # A pick may have failed when it was timed again.
        picks_us = [times[candidate] for candidate in picks if candidate in times]
        if not picks_us or not prediction.analytical_order_holds(times):
            self.note += "; they did not follow the model, so all were timed"
            yield from super()._plan()
        elif any(times[c] < statistics.median(picks_us) for c in probes if c in times):
            self.note += "; one beat half of its picks, so the whole shortlist was timed"
            yield Batch(prediction.shortlist())
        else:
            self.note = f"{why}, so {len(probes)} others were sampled; they were slower"

    def _count_passed(self) -> int:
        return sum(map(self._prediction.covers, _passed(self._trials.values())))

    def _times(self) -> dict[Candidate, float]:
        """Returns the times of the candidates that the model has a prediction for."""
        covers = self._prediction.covers
        return {c: t.time_us for c, t in self._trials.items() if t.time_us and covers(c)}


# A space this small is timed whole if nothing is known about it.
SMALL_SPACE = 16
# The fewest candidates among which one can be outvoted.
QUORUM = 3
# This many more join the vote if the first candidates disagree, or too few of them work.
_MORE_CROSS_CHECKS = 8
_COLD_BATCH, _BATCH, _LARGEST_BATCH = 12, 8, 16
# A candidate is timed if it is expected to save this share of the best time. Compiling costs about
# a hundred times as much as timing, but only once, and next to nothing on a core that would idle.
_WORTH_TIMING, _WORTH_COMPILING, _WORTH_AN_IDLE_CORE = 0.0005, 0.006, 0.00002
_LEAST_OBSERVATIONS_TO_SKIP = 3
# The default budget is the larger of this count and this share of the space.
_USUAL_BUDGET, _USUAL_SHARE = 64, 1 / 16
# A first search has too little to judge by, so it always tries this share of the space.
_LEAST_COLD_SHARE = 1 / 4


class Effort(NamedTuple):
    """The limits of a Bayesian search."""

    # The most candidates to try, unless all of them fail. None is the default.
    budget: int | None = None
    # Whether to stop once no candidate is expected to gain enough.
    stops_early: bool = True
    seed: int = 0
    # How many candidates compile at once.
    builders: int = 1
    # Whether the budget holds even if the output check cannot tell which candidates are right.
    is_strict: bool = False
    # The most candidates in one batch. None is the default.
    batch: int | None = None
    # How many join the vote at random even if the first batch has enough for one.
    spare_checks: int = 1


class Bayesian(Strategy):
    """Times the candidates from which a Gaussian process expects the most, batch by batch.

    The `compiled` candidates are cheap to try, and the `hints` join the first batch. Give `risk`
    where outputs are checked by a vote: it scores how likely a candidate is to be wrong, and the
    search then adds others for the vote to compare with.
    """

    def __init__(
        self,
        model: GaussianProcess,
        effort: Effort,
        *,
        compiled: Collection[Candidate] = (),
        hints: Sequence[Candidate] = (),
        risk: Callable[[Candidate], int] | None = None,
        last_resorts: Sequence[Candidate] = (),
    ) -> None:
        super().__init__(last_resorts)
        self._model, self._effort, self._hints, self._risk = model, effort, hints, risk
        self._candidates = candidates = model.candidates
        self._indices = {candidate: index for index, candidate in enumerate(candidates)}
        self._budget = effort.budget or max(_USUAL_BUDGET, int(_USUAL_SHARE * len(candidates)))
        self._is_compiled = np.array([candidate in compiled for candidate in candidates])
        # The expected gain that makes each candidate worth trying.
        self._thresholds = np.where(self._is_compiled, _WORTH_TIMING, _WORTH_COMPILING)
        self._is_untried = np.ones(len(candidates), bool)

    def ranking(self) -> list[Candidate]:
        """Returns the candidates by expected time, slightly favouring those already compiled."""
        order = np.argsort(self._model.losses + self._thresholds, kind="stable")
        return [self._candidates[index] for index in order]

    def sure_pick(self) -> Candidate | None:
        """Returns a candidate that has always worked and that none is expected to beat, if any."""
        model, pick = self._model, self.ranking()[0]
        past_us = [each.times_us[pick] for each in model.observations if pick in each.times_us]
        if len(past_us) < _LEAST_OBSERVATIONS_TO_SKIP or not (all(past_us) and model.is_familiar):
            return None
        return None if (model.gains(self._indices[pick]) > self._thresholds).any() else pick

    def _plan(self) -> Iterator[Batch]:
        batch = self._most_promising({}) + self._take(self._hints)
        if self._risk:
            # If every candidate so far is at risk, they may all share one fault.
            batch += self._take([min([*batch, *self._candidates], key=self._risk)])
            batch += self._cross_checks(max(QUORUM - len(batch), self._effort.spare_checks))
        has_widened_vote = False
        while batch:
            yield Batch(batch, is_timed=not self._risk)
            if self._risk:
                if not (has_widened_vote or is_unanimous(self._trials.values())):
                    has_widened_vote = True
                    yield Batch(self._cross_checks(_MORE_CROSS_CHECKS), is_timed=False)
                # If the output depends on the candidate, all are timed, as Triton would time them.
                tries_all = _is_undecided(self._trials.values()) and not self._effort.is_strict
                yield Batch(self._take(self._candidates) if tries_all else ())
            times_us = [self._trials[self._candidates[i]].time_us for i in self._model.chosen]
            self._model.observe(times_us)
            batch = self._most_promising(dict(zip(self._model.chosen, times_us, strict=True)))
        yield from self._fall_back()

    def _most_promising(self, times_us: Mapping[int, float | None]) -> list[Candidate]:
        """Takes the next batch, given the times so far by index. A failure's time is None."""
        model, effort, candidates = self._model, self._effort, self._candidates
        timed, tried = {index: us for index, us in times_us.items() if us}, len(times_us)
        size = max(_COLD_BATCH if model.is_cold else _BATCH, min(effort.builders, _LARGEST_BATCH))
        room = min(effort.batch or size, int(self._is_untried.sum()))
        if tried < self._budget or timed:
            room = min(room, self._budget - tried)
        if model.is_cold and not tried:
            is_small = len(candidates) <= min(SMALL_SPACE, self._budget)
            sample = random.Random(effort.seed).sample
            return self._take(candidates if is_small else sample(candidates, room))
        expected = np.where(self._is_untried, model.losses + self._thresholds, np.inf)
        leader = min(timed, key=timed.__getitem__) if timed else int(expected.argmin())
        batch = self._take([candidates[leader]]) if not timed and room > 0 else []
        is_early = model.is_cold and tried < _LEAST_COLD_SHARE * len(candidates)
        while len(batch) < room:
            building = sum(not self._is_compiled[self._indices[each]] for each in batch)
            most = _WORTH_AN_IDLE_CORE if building % effort.builders else np.inf
            merits = model.gains(leader) / np.minimum(self._thresholds, most)
            merits[~self._is_untried] = -1
            if merits.max() < 1 and effort.stops_early and not is_early:
                break
            batch += self._take([candidates[int(merits.argmax())]])
        return batch

    def _cross_checks(self, count: int) -> list[Candidate]:
        """Takes candidates at random, compiled ones first: the fastest may all share one fault."""
        untried = np.flatnonzero(self._is_untried).tolist()
        random.Random(self._effort.seed).shuffle(untried)
        untried.sort(key=self._thresholds.__getitem__)
        return self._take([self._candidates[index] for index in untried[:count]])

    def _take(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Marks the candidates as tried, and returns those that were not already."""
        taken = []
        for candidate in candidates:
            if (index := self._indices.get(candidate)) is not None and self._is_untried[index]:
                self._model.choose(index)
                self._is_untried[index] = False
                taken.append(candidate)
        return taken


class Resumable(Strategy):
    """Runs another strategy in several goes, and pauses when that wants candidates not yet built.

    They can then be built while other work goes on. Each go measures all of `wanted`, because
    times and outputs from different operands cannot be compared.
    """

    def __init__(self, strategy: Strategy) -> None:
        super().__init__()
        self._strategy, self.wanted = strategy, list[Candidate]()
        self._are_built: Callable[[list[Candidate]], bool] | None = None
        # The candidates to build before the next go. It is empty once the search is over.
        self.paused_for = self._add(first.candidates if (first := strategy.ask()) else ())

    def resume(self, incumbent: Candidate, are_built: Callable[[list[Candidate]], bool]) -> None:
        """Begins the next go, which also measures the candidate that is in use."""
        self._add([incumbent])
        self._batches, self._are_built, self.paused_for = None, are_built, []

    def _plan(self) -> Iterator[Batch]:
        # The test refers to this go's operands, which must not outlive it.
        are_built, self._are_built, new = self._are_built, None, self.wanted
        while True:
            yield Batch(new)
            self._strategy.tell(self._trials)
            if not (batch := self._strategy.ask()):
                return
            if (new := self._add(batch.candidates)) and not (are_built and are_built(new)):
                self.paused_for = new
                return

    def _add(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Adds the candidates to `wanted`, and returns those that were not in it."""
        new = [each for each in candidates if each not in self.wanted]
        self.wanted = [*self.wanted, *new]
        return new


def is_unanimous(trials: Collection[Trial]) -> bool:
    """Whether at least two candidates ran, and all that ran gave the same output."""
    is_any_wrong = any(trial.status is Status.WRONG_OUTPUT for trial in trials)
    return len(_passed(trials)) > 1 and not (is_any_wrong or _is_undecided(trials))


def _is_undecided(trials: Iterable[Trial]) -> bool:
    """Whether outputs differ with none shown to be wrong. The passing trials then give a reason."""
    return any(trial.reason for trial in trials if trial.status not in FAILURES)


def _passed(trials: Iterable[Trial]) -> list[Candidate]:
    return [t.candidate for t in trials if t.time_us or t.status is Status.COMPILED]
