"""Running the best kernel that works."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

from tilecast.bench.failures import CandidateError, DeviceLostError, Failure
from tilecast.bench.runtime import Built
from tilecast.filters import Scope
from tilecast.hardware_models.errors import TilecastWarning
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import overrides
from tilecast.kernels.operands import Problem
from tilecast.kernels.trial import Status
from tilecast.predictor.solution import Solution
from tilecast.results import TuningError
from tilecast.tuner import Tuner

Outcome = TypeVar("Outcome")


def run_first(
    tuner: Tuner,
    preferences: Iterable[Solution],
    problem: Problem,
    attempt: Callable[[Candidate], Outcome],
    scope: Scope,
    forget: Callable[[Problem], object],
) -> Outcome:
    """A stored winner that fails is evicted, so that the next tuning replaces it."""
    reason, failed = "no candidate applies, or all are known to fail", set()
    for solution in preferences:
        if (candidate := solution.candidate) in failed or not _fits(
            tuner, problem, candidate, scope
        ):
            continue
        if solution.source == "last_resort":
            _warn(f"{problem} runs on the slow last-resort kernel; tune it first")
        try:
            return attempt(candidate)
        except DeviceLostError as lost:
            tuner.records.save_failure(problem, candidate, lost.failure)
            raise
        except CandidateError as error:
            failure = error.failure
        failed.add(candidate)
        reason = f"{candidate.id}: {failure.reason}"
        if solution.source in ("stored", "frozen", "partial") and not failure.temporary:
            _warn(f"the {solution.source} winner for {problem} is evicted; {reason}")
            tuner.records.save_failure(problem, candidate, failure)
            forget(problem)
        if _may_have_spoiled_c(problem, failure):
            reason += "; c may have been changed"
            break
    raise TuningError(f"cannot run {problem}: {reason}")


def _fits(tuner: Tuner, problem: Problem, candidate: Candidate, scope: Scope) -> bool:
    """The lookup went by the estimate, and the compiled need decides."""
    if scope.workspace_limit is None or not overrides(candidate.family, "compiled_workspace_bytes"):
        return True
    built = tuner.runtime.build(problem, [candidate])[candidate]
    return not isinstance(built, Built) or built.workspace_bytes <= scope.workspace_limit


def _may_have_spoiled_c(problem: Problem, failure: Failure) -> bool:
    return bool(problem.beta) and failure.status is Status.RUN_FAILED


def _warn(message: str) -> None:
    warnings.warn(message, TilecastWarning, stacklevel=4)
