"""Letting one tuned problem speak for others of nearly its sizes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from tilecast.filters import Scope
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import VECTOR_BYTES, Gemm, variant_of
from tilecast.kernels.operands import Problem
from tilecast.kernels.trial import Trial
from tilecast.offers import Offers
from tilecast.predictor.solution import PREDICTED, Solution

Bucket = tuple[object, ...]
# Up to the smallest tile, a size changes little but the bytes that are moved.
_FINE_SIZES_FROM = 16


def bucket_of(problem: Problem) -> Bucket:
    """Sizes up to 16,384 fall into 25 classes, and each further doubling adds two."""
    if not isinstance(problem, Gemm):
        # A layer's channels and window are fixed, while its batch and its images may vary.
        p, sizes = problem, map(_rounded_up, (problem.n, *problem.size))
        window = (p.filter, p.stride, p.padding, p.dilation, p.transposed)
        return (p.dtype, p.layout, p.direction, p.c, p.k, p.groups, *window, *sizes)
    variant = variant_of(problem)
    # Operands that must be read in narrow pieces have other candidates.
    is_aligned = min(variant.a_access_bytes, variant.b_access_bytes) == VECTOR_BYTES
    sizes = map(_rounded_up, (problem.m, problem.n, problem.k, problem.batch))
    return (problem.dtype, problem.layout, is_aligned, *sizes)


def _rounded_up(size: int) -> int:
    power = 1 << (size - 1).bit_length()
    between = power // 4 * 3
    return between if _FINE_SIZES_FROM < size <= between else power


def advised(
    pick: Solution, neighbour: Problem, timed: Sequence[Trial], offers: Offers, scope: Scope
) -> Solution:
    """The model's pick, unless the neighbour's measurements say that another beats it.

    A winner is not simply borrowed: a few more rows can cost it a whole wave. So each candidate's
    prediction for the exact sizes is scaled by how wrong the model was about it on the neighbour.
    """
    problem, errors = pick.problem, {}

    def applies(candidate: Candidate) -> bool:
        return offers.offers(problem, candidate) and scope.allows(candidate, problem)

    # The vendor's library is the exception, since it fits its kernel to the sizes itself.
    if timed and (winner := timed[0].candidate).family.uses_torch and applies(winner):
        return offers.solution(problem, winner, PREDICTED)
    for trial in timed:
        predicted_us = offers.solution(neighbour, trial.candidate, PREDICTED).predicted_us
        if trial.time_us and predicted_us:
            errors[trial.candidate] = trial.time_us / predicted_us
    if not (errors and pick.predicted_us):
        return pick
    best = pick
    best_us = pick.predicted_us * errors.get(pick.candidate, statistics.median(errors.values()))
    for candidate, error in errors.items():
        if applies(candidate):
            rival = offers.solution(problem, candidate, PREDICTED)
            if rival.predicted_us and rival.predicted_us * error < best_us:
                best, best_us = rival, rival.predicted_us * error
    return best
