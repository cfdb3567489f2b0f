"""Each command's result as plain data. `--json` prints these, and the text is made from them."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tilecast import Explanation, Hardware, Selector, Solution, Solutions, Trial, TuneResult
from tilecast.hardware_models.descriptions import described_names, load_hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.operands import Problem, operation_of, with_dtype

if TYPE_CHECKING:
    from tilecast.doctor import Check
    from tilecast.learning.training import Training
    from tilecast.predictor.evaluation import Evaluation
    from tilecast.results import Compilation, Refinement, TuningError

Document = dict[str, Any]

_TRIAL_FIELDS = (
    "status", "rank", "time_us", "predicted_us", "reason", "samples", "samples_us", "minimum_us",
    "mean_us", "deviation_us", "strategy", "converged", "estimated_workspace_bytes",
    "workspace_bytes", "priming", "can_prime", "primed", "priming_reason",
)  # fmt: skip
_RESULT_FIELDS = (
    "source", "search", "note", "incomplete", "miss", "record", "busy", "compile_s", "measure_s",
)  # fmt: skip
_BINARY_FIELDS = ("name", "path", "shared_bytes", "registers", "spills", "threads", "grid")


def ranking(selector: Selector, problem: Problem, top: Solutions, explain: bool) -> Document:
    document: Document = _heading(selector, problem) | {
        "solutions": [_solution(solution) for solution in top],
        "exhausted": top.exhausted,
        "note": top.note,
    }
    if explain:
        explanations = {each.candidate: each for each in selector.explain(problem)}
        for solution, fields in zip(top, document["solutions"], strict=True):
            fields |= _reasons(explanations[solution.candidate])
        document["considered"] = [
            _candidate(each.candidate)
            | {"predicted_us": each.predicted_us, "conditions": each.conditions}
            | {"rejection": each.rejection}
            for each in explanations.values()
        ]
    return document


def tuning(selector: Selector, result: TuneResult) -> Document:
    timed = [trial for trial in result.trials if trial.status == "timed"]
    firsts = sorted({t.kernel: t for t in reversed(timed)}.values(), key=timed.index)
    return _heading(selector, result.winner.problem) | {
        "replayed": not selector._device().runtime.is_real,
        "winner": _solution(result.winner) | {"time_us": result.winner.time_us},
        **{name: getattr(result, name) for name in _RESULT_FIELDS},
        "refinement": None,
        "best_per_family": [_candidate(t.candidate) | {"time_us": t.time_us} for t in firsts],
        "trials": [_trial(trial) for trial in result.trials],
    }


def failure(error: TuningError) -> Document:
    return {"winner": None, "error": str(error), "trials": [_trial(each) for each in error.trials]}


def compilation(selector: Selector, result: Compilation) -> Document:
    """A candidate's first binary does its work, and any others finish it."""
    binaries = []
    for trial in (each for each in result.trials if each.status == "compiled"):
        main, *helpers = [
            {name: getattr(binary, name) for name in _BINARY_FIELDS} for binary in trial.binaries
        ] or [dict.fromkeys(_BINARY_FIELDS)]
        binaries.append(_candidate(trial.candidate) | main | {"helpers": helpers})
    return _heading(selector, result.problem) | {
        "binaries": binaries,
        "winner": None,
        "note": "the search was skipped: nothing was launched or timed",
        "compile_s": result.compile_s,
        "trials": [_trial(trial) for trial in result.trials],
    }


def checks(selector: Selector, found: list[Check]) -> Document:
    return {
        "hardware": _summary(selector.hardware),
        "model": selector.model.id if selector.hardware.speeds else None,
        "passed": all(check.verdict != "failed" for check in found),
        "checks": [check._asdict() for check in found],
    }


def refinement(outcome: Refinement | Training) -> Document:
    return {
        "adopted": outcome.adopted,
        "model": outcome.model.id,
        "reason": outcome.reason,
        "problems": outcome.problems,
        "before": outcome.before and outcome.before._asdict(),
        "after": outcome.after and outcome.after._asdict(),
    }


def training(outcome: Training, path: str | None) -> Document:
    return {"path": path, "rows": outcome.rows, "left_out": outcome.left_out} | refinement(outcome)


def evaluation(result: Evaluation, report: str | None) -> Document:
    from tilecast.learning.scorecard import WORST_SHOWN

    return {
        "model": result.model,
        "problems": len(result.problems),
        "method": result.method,
        "rankings": {name: each._asdict() for name, each in result.rankings.items()},
        "worst": [
            {"problem": each.name, "efficiency": dict(enumerate(each.outcome.efficiencies, 1))}
            for each in result.problems[:WORST_SHOWN]
        ],
        "report": report,
    }


def devices(present: dict[str, Hardware]) -> Document:
    return {
        "described": [_summary(load_hardware(name)) for name in described_names()],
        "detected": [{"device": device} | _summary(each) for device, each in present.items()],
    }


def figures(hardware: Hardware) -> Document:
    values = asdict(hardware.limits) | (asdict(hardware.speeds) if hardware.speeds else {})
    sourced = {
        name: {"value": v, "source": hardware.sources.get(name)} for name, v in values.items()
    }
    return _summary(hardware) | {"figures": sourced}


def _heading(selector: Selector, problem: Problem) -> Document:
    return {
        "problem": {
            "op": operation_of(problem),
            **asdict(with_dtype(problem, selector._offers.default_dtype)),
        },
        "hardware": _summary(selector.hardware),
        "model": selector.model.id if selector.hardware.speeds else None,
    }


def _trial(trial: Trial) -> Document:
    return _candidate(trial.candidate) | {name: getattr(trial, name) for name in _TRIAL_FIELDS}


def _summary(hardware: Hardware) -> Document:
    return {
        "name": hardware.name,
        "product": hardware.product,
        "vendor": hardware.vendor,
        "architecture": hardware.architecture,
        "compute_units": hardware.limits.compute_units,
        "measured": hardware.measured,
    }


def _candidate(candidate: Candidate) -> Document:
    return {"id": candidate.id, "kernel": candidate.kernel, "config": candidate.config}


def _solution(solution: Solution) -> Document:
    return _candidate(solution.candidate) | {
        "predicted_us": solution.predicted_us,
        "uncertainty": solution.uncertainty,
        "shared_bytes": solution.shared_bytes,
        "workspace_bytes": solution.workspace_bytes,
        "source": solution.source,
    }


def _reasons(explanation: Explanation) -> Document:
    return {
        "terms_us": explanation.terms_us,
        "correction": explanation.correction,
        "bottleneck": explanation.bottleneck,
        "schedule": explanation.schedule,
    }
