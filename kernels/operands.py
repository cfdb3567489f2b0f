"""What a device needs to know of any problem: its operands `a`, `b` and `c`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tilecast.kernels import gemm
from tilecast.kernels.dtypes import DTYPES, Dtype
from tilecast.kernels.gemm import Gemm

# A GEMM's lookup starts sooner for not importing convolutions.
if TYPE_CHECKING:
    from tilecast.kernels.conv.problem import Conv

    Problem: TypeAlias = Gemm | Conv
else:
    Problem = Any


OPERATIONS = ("gemm", "conv")


def operation_of(problem: Problem) -> str:
    return "gemm" if isinstance(problem, Gemm) else "conv"


def direction_of(problem: Problem) -> str | None:
    return None if isinstance(problem, Gemm) else problem.direction


def with_dtype(problem: Problem, default: str) -> Problem:
    """The problem with its dtype settled. Every layer below the selector expects that."""
    if isinstance(problem, Gemm):
        return gemm.with_dtype(problem, default)
    return problem.with_dtype(default)


def without_alpha(problem: Problem) -> Problem:
    """As a table has it: alpha costs a kernel nothing."""
    return replace(problem, alpha=1.0) if isinstance(problem, Gemm) else problem


def public_names(problem: Problem) -> dict[str, str]:
    """What the user calls each operand."""
    if isinstance(problem, Gemm):
        return {name: name for name in "abc"}
    return dict(zip("abc", problem.roles, strict=True))


def operand_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    if isinstance(problem, Gemm):
        return {**gemm.operand_shapes(problem)}
    shapes = problem.shapes
    return {name: shapes[role] for name, role in public_names(problem).items()}


def scale_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    return {**gemm.scale_shapes(problem)} if isinstance(problem, Gemm) else {}


def operand_sizes(problem: Problem) -> dict[str, int]:
    return {name: math.prod(shape) for name, shape in operand_shapes(problem).items()}


def element_of(problem: Problem, operand: str) -> Dtype:
    if isinstance(problem, Gemm):
        return gemm.element_of(problem, operand)
    return DTYPES[str(problem.dtype)]
