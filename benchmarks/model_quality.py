"""How well the models rank recorded timings of problems that their training never saw.

python -m benchmarks.model_quality [shipped] [trained] [refined] [other]

Each part takes up to 20 minutes on two cores, and needs no GPU.
"""

from __future__ import annotations

import statistics
import sys
from dataclasses import replace
from unittest import mock

import joblib

import tilecast
from benchmarks.distillation import fit_distilled
from benchmarks.tables import DATA, measurements, replaying
from tilecast import Model, Selector, load_hardware
from tilecast.cli.learning import evaluation_text as as_text
from tilecast.engine.uncertainty import Prediction
from tilecast.learning.training import fit_table
from tilecast.predictor.evaluation import model_outcomes, summary
from tilecast.predictor.measurements import Measurements, fingerprint, folds_of
from tilecast.predictor.residual.model import ANALYTICAL

H100, H200 = load_hardware("h100"), load_hardware("h200")
OTHER_KERNELS = {
    "attention_h100": "batch,heads,seq_q,seq_k,head_dim,mask",
    "rms_norm_h100": "rows,width,precision",
    "gemm_h100": "m,n,k",
}


def show(title: str, evaluation) -> None:
    print(f"\n## {title}", *as_text(evaluation, None).split("\n\n")[:2], sep="\n", flush=True)


def in_parallel(function, arguments):
    return joblib.Parallel(-1)(joblib.delayed(function)(*each) for each in arguments)


def fitted(table: Measurements, problems) -> Model:
    return fit_table(table.of(problems), H100, ANALYTICAL, seed=0).model


def fitted_as_shipped(table: Measurements, problems) -> Model:
    return fit_distilled(table.of(problems), H100).model


def shipped() -> None:
    for name in ("fresh_h100", "live_h100"):
        show(f"The shipped model on {name}", tilecast.evaluate(DATA / f"{name}.csv.gz", "h100"))


def trained() -> None:
    """Five folds of gemm_h100. A fold's model is used on that fold alone, on either GPU."""
    table, sibling = measurements("gemm_h100"), measurements("gemm_h200")
    folds = folds_of(table.times, 5)
    known = [table.times.keys() - set(fold) for fold in folds]
    models = in_parallel(fitted_as_shipped, [(table, each) for each in known])
    pairs = list(zip(models, folds, strict=True))
    for times, hardware in ((table, H100), (sibling, H200)):
        scored = [model_outcomes(model, hardware, times.of(fold)) for model, fold in pairs]
        outcomes = {problem: outcome for each in scored for problem, outcome in each.items()}
        evaluation = summary(times, hardware, outcomes, None, "five folds")
        show(f"Trained on gemm_h100, scored on the {hardware.name}", evaluation)
    searches(table, pairs)


def searches(table: Measurements, pairs) -> None:
    backwards = replace(table, times={p: reversed_times(t) for p, t in table.times.items()})
    taught_wrong = fitted(backwards, backwards.times.keys() - set(pairs[0][1]))
    negated = [(replace(m, networks=(m.networks[0].scaled(-1),)), fold) for m, fold in pairs]
    print("\n## Guided searches on replayed times")
    for name, times, used, k in (
        ("k=auto", table, pairs, "auto"),
        ("k=5", table, pairs, 5),
        ("k=auto, analytical", table, [(ANALYTICAL, fold) for _, fold in pairs], "auto"),
        ("k=5, trained on reversed times", table, [(taught_wrong, pairs[0][1])], 5),
        ("k=5, correction negated", table, negated, 5),
        ("k=5, the device's times reversed", backwards, pairs, 5),
    ):
        results = []
        for model, fold in used:
            selector = replaying(times, model)
            results += (selector.tune(problem, k) for problem in fold)
        scores = [min(times.times[r.winner.problem].values()) / r.winner.time_us for r in results]
        timed = [sum(trial.status == "timed" for trial in each.trials) for each in results]
        print(
            f"{name}: efficiency {statistics.geometric_mean(scores):.4f}, worst {min(scores):.3f}, "
            f"{sum(score < 1 / 1.05 for score in scores)} of {len(scores)} over 5% off; "
            f"{statistics.mean(timed):.2f} timed; {sum(bool(r.note) for r in results)} widened",
            flush=True,
        )


def reversed_times(times: dict) -> dict:
    """The fastest candidate takes the slowest one's time, and so on."""
    return dict(zip(sorted(times, key=times.get), sorted(times.values())[::-1], strict=True))


def refined() -> None:
    """200 shapes are tuned at k=5 from the analytical model, with refits when they fall due."""
    table = measurements("gemm_h100")
    problems = sorted(table.times, key=fingerprint)
    starts = (0, 200, 400)
    runs = in_parallel(learn_by_tuning, [(table, problems[at : at + 200]) for at in starts])
    for start, (model, timed) in zip(starts, runs, strict=True):
        unseen = table.of(problems[:start] + problems[start + 200 :])
        outcomes = model_outcomes(model, H100, unseen)
        evaluation = summary(table, H100, outcomes, model.id, f"it learnt from {timed} timings")
        show(f"Refined on shapes {start} to {start + 199}", evaluation)


def learn_by_tuning(table: Measurements, problems) -> tuple[Model, int]:
    selector: Selector = replaying(table, ANALYTICAL)
    timed = 0
    # A search that widened would show it more than its own top 5.
    with mock.patch.object(Prediction, "contradiction", return_value=None):
        for problem in problems:
            timed += sum(trial.status == "timed" for trial in selector.tune(problem, 5).trials)
            if selector.engine.claim_refit() or problem is problems[-1]:
                selector.refine()
    return selector.model, timed


def other() -> None:
    """Three draws of 180 problems to train on. Each model is scored on all the others."""
    names = ("rms_norm_h100", "rms_norm_again_h100")
    first, again = (measurements(name, OTHER_KERNELS[names[0]]).times for name in names)
    for k in (1, 5):
        picks = {p: sorted(times, key=times.get)[:k] for p, times in again.items()}
        scores = (min(first[p].values()) / min(map(first[p].get, picks[p])) for p in picks)
        print(f"rms_norm, ranked by a second sweep: {statistics.geometric_mean(scores):.3f} at {k}")
    for name, columns in OTHER_KERNELS.items():
        table = measurements(name, columns)
        problems = sorted(table.times, key=fingerprint)
        turned = [
            problems[at:] + problems[:at] for at in (len(problems) * i // 3 for i in range(3))
        ]
        models = in_parallel(fitted, [(table, each[:180]) for each in turned])
        for model, each in zip(models, turned, strict=True):
            outcomes = model_outcomes(model, H100, table.of(each[180:]))
            show(f"{name}, as a table alone", summary(table, H100, outcomes, model.id, "held out"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shipped, trained, refined, other)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
