"""Trials as stored rows, and back. No prediction is stored."""

from __future__ import annotations

import json
from typing import Any

from tilecast.bench.failures import Failure
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.trial import Status, Trial
from tilecast.store.entries import Row

_DETAILS = ("strategy", "converged", "priming", "primed", "priming_reason", "temporary")


def row_of(trial: Trial) -> Row:
    details = {name: value for name in _DETAILS if (value := getattr(trial, name))}
    details["samples_us"] = [float(f"{us:.6g}") for us in trial.samples_us]
    measured = (trial.time_us, trial.samples, trial.reason, trial.workspace_bytes)
    text = json.dumps(details, separators=(",", ":"))
    return Row(trial.kernel, trial.config, trial.status.value, *measured, text)


def trial_of(row: Row, candidate: Candidate) -> Trial | None:
    """None for a row that was edited into nonsense."""
    details = _details(row)
    try:
        status, samples_us = Status(row.status), tuple(map(float, details.get("samples_us", ())))
    except (ValueError, TypeError):
        return None
    if (status in (Status.TIMED, Status.CUT_OFF)) != bool(row.time_us):
        return None
    facts = {"converged": False if row.time_us else None}
    facts |= {name: details[name] for name in _DETAILS if name in details}
    measured = (row.time_us, row.samples, row.reason)
    return Trial(
        candidate,
        status,
        *measured,
        samples_us=samples_us,
        workspace_bytes=row.workspace_bytes,
        **facts,  # type: ignore[arg-type]
    )


def row_of_failure(candidate: Candidate, failure: Failure) -> Row:
    details = json.dumps({"waited": failure.waited})
    status, reason = failure.status.value, failure.reason
    return Row(candidate.kernel, candidate.config, status, None, 0, reason, None, details)


def failure_of(row: Row) -> Failure | None:
    try:
        step, seconds = _details(row).get("waited") or (None, 0)
        waited = step and (str(step), float(seconds))
        return Failure(Status(row.status), str(row.reason), crashed=True, waited=waited)
    except (ValueError, TypeError):
        return None


def _details(row: Row) -> dict[str, Any]:
    try:
        details = json.loads(row.details or "{}")
    except (ValueError, TypeError, RecursionError):
        return {}
    return details if isinstance(details, dict) else {}
