"""How well a GPU with no model of its own is served: by borrowing one, and by `calibrate`.

python -m benchmarks.calibration_quality borrowing
python -m benchmarks.calibration_quality replay
python -m benchmarks.calibration_quality device FOLDER [--cache NEW_FOLDER]
python -m benchmarks.calibration_quality score FOLDER

Only `device` needs a GPU: an H100 or an H200. It hides every description and model of Hopper, and
calibrates from empty caches. It writes calibrated.toml, its model and the sweep's times. A later
run can take `--cache` as its TILECAST_CACHE, and so compile less.

`score` gives that model's first pick on recorded shapes that it never saw. Against full searches:

python -m benchmarks.first_pick score RECORDED --hardware FOLDER/calibrated.toml
"""

from __future__ import annotations

import argparse
import gzip
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.tables import measurements
from tilecast import Gemm, Selector, load_hardware
from tilecast.hardware_models import present_gpu
from tilecast.hardware_models.descriptions import described_names
from tilecast.kernels.gemm.catalogue import candidates_for
from tilecast.learning import calibrating
from tilecast.predictor.evaluation import model_outcomes
from tilecast.predictor.measurements import Measurements, fingerprint
from tilecast.predictor.residual import shipped
from tilecast.predictor.residual.model import ANALYTICAL

VARIANT = Gemm(1024, 1024, 1024, "bf16").variant
# The B200's description starts from the H100's, so it is hidden too.
HIDDEN = ("sm_90", "sm_100")
SIZES = ((75, 24), (150, 24), (300, 12), (300, 24), (300, 48))


def summary(scores) -> str:
    mean = statistics.geometric_mean(scores)
    return f"{mean:.3f} (worst {min(scores):.2f}, {len(scores)} shapes)"


def first_pick(model, hardware, table: Measurements) -> str:
    """Scores the model on those of the table's problems that it was not trained on."""
    unseen = table.of(p for p in table.times if fingerprint(p) not in model.trained_on)
    outcomes = model_outcomes(model, hardware, unseen)
    return summary([each.efficiencies[0] for each in outcomes.values()])


def recorded(name: str, hardware) -> Measurements:
    """A table's problems of the calibrated variant, with the candidates that are offered."""
    table, offered = measurements(name), set(candidates_for(hardware, VARIANT))
    times = {
        problem: {each: us for each, us in timed.items() if each in offered}
        for problem, timed in table.times.items()
        if problem.variant == VARIANT
    }
    return replace(table, times=times, failures={})


def borrowing() -> None:
    """The H100's model on an H200 that is treated as having none."""
    card = replace(load_hardware("h200"), name="another")
    lent, table = shipped.shipped_model(card), measurements("leading_h200")
    unseen = table.of(p for p in table.times if fingerprint(p) not in lent.trained_on)
    for name, times in (("the H100 never timed", unseen), ("all", table)):
        for title, model in (("analytical", ANALYTICAL), ("borrowed", lent)):
            outcomes = model_outcomes(model, card, times).values()
            scores = [each.efficiencies[0] for each in outcomes]
            print(f"leading_h200, {name}: {title} {summary(scores) if scores else 'none'}")


def replay() -> None:
    """Sweeps of several sizes are cut from leading_h100, with no model to borrow."""
    card = replace(load_hardware("h100"), name="another")
    leading, wide = recorded("leading_h100", card), recorded("wide_h100", card)
    problems, ranking = sorted(leading.times, key=fingerprint), Selector(card, model="none")
    held_out = leading.of(problems[max(count for count, _ in SIZES) :])

    def show(title, model) -> None:
        scores = [first_pick(model, card, table) for table in (held_out, wide)]
        print(f"{title}: leading_h100 {scores[0]}; wide_h100 {scores[1]}", flush=True)

    show("no sweep", ANALYTICAL)
    for count, k in SIZES:
        times = {}
        for problem in problems[:count]:
            top = {each.candidate for each in ranking.find_top_solutions(problem, k)}
            times[problem] = {c: us for c, us in leading.times[problem].items() if c in top}
        swept = replace(leading, times={p: timed for p, timed in times.items() if timed})
        with mock.patch.dict(shipped.LENDERS, clear=True):
            show(f"{count} problems, {k} of each", calibrating.fitted(swept, card).model)


def on_device(folder: Path, device: str, cache: Path) -> None:
    visible = [name for name in described_names() if load_hardware(name).architecture not in HIDDEN]
    folder.mkdir(parents=True, exist_ok=True)
    # It fails if the folder exists, since a calibration is timed from empty caches.
    cache.mkdir(parents=True)
    read_tables = calibrating.read_tables

    def read_and_keep(tables, schema) -> Measurements:
        (folder / "sweep.csv.gz").write_bytes(gzip.compress(tables[0].read_bytes()))
        return read_tables(tables, schema)

    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.object(present_gpu, "described_names", lambda: visible),
        mock.patch.object(calibrating, "read_tables", read_and_keep),
        mock.patch.dict(shipped.LENDERS, clear=True),
    ):
        folders = ("TILECAST_GPUS", "TILECAST_STORE", "TRITON_CACHE_DIR")
        os.environ.update({name: f"{empty}/{name}" for name in folders}, TILECAST_CACHE=str(cache))
        done = calibrating.calibrate(folder / "calibrated.toml", device, Stages().note)
        card, model = done.hardware, done.training.model
        print(f"{card.product}: calibrated in {done.elapsed_s:.0f} s\n{card.speeds}")
        print(f"{done.training.rows} times of {done.training.problems} problems", flush=True)
        with Selector.for_device(device, store=False) as later:
            assert later.model.id == model.id, "a later run did not find the calibration"


def score(folder: Path) -> None:
    """Scores a calibration's model, and no correction, on the same recorded problems."""
    card = load_hardware(folder / "calibrated.toml")
    model, gpu = shipped.shipped_model(card), "h200" if "H200" in card.product else "h100"
    for name in (f"leading_{gpu}", f"gemm_{gpu}", *["wide_h100"] * (gpu == "h100")):
        table = recorded(name, card)
        unseen = table.of(p for p in table.times if fingerprint(p) not in model.trained_on)
        before, after = (first_pick(each, card, unseen) for each in (ANALYTICAL, model))
        print(f"{name}: first pick {after}, and {before} with no correction", flush=True)


class Stages:
    """Prints when each stage of a calibration begins."""

    def __init__(self) -> None:
        self._started, self._last = os.times().elapsed, ""

    def note(self, line: str) -> None:
        if (stage := line.split()[0]) != self._last:
            print(f"{os.times().elapsed - self._started:5.1f} s: {line}", flush=True)
        self._last = stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["borrowing", "replay", "device", "score"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("calibration"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cache", type=Path, help="A new folder, to keep the compiled kernels.")
    arguments = parser.parse_args()
    if arguments.part == "device":
        with tempfile.TemporaryDirectory() as scratch:
            on_device(arguments.folder, arguments.device, arguments.cache or Path(scratch, "cache"))
    elif arguments.part == "score":
        score(arguments.folder)
    else:
        {"borrowing": borrowing, "replay": replay}[arguments.part]()


if __name__ == "__main__":
    main()
