"""Describing a present GPU by measurement, and fitting its correction with a short sweep."""

from __future__ import annotations

import math
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tilecast.bench.compile.builder import Compilers
from tilecast.bench.measure.device_lock import DeviceLock
from tilecast.bench.runtime.gpu import GpuRuntime
from tilecast.bench.runtime.speeds import measure_speeds
from tilecast.engine.filters import Filters
from tilecast.engine.opening import open_runtime
from tilecast.engine.results import TuningError
from tilecast.engine.settings import Settings
from tilecast.formats.columns import Schema
from tilecast.formats.tables import read_tables
from tilecast.hardware_models.descriptions import as_toml
from tilecast.hardware_models.errors import (
    InvalidInputError,
    TilecastWarning,
    UnavailableError,
    warn,
)
from tilecast.hardware_models.hardware import Hardware
from tilecast.hardware_models.paths import PathLike, require_writable, user_path, write_atomically
from tilecast.hardware_models.present_gpu import Reported, calibrated_path, like_nearest
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.covering import covering_problems
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.problem import Problem
from tilecast.learning.sweeping import sweep
from tilecast.learning.training import Training, fit_table
from tilecast.predictor.measurements import Measurements
from tilecast.predictor.residual.shipped import borrowed_model, networks_for
from tilecast.selector import Selector

# How many problems are swept, and how many of each one's leading candidates. More of either gains
# little: `python -m benchmarks.calibration_quality replay` shows it.
PROBLEMS, LEADING = 300, 24
# A candidate that leads on fewer problems is not worth its compiling.
_LEAST_APPEARANCES = 3
# Timing stops after this long, so that a slow GPU does not take many minutes.
_SWEEP_BUDGET_S = 75.0
_LEAST_SWEPT = 20
# Every problem has this one's variant, so that they all share their binaries.
_TYPICAL = Gemm(1024, 1024, 1024, "bf16")
# About one generated shape in this many has that variant, at worst.
_DRAWN_PER_PROBLEM = 4

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`."""

    # Its `model_file` is the fitted model.
    hardware: Hardware
    training: Training
    # The copy that later runs on this GPU find, or None if it could not be written.
    kept: Path | None
    elapsed_s: float


def calibrate(
    output: PathLike,
    device: str = "auto",
    progress: Progress = lambda line: None,
    *,
    isolate: bool = True,
) -> Calibration:
    """Measures a GPU, and writes its description to `output` and its model beside that."""
    started, path = time.monotonic(), user_path(output, "the output")
    if path.suffix.lower() != ".toml":
        raise InvalidInputError(f"the output is {path}; give a name that ends in .toml")
    require_writable(path)
    require_writable(_model_path(path))
    reported, hardware = _described(device, path.stem, progress)
    problems = sweep_problems(hardware, PROBLEMS)
    candidates = frequent_leaders(hardware, problems, LEADING)
    with Selector.for_device(
        device,
        store=False,
        frozen=(),
        hardware=hardware,
        candidates=candidates,
        model="none",
        filters=Filters(),
        isolate=isolate,
    ) as selector:
        progress(f"compiling {len(candidates)} candidates")
        # One batch keeps every core busy, where each problem's few new kernels would not.
        selector.engine.tuner.runtime.build(_TYPICAL, candidates, to_test=True)
        times = _swept(selector, problems, progress)
    progress("fitting the correction")
    training = fitted(times, hardware)
    hardware = _save(hardware, training, path)
    return Calibration(
        hardware, training, _keep(hardware, training, reported), time.monotonic() - started
    )


def _described(device: str, name: str, progress: Progress) -> tuple[Reported, Hardware]:
    """The nearest shipped description, with the driver's sizes and the measured speeds."""
    settings = Settings.from_environment()
    if device.strip().lower().startswith("replay"):
        raise InvalidInputError("a replayed device has nothing to measure; give a GPU")
    with warnings.catch_warnings():
        # That the GPU has no description, or a damaged one, is what is about to be mended.
        warnings.filterwarnings("ignore", ".*`tilecast calibrate", TilecastWarning)
        opened = open_runtime(device, None, settings)
    with closing(opened):
        if not isinstance(opened, GpuRuntime):
            if device.strip().lower() == "auto":
                raise UnavailableError("no GPU was found, and a CPU needs no calibration")
            raise InvalidInputError("the device is the CPU, which needs no calibration; give a GPU")
        guess = like_nearest(reported := opened.driver.reported)
        compilers = Compilers.for_hardware(guess, settings.c_compiler, settings.cache)
        values, sources = {}, _unmeasured_sources(guess, reported)
        runtime = GpuRuntime(opened.driver, guess, compilers)
        with closing(runtime), DeviceLock(settings.locks, opened.device_id).turn():
            for figure in measure_speeds(runtime, compilers):
                progress(f"{figure.name} is {figure.value:,.1f}")
                values[figure.name] = float(f"{figure.value:.4g}")
                sources[figure.name] = f"Measured: {figure.method}."
    assert guess.speeds
    if wild := [name for name, value in values.items() if not 0 < value < math.inf]:
        raise TuningError(f"{wild[0]} measured as {values[wild[0]]}; calibrate an idle GPU")
    own = {"name": name, "device_names": (reported.product,), "measured": False, "sources": sources}
    return reported, replace(guess, speeds=replace(guess.speeds, **values), **own)  # type: ignore[arg-type]


