"""The GEMM problem."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.dtypes import DTYPES, Dtype, dtype_name

LAYOUTS = ("NN", "NT", "TN", "TT")
# No device holds an operand this large, and the model's arithmetic is safe up to it.
MAX_ELEMENTS = 2**40
VECTOR_BYTES = 16
_FLOAT32_MAX = 3.4e38


class Variant(NamedTuple):
    """All that a compiler is told about a problem: problems of one variant share binaries.

    An alignment is the most elements that one access along that size can move. It is 1 for
    a size along which no operand is contiguous.
    """

    dtype: str
    layout: str
    align_m: int
    align_n: int
    align_k: int
    reads_c: bool

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def is_scaled(self) -> bool:
        return DTYPES[self.dtype].output is not None

    @property
    def output_dtype(self) -> str:
        return DTYPES[self.dtype].output or self.dtype

    @property
    def output_itemsize(self) -> int:
        return DTYPES[self.output_dtype].itemsize

    @property
    def a_transposed(self) -> bool:
        return self.layout[0] == "T"

    @property
    def b_transposed(self) -> bool:
        return self.layout[1] == "T"

    @property
    def a_access_bytes(self) -> int:
        return (self.align_m if self.a_transposed else self.align_k) * self.itemsize

    @property
    def b_access_bytes(self) -> int:
        return (self.align_k if self.b_transposed else self.align_n) * self.itemsize


@dataclass(frozen=True, init=False)
class Gemm:
    """Row-major `C[M,N] = alpha * A[M,K] @ B[K,N] + beta * C`, `batch` times over.

    The letters of `layout` are for A and B, and T means stored transposed: the default,
    `NT`, stores B as `[N,K]`, like a linear layer's weight. With no `dtype`, the device's
    default applies: bf16 on a GPU and fp32 on the CPU. With an fp8 `dtype`, C is bf16, and each
    row of A and each column of B has a scale.
    """

    m: int
    n: int
    k: int
    dtype: str | None
    layout: str
    batch: int
    alpha: float
    beta: float
    # On each instance, and no field.
    _key: ClassVar[tuple[Any, ...]]

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: object = None,
        layout: str = "NT",
        batch: int = 1,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        # Callers build one for each lookup, so the usual case makes no call.
        plain = type(m) is type(n) is type(k) is type(batch) is int
        if not (plain and m > 0 and n > 0 and k > 0 and batch > 0):
            m, n, k, batch = _size("M", m), _size("N", n), _size("K", k), _size("batch", batch)
        most = MAX_ELEMENTS // batch
        if m * k > most or k * n > most or m * n > most:
            raise InvalidInputError(
                "these sizes give an operand of over 2^40 elements, which no device holds; "
                "check M, N, K and batch"
            )
        if dtype is not None and not (type(dtype) is str and dtype in DTYPES):
            dtype = dtype_name(dtype)
        if layout not in LAYOUTS:
            layout = _layout(layout)
        if not (type(alpha) is type(beta) is float and alpha == 1.0 and beta == 0.0):
            alpha, beta = _scale("alpha", alpha), _scale("beta", beta)
        own = self.__dict__
        own["m"], own["n"], own["k"] = m, n, k
        own["dtype"], own["layout"], own["batch"] = dtype, layout, batch
        own["alpha"], own["beta"] = alpha, beta
        # What caches are keyed by: a tuple hashes and compares without running Python code.
        own["_key"] = (m, n, k, dtype, layout, batch, alpha, beta)

    @classmethod
    def from_contraction(
        cls,
        a_free: Iterable[int] = (),
        b_free: Iterable[int] = (),
        summed: Iterable[int] = (),
        batch: Iterable[int] = (),
        **options: Any,
    ) -> Gemm:
        """A tensor contraction as a GEMM: each group of extents is multiplied out."""
        m, n, k, entries = (
            math.prod(_size("an extent", extent) for extent in group)
            for group in (a_free, b_free, summed, batch)
        )
        return cls(m, n, k, batch=entries, **options)

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.dtype, self.layout]
        for name, default in (("batch", 1), ("alpha", 1), ("beta", 0)):
            if getattr(self, name) != default:
                words.append(f"{name}={getattr(self, name)}")
        return " ".join(filter(None, words))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise InvalidInputError(f"{name} is {value!r}; give a whole number of 1 or more")
    return int(value)


def _layout(layout: object) -> str:
    name = str(layout).strip().upper()
    if name not in LAYOUTS:
        raise InvalidInputError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    return name


def _scale(name: str, value: Any) -> float:
    # A huge int cannot become a float, and numpy's narrow floats cannot hold the limit.
    number = value if isinstance(value, int) or not isinstance(value, Real) else float(value)
    if not (isinstance(number, int | float) and abs(number) < _FLOAT32_MAX):
        raise InvalidInputError(f"{name} is {value!r}; give a finite number that fits fp32")
    return float(value)


def with_dtype(problem: Gemm, default: str) -> Gemm:
    """The problem with its dtype settled. Every layer below the selector expects that."""
    if problem.dtype:
        return problem
    p = problem
    return Gemm(p.m, p.n, p.k, default, p.layout, p.batch, p.alpha, p.beta)


def variant_of(problem: Gemm) -> Variant:
    dtype, layout = problem.dtype, problem.layout
    assert dtype, "the selector settles the dtype"
    widest = VECTOR_BYTES // DTYPES[dtype].itemsize
    return Variant(
        dtype,
        layout,
        math.gcd(problem.m, widest) if layout[0] == "T" else 1,
        math.gcd(problem.n, widest),
        math.gcd(problem.k, widest) if layout != "TN" else 1,
        problem.beta != 0,
    )


def operand_shapes(problem: Gemm) -> dict[str, tuple[int, int, int]]:
    """Each operand's shape as it is stored, batch first."""
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    return {
        "a": (batch, k, m) if problem.layout[0] == "T" else (batch, m, k),
        "b": (batch, n, k) if problem.layout[1] == "T" else (batch, k, n),
        "c": (batch, m, n),
    }


def scale_shapes(problem: Gemm) -> dict[str, tuple[int, int]]:
    """An fp8 product has an fp32 scale for each row of A and each column of B."""
    if not variant_of(problem).is_scaled:
        return {}
    return {"scale_a": (problem.batch, problem.m), "scale_b": (problem.batch, problem.n)}


def element_of(problem: Gemm, operand: str) -> Dtype:
    """The type of `a`, `b`, `c`, `scale_a` or `scale_b`."""
    variant = variant_of(problem)
    names = {"a": variant.dtype, "b": variant.dtype, "c": variant.output_dtype}
    return DTYPES[names.get(operand, "fp32")]


def operand_sizes(problem: Gemm) -> dict[str, int]:
    return {name: math.prod(shape) for name, shape in operand_shapes(problem).items()}


def operand_strides(problem: Gemm) -> tuple[int, int, int, int]:
    """In elements: A along M, A along K, B along N and B along K."""
    a = (1, problem.m) if problem.layout[0] == "T" else (problem.k, 1)
    b = (problem.k, 1) if problem.layout[1] == "T" else (1, problem.n)
    return (*a, *b)
