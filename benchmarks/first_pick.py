"""The model's first pick against a full search among all our GEMM kernels, on real layers.

python -m benchmarks.first_pick record FOLDER [--seconds 60] [--device cuda:0]
python -m benchmarks.first_pick score FOLDER [--model FILE] [--hardware calibrated.toml]

`record` needs a GPU, scores the shipped model, and writes three tables.

- search.csv.gz: every candidate on the decode and prefill shapes of `benchmarks.torch_layers`.
- afresh.csv.gz: the search's fastest and the model's picks, timed again by `cublaslt_speed.race`
  in CUDA graphs, so that no winner keeps the luck that made it win.
- training.csv.gz: the leading candidates on other layers, for as long as `--seconds` allows.

`score` needs only those tables. `--device cpu` is a trial of the script, on tiny shapes.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.cublaslt_speed import in_tilecast, race, tensors
from benchmarks.guided_quality import retime
from benchmarks.real_layers import training_problems
from benchmarks.sweep_leading import timed
from benchmarks.tables import load
from tilecast import Candidate, Gemm, Selector
from tilecast.formats.sweep_table import SweepTable
from tilecast.kernels.gemm.catalogue import families_for
from tilecast.kernels.trial import Status, Trial
from tilecast.predictor.measurements import fingerprint

# A retrained model picks otherwise, so more are timed afresh than today's model needs.
FASTEST_AFRESH, PICKS_AFRESH = 24, 8
# Training times the analytical model's leaders, and those of each family with and without split-K.
LEADING, LEADING_OF_A_KIND = 56, 4


def scored_problems() -> list[Gemm]:
    from benchmarks.torch_layers import cases

    return [Gemm(*case[1:], "bf16") for case in cases() if case.kind in ("decode", "prefill")]


def own(selector: Selector, problem: Gemm) -> list[Candidate]:
    """In the selector's order, without the vendor's library and the last resort."""
    families = {each for each in families_for(selector.hardware) if not each.last_resort}
    found = (each.candidate for each in selector.find_all_solutions(problem))
    return [each for each in found if each.family in families and not each.family.uses_torch]


def leading(ordered: list[Candidate]) -> list[Candidate]:
    kinds = defaultdict(list)
    for each in ordered:
        kinds[each.kernel, each.config.get("split_k", 1) > 1].append(each)
    others = (each for kind in kinds.values() for each in kind[:LEADING_OF_A_KIND])
    return list(dict.fromkeys([*ordered[:LEADING], *others]))


def afresh(selector: Selector, problem: Gemm, candidates: list[Candidate]) -> list[Trial]:
    if selector.hardware.is_cpu:
        times = dict(zip(candidates, retime(selector, problem, candidates), strict=True))
    else:
        given = tensors(problem)
        times = race({c: in_tilecast(selector, problem, given, c) for c in candidates}, given["b"])
    return [Trial(candidate, Status.TIMED, us, 1) for candidate, us in times.items()]


def record(folder: Path, device: str, seconds: float, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "search.csv.gz").exists():
        raise SystemExit(f"{folder} has a search already; give another folder")
    started, selector = time.monotonic(), Selector.for_device(device, store=False)
    hardware, tuner = selector.hardware, selector.engine.tuner
    shipped, analytical = Selector(hardware), Selector(hardware, model="none")
    runtime, provenance = tuner.runtime, tuner.records.provenance

    def table(name: str, **changes: str) -> SweepTable:
        path = folder / f"{name}.csv.gz"
        return SweepTable(path, families_for(hardware), provenance._replace(**changes))

    def sized(p: Gemm) -> Gemm:
        return Gemm(p.m % 61 + 1, p.n // 128, p.k // 128, p.dtype) if hardware.is_cpu else p

    def say(what: str) -> None:
        print(f"{time.monotonic() - started:4.0f} s: {what}", flush=True)

    search, finalists = table("search"), {}
    for problem in map(sized, scored_problems()):
        ordered = own(shipped, problem)
        search.add(problem, trials := timed(runtime, problem, ordered))
        fastest = [each.candidate for each in sorted(trials, key=lambda each: each.time_us)]
        picks = [each for each in ordered[:PICKS_AFRESH] if each in fastest]
        finalists[problem] = list(dict.fromkeys([*fastest[:FASTEST_AFRESH], *picks]))
        say(f"searched {len(trials)} of {len(ordered)} on {problem}")

    again = table("afresh", timing="CUDA graphs, cold cache")
    for problem, candidates in finalists.items():
        again.add(problem, afresh(selector, problem, candidates))
    say("timed the finalists afresh")
    score(folder, shipped)

    # This comes last, so that the score is safe if the run is cut short.
    training, done, deadline = table("training"), set(), time.monotonic() + seconds
    for problem in map(sized, training_problems(seed)):
        if time.monotonic() > deadline:
            break
        if problem not in done:
            training.add(problem, timed(runtime, problem, leading(own(analytical, problem))))
            done.add(problem)
    say(f"timed the leaders of {len(done)} problems to train on")


def score(folder: Path, selector: Selector) -> None:
    search, again = (load(folder / f"{name}.csv.gz") for name in ("search", "afresh"))
    rows, unretimed = defaultdict(list), 0
    for problem, times in search.items():
        winner, fresh = min(times, key=times.get), again[problem]
        picks = [each for each in own(selector, problem) if each in times][:5]
        guided = min(picks, key=times.get)
        for name, pick in (("first pick", picks[0]), ("best of 5", guided)):
            # One that was not timed afresh is set against the winner's lucky time.
            clock = fresh if pick in fresh else times
            rows[f"{name}, afresh"].append(clock[winner] / clock[pick])
            rows[f"{name}, by the search's times"].append(times[winner] / times[pick])
        unretimed += picks[0] not in fresh
        if (speed := rows["first pick, afresh"][-1]) < 0.93:
            print(f"{problem}: {speed:.3f} with {picks[0].id}, where {winner.id} won")
    seen = sum(fingerprint(problem) in selector.model.trained_on for problem in search)
    print(f"{len(search)} shapes, of which {selector.model.id} was trained on {seen}")
    print(f"{unretimed} first picks were not timed afresh")
    for name, speeds in rows.items():
        mean = statistics.geometric_mean(speeds)
        print(f"{name}: {mean:.4f}, and {min(speeds):.3f} at worst", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("record", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seconds", type=float, default=60, help="For the table to train on.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hardware", default="h100", help="Where the tables were recorded.")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    if arguments.step == "record":
        record(arguments.folder, arguments.device, arguments.seconds, arguments.seed)
    else:
        score(arguments.folder, Selector(arguments.hardware, model=arguments.model))


if __name__ == "__main__":
    main()
