"""Times the analytical model's leading candidates on many problems, to train a shipped model.

python -m benchmarks.sweep_leading OUT.csv.gz [--leading 80] [--seed 0] [--budget-s 200]

A model re-ranks only a shortlist, so this learns as much as a full sweep does in a fraction of
the time. The vendor's library is timed too, where PyTorch is installed.
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.tables import DATA, load
from tilecast import Candidate, Gemm, Selector, Timing, covering_problems
from tilecast.bench.failures import CandidateError, Failure
from tilecast.bench.race import Race
from tilecast.bench.runtime import Runtime
from tilecast.files.sweep_table import SweepTable
from tilecast.kernels.trial import Trial

_LEAST_FLOPS, _MOST_FLOPS = 2e6, 1.2e12


def layer_problems(seed: int, dtype: str = "bf16", layout: str = "NT") -> Iterator[Gemm]:
    """Random shapes of linear layers. None is a shape that the models are scored on."""
    rng, scored = random.Random(seed), {p._key[:3] for p in load(DATA / "gemm_h100.csv.gz")}

    def size(least: int, most: int, multiples: Sequence[int]) -> int:
        drawn = math.exp(rng.uniform(math.log(least), math.log(most)))
        multiple = rng.choice([each for each in multiples if each <= drawn])
        return round(drawn / multiple) * multiple

    while True:
        least_m = 8 if layout[0] == "T" else 1
        m = size(rng.choice((least_m, 8, 32)), 16384, (least_m, least_m, 16, 128, 1024))
        n, k = (size(rng.choice((128, 128, 768)), 32768, (16, 64, 128, 256, 1024)) for _ in "nk")
        if _LEAST_FLOPS <= 2 * m * n * k <= _MOST_FLOPS and (m, n, k) not in scored:
            yield Gemm(m, n, k, dtype, layout)


def timed(runtime: Runtime, problem: Gemm, candidates: Sequence[Candidate]) -> list[Trial]:
    """Each is checked first. A failure is printed, and left out."""
    sound = []
    builds = runtime.build(problem, candidates, to_test=True)
    with runtime.testbed(problem) as testbed:
        for candidate, built in builds.items():
            try:
                if isinstance(built, Failure):
                    raise CandidateError(built)
                testbed.check(candidate)
                sound.append(candidate)
            except CandidateError as error:
                print(f"{problem}: {candidate.id}: {error.failure.reason}", flush=True)
        race = Race(testbed.sample, sound, Timing())
        race.run()
    return race.trials()
