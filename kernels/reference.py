"""The right answer, and how far from it a right kernel may be."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.family import Leeway
from tilecast.kernels.gemm import Gemm, variant_of
from tilecast.kernels.operands import Problem, element_of

Array = NDArray[Any]

_FP32_ROUNDING = 2.0**-24
# The spread of a product of two values drawn uniformly from [-1, 1).
_PRODUCT_DEVIATION = 1 / 3
# No element of any output that fits a device strays this far by chance.
_DEVIATIONS = 8
# Values below fp16's smallest normal one are stored with a fixed error, not a relative one.
_SMALLEST_STEP = {"fp16": 2.0**-24}


class Tolerance(NamedTuple):
    absolute: float
    relative: float
    largest: float

    def count_wrong(self, got: Array, expected: Array) -> int:
        """NaN is always wrong. Overflow is right where the true value overflows too."""
        got = np.clip(got.astype(np.float64), -self.largest, self.largest)
        expected = np.clip(expected, -self.largest, self.largest)
        right = np.abs(got - expected) <= self.absolute + self.relative * np.abs(expected)
        return int(right.size - np.count_nonzero(right))


def tolerance_for(problem: Problem, allowed: float | Leeway = 1.0) -> Tolerance:
    """For operands drawn uniformly from [-1, 1)."""
    factor, leeway = (1.0, allowed) if isinstance(allowed, Leeway) else (allowed, Leeway())
    name, terms = str(problem.dtype), problem.k if isinstance(problem, Gemm) else problem.terms
    dtype, output = DTYPES[name], element_of(problem, "c")
    typical_sum = abs(problem.alpha) * _PRODUCT_DEVIATION * math.sqrt(terms)
    # Rounded additions err like a random walk. Matrix units truncate theirs, once for each
    # eight products or more, and those errors all lean one way.
    additions = _FP32_ROUNDING * (2 + math.sqrt(terms) + terms / 8)
    on_the_way = leeway.additions * additions + leeway.roundings * dtype.rounding
    # However long the sum, a kernel that leaves it out must fail.
    absolute = typical_sum * min(_DEVIATIONS * (on_the_way + dtype.truncation), 0.5)
    absolute += 4 * _FP32_ROUNDING * abs(problem.beta) + _SMALLEST_STEP.get(name, 2.0**-126)
    return Tolerance(factor * absolute, factor * 2 * output.rounding, output.largest)


def logical_operands(problem: Gemm, a: Array, b: Array) -> tuple[Array, Array]:
    """Views of the stored operands as `[batch, M, K]` and `[batch, K, N]`."""
    variant = variant_of(problem)
    return (
        a.swapaxes(-1, -2) if variant.a_transposed else a,
        b.swapaxes(-1, -2) if variant.b_transposed else b,
    )


def with_scales(
    problem: Problem, a: Array, b: Array, c: Array, **scales: Array
) -> tuple[Array, Array, Array]:
    """The operands as they are stored, with any scales multiplied in."""
    if scales and isinstance(problem, Gemm):
        a, b = a.astype(np.float64), b.astype(np.float64)
        left, right = logical_operands(problem, a, b)
        left *= scales["scale_a"][:, :, None]
        right *= scales["scale_b"][:, None, :]
    return a, b, c


def reference_result(problem: Problem, a: Array, b: Array, c: Array) -> Array:
    if not isinstance(problem, Gemm):
        from tilecast.kernels.conv.reference import conv_reference

        return np.asarray(conv_reference(problem, a, b))
    left, right = logical_operands(problem, np.asarray(a, np.float64), np.asarray(b, np.float64))
    result: Array = problem.alpha * (left @ right)
    if problem.beta:
        result += problem.beta * np.asarray(c, np.float64)
    return result
