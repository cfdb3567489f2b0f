"""How many samples each candidate is to have. These see only numbers.

A strategy yields the count that each should reach, and is resumed once they have been taken.
`samples` is live: a candidate that fails or is cut off leaves it.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilecast.bench.timing import Timing
from tilecast.kernels.candidate import Candidate

Samples = Mapping[Candidate, Sequence[float]]
Counts = dict[Candidate, int]

# The quick protocol's launches after its first, which is discarded.
_QUICK_SAMPLES = 7
_FIRST_SAMPLES = 2


class _Round(NamedTuple):
    repeats: int
    # Who takes part: the `most` whose fastest sample is `within` this factor of the leader's
    # time, and however many are `surely` this close.
    within: float
    most: int
    surely: float


_ROUNDS = (_Round(3, 1.5, 100, 1.15), _Round(6, 1.15, 24, 1.02))


def rounds(timing: Timing, samples: Samples) -> Iterator[Counts]:
    if timing.strategy == "contenders":
        yield dict.fromkeys(samples, _FIRST_SAMPLES)
        for round_ in _ROUNDS:
            yield {c: len(samples[c]) + round_.repeats for c in _contenders(samples, round_)}
    elif timing.strategy == "stable":
        for count in range(timing.window, timing.max_runs + 1):
            if unsettled := [c for c in samples if not is_stable(timing, samples[c])]:
                yield dict.fromkeys(unsettled, count)
    else:
        yield dict.fromkeys(samples, planned_samples(timing))


def planned_samples(timing: Timing) -> int:
    most = _FIRST_SAMPLES + sum(round_.repeats for round_ in _ROUNDS)
    counts = {"fixed": timing.runs, "stable": timing.max_runs, "quick": _QUICK_SAMPLES}
    return counts.get(timing.strategy, most)


def is_stable(timing: Timing, taken: Sequence[float]) -> bool:
    if len(last := taken[-timing.window :]) < timing.window:
        return False
    return statistics.pstdev(last) / statistics.fmean(last) < timing.threshold


def _contenders(samples: Samples, round_: _Round) -> list[Candidate]:
    timed = {candidate: taken for candidate, taken in samples.items() if taken}
    leader = min(map(statistics.median, timed.values()), default=0.0)
    # Noise only ever adds time, so one slow sample must not put a candidate out.
    fastest = {candidate: min(taken) for candidate, taken in timed.items()}
    return [
        candidate
        for place, candidate in enumerate(sorted(timed, key=fastest.__getitem__))
        if fastest[candidate] <= leader * (round_.within if place < round_.most else round_.surely)
    ]
