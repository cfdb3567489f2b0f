"""From predicted times to the best few, and to an answer. The C core repeats each of these.

Times are positive float32, and infinite where a candidate does not apply. Ties go to the earlier.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.kernels.candidate import Candidate
from tilecast.predictor.network import Floats
from tilecast.predictor.ranker import PREDICTED, Solution, Solutions

try:
    from tilecast.predictor import _core as core
except ImportError:
    core = None  # type: ignore[assignment]
# As in `_core.c`. A core that was built from other sources, in a checkout, is not used.
_INTERFACE = 6
if getattr(core, "INTERFACE", None) != _INTERFACE:
    core = None  # type: ignore[assignment]

__all__ = ["FIRST_PICKS", "Answers", "Rows", "behind", "core", "fastest", "spread_twins"]

Rows = NDArray[np.int64]
# A lookup of up to this many takes them from a shortlist, and need not predict the others.
FIRST_PICKS = 8
_SLOTS = tuple(getattr(Solution, field.name) for field in fields(Solution))


def fastest(times: Floats, k: int) -> Rows:
    """The places of up to `k` finite times, least first."""
    if core:
        return core.fastest(times, k)
    order = np.argsort(times, kind="stable")[:k]
    finite: Rows = order[np.isfinite(times[order])]
    return finite


def behind(times: Floats, shortlist: Rows) -> Floats:
    """The times, with all but the shortlist's first picks raised to come after those."""
    first = shortlist[fastest(times[shortlist], FIRST_PICKS)]
    raised = np.maximum(times, np.nextafter(times[first].max(initial=0), np.inf))
    raised[first] = times[first]
    return raised


def spread_twins(times: Floats, twins: Rows, factors: Floats, k: int) -> None:
    """Multiplies each time, in place, by the factor for how many of its twins are faster.

    Twins share a number, which is below the count of times. The factors rise, and the last serves
    for any more twins. A time that cannot be among the best `k` may be left as it is.
    """
    if core:
        return core.spread_twins(times, twins, factors, k)
    grouped = np.lexsort((times, twins))
    better = np.arange(len(times)) - np.searchsorted(twins[grouped], twins[grouped])
    times[grouped] *= factors[np.minimum(better, len(factors) - 1)]
    return None


class Answers:
    """Makes `Solutions` of a list of candidates, which in Python takes as long as scoring 500."""

    def __init__(self, candidates: Sequence[Candidate], shared_bytes: Sequence[int]) -> None:
        self._candidates, self._shared_bytes = tuple(candidates), tuple(shared_bytes)
        parts = (self._candidates, self._shared_bytes, PREDICTED, Solutions, Solution, _SLOTS)
        self.compiled = core.Answers(*parts) if core else None
        self.top = self.compiled.top if self.compiled else self._top

    def _top(self, problem: Any, k: int, estimates: Floats, rows: Rows | None, /) -> Solutions:
        """The best `k` of the `rows`, or of all. `estimates` are times, or those and deviations."""
        times, deviations = estimates if estimates.ndim == 2 else (estimates, None)
        best = fastest(times, k)
        chosen = (best if rows is None else rows[best]).tolist()
        spreads = [None] * len(best) if deviations is None else deviations[best].tolist()
        candidates, shared_bytes = self._candidates, self._shared_bytes
        return Solutions(
            Solution(candidates[row], problem, PREDICTED, us, shared_bytes[row], None, deviation)
            for row, us, deviation in zip(chosen, times[best].tolist(), spreads, strict=True)
        )