def _unmeasured_sources(guess: Hardware, reported: Reported) -> dict[str, str]:
    sources = dict.fromkeys(
        (*vars(guess.limits), *vars(guess.speeds)),
        f"Estimate: from the architecture, and {guess.name}, which is the nearest described GPU.",
    )
    told = [name for name, value in reported.limits.items() if vars(guess.limits)[name] == value]
    told += ["clock_mhz"] if reported.clock_mhz else []
    return sources | dict.fromkeys(told, "The driver.")


def sweep_problems(hardware: Hardware, count: int, seed: int = 0) -> list[Gemm]:
    """Generated GEMMs of one variant. However early a sweep stops, they cover all sizes."""
    drawn = covering_problems(hardware, _DRAWN_PER_PROBLEM * count, dtypes=["bf16"], seed=seed)
    return [p for p in drawn if isinstance(p, Gemm) and p.variant == _TYPICAL.variant][:count]


def frequent_leaders(hardware: Hardware, problems: Sequence[Problem], k: int) -> list[Candidate]:
    """The candidates that the analytical model often puts among its first `k`."""
    ranking = Selector(hardware, model="none")
    counts = Counter(each.candidate for p in problems for each in ranking.find_top_solutions(p, k))
    return [each for each in ranking.candidates if counts[each] >= _LEAST_APPEARANCES]


def _swept(selector: Selector, problems: Sequence[Problem], progress: Progress) -> Measurements:
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "sweep.csv")
        state = sweep(
            selector,
            problems,
            table,
            budget_s=_SWEEP_BUDGET_S,
            progress=lambda state: progress(f"timed {state.swept} of {state.total} problems"),
            leading=LEADING,
        )
        if state.swept < min(_LEAST_SWEPT, state.total):
            raise TuningError(
                f"only {state.swept} problems could be timed, which is too few to learn from; "
                "`tilecast doctor` checks the device"
            )
        return read_tables([table], Schema())


def fitted(times: Measurements, hardware: Hardware) -> Training:
    """Fits a correction, on top of the model of the GPU's architecture if one is shipped."""
    lent = borrowed_model(hardware)
    fit = fit_table(times, hardware, replace(lent, networks=networks_for(lent, hardware)), seed=0)
    provenance = fit.model.provenance.after(lent.provenance)
    model = replace(fit.model, provenance=provenance, ranks_catalogue=True, lent_to="")
    after, before, *_ = (*fit.scores, None, None)
    return Training(model, len(times.times), times.rows, times.left_out, before, after)


def _model_path(description: Path) -> Path:
    return description.absolute().with_suffix(".model.npz")


def _save(hardware: Hardware, training: Training, path: Path) -> Hardware:
    """Writes the model, and then the description that names it."""
    hardware = replace(hardware, model_file=str(_model_path(path)))
    training.model.save(hardware.model_file)
    write_atomically(path, as_toml(hardware).encode())
    return hardware


def _keep(hardware: Hardware, training: Training, reported: Reported) -> Path | None:
    path = calibrated_path(reported)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _save(hardware, training, path)
    except (OSError, InvalidInputError) as error:
        warn(f"later runs need --hardware, or a TILECAST_GPUS that can be written: {error}")
        return None
    return path
