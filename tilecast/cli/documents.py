"""Each command's result as plain data. `--json` prints these, and the text is made from them."""

from __future__ import annotations

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilecast import Explanation, Gemm, Hardware, InvalidInputError, Selector, Solution, TuneResult
from tilecast.frozen import entry, latest, write_frozen
from tilecast.hardware_models.descriptions import described_names, load_hardware
from tilecast.hardware_models.paths import user_path
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import with_dtype
from tilecast.settings import Settings
from tilecast.store import Store, Winner

if TYPE_CHECKING:
    from tilecast.learning.training import Training
    from tilecast.predictor.evaluation import Evaluation
    from tilecast.results import Refinement

Document = dict[str, Any]


def ranking(selector: Selector, problem: Gemm, k: int, explain: bool) -> Document:
    top = selector.find_top_solutions(problem, k)
    document: Document = {
        "problem": _problem(with_dtype(problem, selector.hardware.default_dtype)),
        "hardware": _summary(selector.hardware),
        "model": selector.model.id if selector.hardware.speeds else None,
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
    return {
        "problem": _problem(result.winner.problem),
        "hardware": _summary(selector.hardware),
        "model": selector.model.id if selector.hardware.speeds else None,
        "replayed": not selector._device()[0].is_real,
        "winner": _solution(result.winner) | {"time_us": result.winner.time_us},
        "source": result.source,
        "search": result.search,
        "note": result.note,
        "compile_s": result.compile_s,
        "measure_s": result.measure_s,
        "refinement": None,
        "trials": [
            _candidate(trial.candidate)
            | {"status": trial.status.value, "time_us": trial.time_us, "samples": trial.samples}
            | {"predicted_us": trial.predicted_us, "reason": trial.reason}
            for trial in result.trials
        ],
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


def stored(folder: str | None) -> Document:
    path, winners = _winners(folder)
    return {"store": str(path), "entries": [entry(winner) for winner in winners]}


def freeze(folder: str | None, output: str) -> Document:
    path, winners = _winners(folder)
    if not winners:
        raise InvalidInputError(f"the store {path} has no results; tune something first")
    return {"path": output, "entries": write_frozen(user_path(output, "the output"), winners)}


def _winners(folder: str | None) -> tuple[Path, list[Winner]]:
    path = Settings.from_environment().store if folder is None else user_path(folder, "the store")
    with closing(Store(path)) as store:
        return path, latest(store.winners())


def _problem(problem: Gemm) -> Document:
    return {"op": "gemm", **asdict(problem)}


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
