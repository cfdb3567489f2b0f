"""Confirming on the device: which candidates are built, checked and timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tilecast.bench.runtime import Runtime, Testbed
from tilecast.bench.sampling import time_candidates
from tilecast.doubt import Forecast
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import Gemm
from tilecast.kernels.trial import Status, Trial
from tilecast.predictor.solution import Solution
from tilecast.results import TuneResult, TuningError

_COSTLY_LEAD = 1.05
_ON_PROBATION = "the model was wrong on a recent problem"


class Search:
    """One search for one problem. `ranked` holds every applicable candidate, best first."""

    def __init__(self, runtime: Runtime, problem: Gemm, ranked: Sequence[Solution]) -> None:
        if not ranked:
            raise InvalidInputError(f"no candidate applies to {problem}; `explain` says why")
        self._runtime, self._problem = runtime, problem
        self._solutions = {solution.candidate: solution for solution in ranked}
        self._waiting = [c for c in self._solutions if not c.family.last_resort]
        self._healthy: list[Candidate] = []
        self._trials: dict[Candidate, Trial] = {}
        self._resources = ExitStack()
        self._testbed: Testbed | None = None
        self._started, self._compile_s = time.perf_counter(), 0.0
        # Whether widening found a winner well ahead of the model's picks.
        self.model_was_wrong = False

    def guided(
        self, forecast: Forecast, k: int | None, incumbents: Collection[Candidate], wary: bool
    ) -> TuneResult:
        """With no `k`, it times as many as could still win. If `wary`, it checks the model
        even when nothing surprises."""
        leading = set(self._waiting[:k] if k else forecast.contenders({}, self._waiting))
        picks, count = [c for c in self._waiting if c in leading or c in incumbents], len(leading)
        with self._resources:
            self._admit(picks)
            # Each failure pulls in the next candidate, so long as the model has some credit.
            while 0 < len(self._healthy) < count and self._waiting:
                self._admit(self._waiting[: count - len(self._healthy)])
            if not self._time():
                note = f"all of the model's top {len(picks)} failed, so every candidate was tried"
                return replace(self.full(), note=note if picks else None)
            while not (surprise := forecast.contradiction(self._times)) and not k:
                if not self._race(forecast.contenders(self._times, self._waiting)):
                    break
            surprise = surprise or (_ON_PROBATION if wary else None)
            did = self._widen(forecast) if surprise and self._waiting else None
            result = self._result("guided" if self._waiting else "full")
            return replace(result, note=did and f"{surprise}, so {did}")

    def _widen(self, forecast: Forecast) -> str:
        """Searches as much further as a sample of the rest calls for, and says what it did."""
        picks, probes = list(self._times), forecast.probes(self._waiting)
        self._race(probes)
        times = self._times
        typical_us = statistics.median(times[candidate] for candidate in picks)
        if not forecast.analytical_order_holds(times):
            self._race(self._waiting)
            did = "others were sampled; they did not follow the model, so all were timed"
        elif any(times.get(candidate, typical_us) < typical_us for candidate in probes):
            self._race([c for c in forecast.shortlist() if c in self._waiting])
            did = (
                "others were sampled; one beat half of its picks, so the whole shortlist was timed"
            )
        else:
            did = f"{len(probes)} others were sampled; they were slower"
        lead = min(self._times[candidate] for candidate in picks) / min(self._times.values())
        self.model_was_wrong = lead > _COSTLY_LEAD
        return did

    def _race(self, newcomers: Sequence[Candidate]) -> bool:
        """Times them beside the leader, since the clock may have drifted. False if none came."""
        self._admit(newcomers)
        if self._healthy:
            self._healthy.append(min(times := self._times, key=times.__getitem__))
            self._time()
        return bool(newcomers)

    @property
    def _times(self) -> dict[Candidate, float]:
        return {c: trial.time_us for c, trial in self._trials.items() if trial.time_us}

    def full(self) -> TuneResult:
        with self._resources:
            self._admit(self._waiting)
            if not self._time():
                self._admit([c for c in self._solutions if c.family.last_resort])
                self._time()
            return self._result("full")

    def _admit(self, candidates: Sequence[Candidate]) -> None:
        """Builds and checks them, as one batch. Those that pass wait to be timed."""
        if not candidates:
            return
        taken = set(candidates)
        self._waiting = [candidate for candidate in self._waiting if candidate not in taken]
        started = time.perf_counter()
        failures = self._runtime.build(self._problem, candidates, to_test=True)
        self._compile_s += time.perf_counter() - started
        if self._testbed is None:
            self._testbed = self._resources.enter_context(self._runtime.testbed(self._problem))
        for candidate in candidates:
            if failure := failures.get(candidate) or self._testbed.check(candidate):
                self._trials[candidate] = Trial(candidate, failure.status, reason=failure.reason)
            else:
                self._healthy.append(candidate)

    def _time(self) -> bool:
        """Times those that passed, together, and says whether any gave a time."""
        healthy, self._healthy = self._healthy, []
        trials = time_candidates(self._testbed, healthy) if self._testbed else []
        # The leader keeps its earlier time if the timer now gives none.
        self._trials |= {
            t.candidate: t for t in trials if t.time_us or t.candidate not in self._trials
        }
        return any(trial.status is Status.TIMED for trial in trials)

    def _result(self, search: str) -> TuneResult:
        predicted = (
            replace(trial, predicted_us=self._solutions[trial.candidate].predicted_us)
            for trial in self._trials.values()
        )
        trials = tuple(sorted(predicted, key=lambda trial: trial.time_us or float("inf")))
        best = trials[0]
        if best.status is not Status.TIMED:
            raise TuningError(
                f"all {len(trials)} candidates failed on {self._problem}; "
                f"the first, {best.candidate.id}, with: {best.reason}",
                trials,
            )
        winner = replace(self._solutions[best.candidate], source="measured", time_us=best.time_us)
        measure_s = time.perf_counter() - self._started - self._compile_s
        return TuneResult(winner, "measured", trials, search, None, self._compile_s, measure_s)


def unbuildable_family(trials: Sequence[Trial]) -> Trial | None:
    """A trial of a kernel that built in no configuration: the toolchain is at fault, not it."""
    unbuilt = (Status.COMPILE_FAILED, Status.FINALISE_FAILED)
    built = {trial.kernel for trial in trials if trial.status not in unbuilt}
    return next((trial for trial in trials if trial.kernel not in built), None)
