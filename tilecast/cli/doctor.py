"""The command that checks the runtime, the kernels and the model on the present device."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from tilecast import Filters, InvalidInputError, Selector
from tilecast.cli import documents, options
from tilecast.cli.output import emit, joined, table, working
from tilecast.engine.results import TuneResult
from tilecast.hardware_models.errors import TilecastError
from tilecast.hardware_models.hardware import Hardware
from tilecast.hardware_models.paths import user_path
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import library_families
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.library import LibraryFamily
from tilecast.kernels.trial import FAILURES

if TYPE_CHECKING:
    from tilecast.formats.sweep_table import SweepTable

_GPU_SHAPES = (
    (16, 4096, 4096),
    (128, 8192, 2048),
    (512, 1024, 8192),
    (1024, 4096, 1024),
    (4096, 4096, 4096),
)
_CPU_SHAPES = ((8, 1024, 1024), (256, 256, 256), (512, 128, 1024))
# The model's check times its top picks, and this many more from further down its order.
_TOP, _SPREAD = 8, 8
# Two timings of one kernel should agree within this share.
_MOST_DRIFT = 0.1
# The efficiency that a sound model reaches with its first pick, and with its first five.
_LEAST_AT_1, _LEAST_AT_5 = 0.8, 0.9


class Check(NamedTuple):
    name: str
    # "passed", "failed", or "doubtful" where tuning works but less well than it should.
    verdict: str
    detail: str


def doctor(
    device: options.Device = "auto",
    hardware: options.Override = None,
    model: options.ModelFile = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="TABLE", help="Keep the sweep's times.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check the runtime, every kernel family and the model on this machine's device."""

    from tilecast.formats.sweep_table import SweepTable

    checks, filters = [], Filters(naive_last=False)
    with (
        working("Checking") as show,
        Selector.for_device(
            device, False, (), hardware=hardware, model=model, filters=filters, isolate=True
        ) as selector,
    ):
        tuner, times = selector.engine.tuner, None
        if not tuner.runtime.is_real:
            raise InvalidInputError("a replayed device has nothing to check; give a real one")
        if output is not None:
            path = user_path(output, "the output")
            times = SweepTable(path, selector.engine.candidates.families, tuner.records.provenance)
        for check in examine(selector, times):
            checks.append(check)
            show(f"{check.name}: {check.verdict}")
    document = {
        "hardware": documents.summary(selector.hardware),
        "model": documents.model_id(selector),
        "passed": all(check.verdict != "failed" for check in checks),
        "checks": [check._asdict() for check in checks],
        "libraries": [_library(family, selector.hardware) for family in library_families()],
    }
    emit(document, _text, as_json)
    if failed := [check.name for check in checks if check.verdict == "failed"]:
        raise TilecastError(
            f"{len(failed)} of {len(checks)} checks failed, the first on {failed[0]}"
        )


def _text(document: documents.Document) -> str:
    hardware, rows = document["hardware"], [list(each.values()) for each in document["checks"]]
    heading = "{product} ({architecture}), {compute_units} compute units".format(**hardware)
    libraries = [list(each.values()) for each in document["libraries"]]
    return joined(
        heading,
        table(["check", "verdict", "detail"], *rows),
        table(["library", "version", "absent, because"], *libraries),
    )


def _library(family: LibraryFamily, hardware: Hardware) -> documents.Document:
    """A vendor's library: its version if its kernels are candidates, and otherwise why not."""
    if family.vendor == hardware.vendor:
        reason = family.why_absent()
    else:
        reason = f"it runs only on {family.vendor.upper()}'s GPUs"
    return {"name": family.name, "version": None if reason else family.version, "absent": reason}


def checked_problems() -> list[Contraction]:
    """Between them, these reach every family of every operation."""
    from tilecast.kernels.conv.problem import Conv
    from tilecast.kernels.grouped.problem import GroupedGemm

    return [
        # Every dtype and layout, with edges, a batch, both scales, and a K that is worth splitting.
        Gemm(200, 264, 2048, "bf16", "NT"),
        Gemm(133, 77, 301, "fp16", "NN", alpha=0.5, beta=2.0),
        Gemm(96, 160, 512, "fp32", "TN", batch=3),
        Gemm(160, 96, 256, "tf32", "TT", alpha=-1.5),
        # A device has at most one of these encodings.
        Gemm(72, 144, 2048, "fp8_e4m3", "NT"),
        Gemm(72, 144, 2048, "fp8_e4m3fnuz", "NT"),
        Gemm(24, 144, 512, "bf16", "NT", epilogue=("bias", "gelu")),
        Conv(2, 16, (14, 12), 32, 3, padding=1, layout="NCHW", dtype="fp32"),
        Conv(2, 16, (14, 12), 32, 3, padding=1, direction="backward_data", dtype="fp32"),
        Conv(2, 16, (14, 12), 32, 3, direction="backward_weights", layout="NHWC", dtype="fp16"),
        GroupedGemm(40, 128, 256, 8, 2, "bf16"),
        GroupedGemm(40, 256, 128, 8, 2, "fp16", product="down"),
        GroupedGemm(40, 256, 256, 8, 2, "fp8_e4m3", scaling="block128"),
    ]


def examine(selector: Selector, sweep: SweepTable | None = None) -> Iterator[Check]:
    """Runs the checks, on a selector with no stored results. The model's check adds to `sweep`."""
    yield (runtime := _attempt("runtime", lambda: _runtime(selector)))
    if runtime.verdict == "failed":
        return
    for problem in checked_problems():
        if selector.hardware.dtype_refusal(problem.dtype or ""):
            continue
        try:
            by_kernel = _chosen(selector, problem)
            # One batch compiles on every core, where each family's check would use one or two.
            every = [each for chosen in by_kernel.values() for each in chosen]
            selector.engine.tuner.runtime.build(problem, every, to_test=True)
        except TilecastError as error:
            yield Check(f"preparing {problem}", "failed", str(error))
            continue
        for kernel, chosen in by_kernel.items():
            yield _attempt(f"{kernel} on {problem}", partial(_family, selector, problem, chosen))
    if selector.hardware.speeds:
        yield _attempt("model", lambda: _model(selector, sweep))


