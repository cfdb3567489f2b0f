"""A lookup that corrects only a shortlist of a recorded model's best. The C core repeats it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tilecast.predictor import selection
from tilecast.predictor.correction import Corrections
from tilecast.predictor.network import Floats
from tilecast.predictor.program import Program
from tilecast.predictor.ranker import Solutions
from tilecast.predictor.selection import Answers, Rows, fastest


class Shortlist:
    """`times` chooses `length` candidates, one network the `finalists`, and all networks the order.

    `inputs` gives what the corrections take. Both programs take the same sizes.
    """

    def __init__(
        self,
        times: Program,
        inputs: Program,
        corrections: Corrections,
        answers: Answers,
        length: int,
        finalists: int,
    ) -> None:
        self._times, self._inputs, self._corrections = times, inputs, corrections
        self._answers, self._length, self._finalists = answers, length, finalists
        parts = (times.compiled, inputs.compiled, corrections.compiled, answers.compiled)
        core = selection.core
        self.top = partial(core.shortlist_top, *parts, length, finalists) if core else self._top

    def finalists(self, sizes: tuple[Any, ...]) -> Rows:
        rows, estimates = self._estimates(sizes)
        found: Rows = rows[np.isfinite(estimates[0])]
        return found

    def _top(self, problem: Any, k: int, sizes: tuple[Any, ...], /) -> Solutions:
        rows, estimates = self._estimates(sizes)
        return self._answers.top(problem, k, estimates, rows)

    def _estimates(self, sizes: tuple[Any, ...]) -> tuple[Rows, Floats]:
        rows = fastest(self._times.run(sizes, None, None), self._length)
        inputs = self._inputs.run(sizes, rows, None)
        return rows, self._corrections.apply(inputs, rows, self._finalists)