def _chosen(selector: Selector, problem: Contraction) -> dict[str, list[Candidate]]:
    """The candidates to check of each family: its first, and its first that splits K."""
    chosen: dict[str, list[Candidate]] = {}
    for each in (solution.candidate for solution in selector.find_all_solutions(problem)):
        if not isinstance(each.family, LibraryFamily):
            taken = chosen.setdefault(each.kernel, [each])
            if _splits(each) and not _splits(taken[-1]):
                taken.append(each)
    # A library may refuse any kernel but one that it has named itself.
    offers = selector.engine.candidates
    for library in (each for each in offers.options.libraries if each.operation == problem.op):
        answers = selector.engine.tuner.runtime.ask(library, "heuristic", problem)
        if offered := [each for each in answers if offers.offers(problem, each)]:
            chosen[library.name] = offered[:1]
    return chosen


def _splits(candidate: Candidate) -> bool:
    return bool(candidate.config.get("split_k", 1) > 1)


def _attempt(name: str, check: Callable[[], tuple[str, str]]) -> Check:
    try:
        return Check(name, *check())
    except TilecastError as error:
        return Check(name, "failed", str(error))


def _runtime(selector: Selector) -> tuple[str, str]:
    """Checks that a kernel compiles and launches, and that two timings of it agree."""
    problem, setup = Gemm(*_shapes(selector)[1]), selector.engine.tuner.runtime.setup
    ranked = selector.find_all_solutions(problem)
    pick = next(each for each in ranked if not isinstance(each.candidate.family, LibraryFamily))
    results = [selector.tune(problem, only=[pick.id], refresh=True) for _ in range(2)]
    if (times := [each.winner.time_us or 0 for each in results]).count(0):
        return "failed", f"nothing was timed: {results[-1].incomplete}"
    detail = f"{setup.compiler}; {setup.timing}; {times[0]:.1f} us, and then {times[1]:.1f}"
    if any(each.busy for each in results):
        return "doubtful", f"{detail}; other work is using the GPU"
    return "passed" if max(times) <= (1 + _MOST_DRIFT) * min(times) else "doubtful", detail


def _family(selector: Selector, problem: Contraction, chosen: list[Candidate]) -> tuple[str, str]:
    """Checks a family's output against the device's reference, and against float64 on the host."""
    from tilecast.kernels.reference import expected_outputs, sample_operands

    trials = selector.tune(problem, mode="full", only=chosen, refresh=True).trials
    if failed := [trial for trial in trials if trial.status in FAILURES]:
        return "failed", f"{failed[0].id}: {failed[0].reason}"
    operands = sample_operands(problem, seed=1)
    expected = expected_outputs(chosen[0].family, problem, operands)["c"]
    for candidate in chosen:
        given: dict[str, Any] = {
            problem.operands[name].keyword or name: array.copy() for name, array in operands.items()
        }
        got = selector.run(problem, **given, only=candidate)
        if wrong := problem.error_bound(candidate.family.tolerance).count_wrong(got, expected):
            return "failed", f"{candidate.id}: {wrong:,} elements differ from float64 on the host"
    return "passed", f"every element is right; candidates checked: {len(chosen)}"


def _model(selector: Selector, sweep: SweepTable | None) -> tuple[str, str]:
    """Checks the model by timing its top picks against a sample from all down its order."""
    first, fifth, errors = [], [], list[float]()
    model = Selector(selector.hardware, model=selector.model)
    for shape in _shapes(selector):
        ranked = [
            each for each in model.find_all_solutions(Gemm(*shape)) if each.source == "predicted"
        ]
        rest = ranked[_TOP:]
        entrants = [*ranked[:_TOP], *rest[:: max(len(rest) // _SPREAD, 1)]]
        result = selector.tune(
            Gemm(*shape), mode="full", only=[e.id for e in entrants], refresh=True
        )
        if sweep and not result.busy:
            sweep.add(result.winner.problem, result.trials)
        times, best_us = _times(result), result.winner.time_us or 0
        picks = [
            (each.predicted_us or 0, times[each.candidate])
            for each in entrants
            if each.candidate in times
        ]
        if not picks:
            return "failed", f"nothing was timed: {result.incomplete}"
        first.append(best_us / picks[0][1])
        fifth.append(best_us / min(measured for _, measured in picks[:5]))
        errors += (abs(predicted / measured - 1) for predicted, measured in picks[:_TOP])
    at_1, at_5 = map(statistics.geometric_mean, (first, fifth))
    detail = (
        f"{len(first)} shapes, against the best of about {_TOP + _SPREAD} candidates: efficiency "
        f"{at_1:.3f} at 1 and {at_5:.3f} at 5; median time error {statistics.median(errors):.0%}"
    )
    remedy = "sweep and train a model"
    if not selector.hardware.is_cpu:
        remedy = "run `tilecast calibrate -o FILE.toml`"
    if at_1 < _LEAST_AT_1 or at_5 < _LEAST_AT_5:
        return "doubtful", f"{detail}; {remedy}"
    return "passed", detail


def _times(result: TuneResult) -> dict[Candidate, float]:
    return {trial.candidate: trial.time_us for trial in result.trials if trial.time_us}


def _shapes(selector: Selector) -> tuple[tuple[int, int, int], ...]:
    return _CPU_SHAPES if selector.hardware.is_cpu else _GPU_SHAPES
