"""The GEMM problem."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.contraction import FP32_ROUNDING, Contraction, ErrorBound, Noise
from tilecast.kernels.dtypes import DTYPES, default_output, default_scaling, dtype_name
from tilecast.kernels.family import Family, Tolerance
from tilecast.kernels.gemm.variant import VECTOR_BYTES, Variant
from tilecast.kernels.problem import MAX_ELEMENTS, Array, Operand, size_class

if TYPE_CHECKING:
    from tilecast.kernels.launch import Launch

__all__ = ["EXTRAS", "LAYOUTS", "OPTIONS", "VECTOR_BYTES", "Gemm", "Variant", "operand_strides"]

LAYOUTS = ("NN", "NT", "TN", "TT")
# The keyword fields. Keys, text and JSON leave each one out at its default.
OPTIONS = ("dtype_b", "out_dtype", "scaling", "epilogue", "lda", "ldb", "ldc")
# What a family is offered only if its `takes` names it.
EXTRAS = (*OPTIONS, "int8", "fp4_e2m1")
# The epilogue's steps that bring an operand for which no library has a place. `takes` names these
# too.
OPERAND_STEPS = ("swiglu_pair", "residual")
_ALWAYS_SHOWN = ("m", "n", "k", "dtype", "layout", "batch", "alpha", "beta")
_UNPACKED_DTYPES = frozenset(name for name, each in DTYPES.items() if each.packing == 1)
# The columns of B and the length of K that share one scale.
_SCALE_BLOCKS = {"block128": (128, 128), "mx32": (1, 32)}
_FLOAT32_MAX = 3.4e38
_KEY = re.compile(
    r"gemm (\d+)x(\d+)x(\d+) (?P<dtype>\w+) (?P<layout>\w+) batch=(?P<batch>\d+) "
    r"alpha=(?P<alpha>\S+) beta=(?P<beta>\S+)((?: \w+=\S+)*)"
)


class _Options(TypedDict, total=False):
    """`Gemm`'s keywords. Naming them in its signature would slow every call that gives none."""

    dtype_b: object
    out_dtype: object
    scaling: str | None
    epilogue: Iterable[str] | None
    lda: int | None
    ldb: int | None
    ldc: int | None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Gemm(Contraction):
    """Row-major `C[M,N] = activation(alpha * A[M,K] @ B[K,N] + beta * C + bias)`, `batch` times.

    The letters of `layout` are for A and B, and T means stored transposed: the default,
    `NT`, stores B as `[N,K]`, like a linear layer's weight. With no `dtype`, the device's
    default applies: bf16 on a GPU and fp32 on the CPU. With an fp8 `dtype`, C is bf16, and each
    row of A and each column of B has a scale.

    `dtype_b`, `out_dtype` and `scaling` replace those defaults. `epilogue` has any of `bias`, one
    activation and `residual`, which is added last. `lda`, `ldb` and `ldc` are the elements from one
    stored row to the next.
    Each of these fields is None or empty when it equals its default; `b_type`, `c_type`,
    `scale_mode` and `leading_dimensions` give the values that apply.
    """

    m: int
    n: int
    k: int
    dtype: str | None = None
    layout: str = "NT"
    batch: int = 1
    alpha: float = 1.0
    beta: float = 0.0
    _: KW_ONLY
    dtype_b: str | None = None
    out_dtype: str | None = None
    scaling: str | None = None
    epilogue: tuple[str, ...] = ()
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None

    op = "gemm"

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
        **options: Unpack[_Options],
    ) -> None:
        # One is built for each lookup, so the usual case avoids function calls.
        plain = type(m) is type(n) is type(k) is type(batch) is int
        if not (plain and m > 0 and n > 0 and k > 0 and batch > 0):
            m, n, k, batch = _size("M", m), _size("N", n), _size("K", k), _size("batch", batch)
        most = MAX_ELEMENTS // batch
        if m * k > most or k * n > most or m * n > most:
            raise InvalidInputError(
                "these sizes give an operand of over 2^40 elements, which no device holds; "
                "check M, N, K and batch"
            )
        if dtype is not None and not (type(dtype) is str and dtype in _UNPACKED_DTYPES):
            dtype = dtype_name(dtype)
            # A packed type has rules to check, even with no option given.
            options.setdefault("lda", None)
        if layout not in LAYOUTS:
            layout = _layout(layout)
        own = self.__dict__
        if not (type(alpha) is type(beta) is float and alpha == 1.0 and beta == 0.0):
            own["alpha"], own["beta"] = alpha, beta = _scale("alpha", alpha), _scale("beta", beta)
        own["m"], own["n"], own["k"] = m, n, k
        own["dtype"], own["layout"], own["batch"] = dtype, layout, batch
        # The C core reads the problem from this tuple.
        own["cache_key"] = (m, n, k, dtype, layout, batch, alpha, beta)
        if options:
            self._set_options(options)

    def _set_options(self, given: Mapping[str, object]) -> None:
        from tilecast.kernels.gemm.options import checked_options

        if unknown := given.keys() - OPTIONS:
            raise TypeError(f"Gemm() got an unexpected keyword argument {min(unknown)!r}")
        options = checked_options(self, dict.fromkeys(OPTIONS) | dict(given))
        vars(self).update(options, cache_key=(*self.cache_key, *options.items()))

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
        return " ".join(filter(None, [*words, *self._option_words()]))

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"{type(self).__qualname__}({shown})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.cache_key == self.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def _option_words(self) -> list[str]:
        options = self.options.items()
        return [f"{name}={'+'.join(v) if name == 'epilogue' else v}" for name, v in options]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword fields that are not at their defaults."""
        return dict(self.cache_key[len(_ALWAYS_SHOWN) :])

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return dict(zip(_ALWAYS_SHOWN, self.cache_key, strict=False)) | self.options

    @cached_property
    def extras(self) -> tuple[str, ...]:
        """Those of `EXTRAS` and `OPERAND_STEPS` that it has."""
        present = (*self.options, self.dtype, self.dtype_b, *self.epilogue)
        return tuple(each for each in (*EXTRAS, *OPERAND_STEPS) if each in present)

    @property
    def a_type(self) -> str:
        assert self.dtype, "the selector settles the dtype"
        return self.dtype

    @property
    def b_type(self) -> str:
        return self.dtype_b or self.a_type

    @property
    def c_type(self) -> str:
        return self.out_dtype or default_output(self.a_type, self.b_type, self.scale_mode)

    @property
    def bias_type(self) -> str:
        return "bf16" if self.c_type.startswith("fp8") else self.c_type

    @property
    def scale_mode(self) -> str | None:
        """The scaling that applies, or None if there are no scales."""
        return self.scaling or default_scaling(self.a_type, self.b_type)

    @property
    def scale_block(self) -> tuple[int, int]:
        """With scales by block: the columns of B and the length of K that share one."""
        return _SCALE_BLOCKS[str(self.scale_mode)]

    @property
    def has_bias(self) -> bool:
        return "bias" in self.epilogue

    @property
    def has_residual(self) -> bool:
        return "residual" in self.epilogue

    @property
    def is_paired(self) -> bool:
        """Whether swiglu's two halves of B are two arrays, `b` and `b_up`."""
        return "swiglu_pair" in self.epilogue

    @property
    def activation(self) -> str | None:
        steps = (step for step in self.epilogue if step not in ("bias", "residual"))
        return "swiglu" if self.is_paired else next(steps, None)

    @property
    def columns(self) -> int:
        """The columns of C: N, or half of it after swiglu."""
        return self.n // 2 if self.activation == "swiglu" else self.n

    @property
    def leading_dimensions(self) -> tuple[int, int, int]:
        """`lda`, `ldb` and `ldc`, with the dense value for any that is None."""
        return (
            self.lda or (self.m if self.layout[0] == "T" else self.k),
            self.ldb or (self.k if self.layout[1] == "T" else self.n),
            self.ldc or self.columns,
        )

    def resized(self, **sizes: int) -> Self:
        """The problem with another `m`, `n`, `k` or `batch`. Its rows keep their padding."""
        unpadded: dict[str, Any] = dict.fromkeys(("lda", "ldb", "ldc"))
        changes: dict[str, Any] = unpadded | sizes
        old, new = replace(self, **unpadded), replace(self, **changes)
        lengths = (self.leading_dimensions, old.leading_dimensions, new.leading_dimensions)
        lda, ldb, ldc = (own - was + now for own, was, now in zip(*lengths, strict=True))
        return replace(new, lda=lda, ldb=ldb, ldc=ldc)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def terms(self) -> int:
        return self.k

    @cached_property
    def operands(self) -> dict[str, Operand]:
        from tilecast.kernels.gemm.operands import operands_of

        return operands_of(self)

    def reference(
        self, a: Array, b: Array, c: Array | None = None, bias: Array | None = None, **more: Array
    ) -> Array:
        """Returns C in float64, from unpacked operands with any scales multiplied in."""
        from tilecast.kernels.gemm.reference import product

        return product(self, a, b, c, bias, **more)

    def reference_arguments(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        from tilecast.kernels.gemm.reference import dequantised

        return dequantised(self, arrays) if self.scale_mode else arrays

    def reference_launches(self) -> list[Launch]:
        from tilecast.kernels.gemm.check import reference_launch

        return [reference_launch(self, operand_strides(self))]

    def test_range(self, name: str) -> Noise:
        from tilecast.kernels.gemm.check import noise_of

        return noise_of(self, name)

    def error_bound(self, allowed: float | Tolerance = 1.0) -> ErrorBound:
        from tilecast.kernels.gemm import check

        sums = self._error_bound(allowed, check.amplitude(self), 4 * FP32_ROUNDING * abs(self.beta))
        return check.after_epilogue(self, sums)

    @property
    def reads_output(self) -> bool:
        return self.beta != 0

    def unknown_to(self, family: Family) -> Sequence[str]:
        return [each for each in self.extras if each not in family.takes]

    @classmethod
    def probes(cls) -> list[Self]:
        return [cls(32, 32, 32, dtype) for dtype in ("fp32", "bf16")]

    def shrunk(self) -> Self:
        m, n, k = (min(size, 128) for size in (self.m, self.n, self.k))
        return self.resized(m=m, n=n, k=k, batch=min(self.batch, 2))

    @property
    def key(self) -> str:
        """Its name in a store. Stored files depend on this exact text."""
        # Each lookup with a store reads this, so the usual case avoids function calls.
        rest, own = "batch=1 alpha=1 beta=0", self.cache_key
        if own[5:] != (1, 1.0, 0.0):
            factors = f"alpha={_scale_key(self.alpha)} beta={_scale_key(self.beta)}"
            rest = " ".join([f"batch={self.batch}", factors, *self._option_words()])
        return f"gemm {own[0]}x{own[1]}x{own[2]} {own[3]} {own[4]} {rest}"

    @classmethod
    def from_key(cls, key: str) -> Self:
        if not (match := _KEY.fullmatch(key)) or _options_in(match).keys() - OPTIONS:
            raise InvalidInputError(f"{key[:80]!r} is no GEMM's key")
        m, n, k, dtype, layout, batch, _, beta, _ = match.groups()
        options: dict[str, Any] = {
            name: int(text) if text.isdecimal() else text
            for name, text in _options_in(match).items()
        }
        return cls(int(m), int(n), int(k), dtype, layout, int(batch), 1.0, beta != "0", **options)

    @classmethod
    def key_fields(cls, key: str) -> dict[str, str]:
        return match.groupdict() | _options_in(match) if (match := _KEY.fullmatch(key)) else {}

    @property
    def fingerprint_values(self) -> tuple[object, ...]:
        plain = (self.m, self.n, self.k, self.batch, self.dtype, self.layout, self.beta != 0)
        return (*plain, *self._option_words())

    def with_dtype(self, default: str) -> Self:
        if self.dtype:
            return self
        if len(self.cache_key) > len(_ALWAYS_SHOWN):
            return replace(self, dtype=default)
        m, n, k, _, layout, batch, alpha, beta = self.cache_key
        return type(self)(m, n, k, default, layout, batch, alpha, beta)

    def as_recorded(self) -> Self:
        return replace(self, alpha=1.0)

    @property
    def variant(self) -> Variant:
        dtype, layout, m, n, k = self.a_type, self.layout, self.m, self.n, self.k
        widest = VECTOR_BYTES // DTYPES[dtype].itemsize * DTYPES[dtype].packing
        extras: tuple[Any, ...] = ()
        if len(self.cache_key) > len(_ALWAYS_SHOWN):
            b = DTYPES[self.b_type]
            widest = max(widest, VECTOR_BYTES // b.itemsize * b.packing)
            # An access must also be aligned in the rows after the first.
            lda, ldb, ldc = self.leading_dimensions
            m, k = (math.gcd(m, lda), k) if layout[0] == "T" else (m, math.gcd(k, lda))
            n, k = (n, math.gcd(k, ldb)) if layout[1] == "T" else (math.gcd(n, ldb), k)
            n = math.gcd(n, self.columns, ldc)
            types = (self.dtype_b, self.out_dtype, self.scaling)
            is_padded = bool(self.lda or self.ldb or self.ldc)
            extras = (*types, self.has_bias, self.activation, is_padded)
            extras += (self.is_paired, self.has_residual)
        return Variant(
            dtype,
            layout,
            math.gcd(m, widest) if layout[0] == "T" else 1,
            math.gcd(n, widest),
            math.gcd(k, widest) if layout != "TN" else 1,
            self.beta != 0 or "residual" in self.epilogue,
            *extras,
        )

    @property
    def bucket(self) -> Hashable:
        sizes = map(size_class, (self.m, self.n, self.k, self.batch))
        # Operands that need narrow loads have other candidates.
        variant = self.variant
        return (self.dtype, self.layout, variant.is_aligned, *sizes, *variant.extras)

    @property
    def sizes(self) -> dict[str, int]:
        return {"M": self.m, "N": self.n, "K": self.k}

    @property
    def coordinates(self) -> tuple[float | str, ...]:
        variant = self.variant
        rest = str((*variant.plain[2:], *variant.extras))
        return (self.m, self.n, self.k, self.batch, variant.dtype, self.layout, rest)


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


def _scale_key(scale: float) -> str:
    """Returns how alpha or beta is written in a key.

    The value changes no kernel, so moderate ones share a stored result. 0, 1 and extreme values do
    not: with those, the output check could pass a kernel that mishandles the factor.
    """
    if scale in (0, 1):
        return str(int(scale))
    return "any" if 1 / 16 <= abs(scale) <= 16 else repr(scale)


def _options_in(key: re.Match[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in key.groups()[-1].split())


def operand_strides(problem: Gemm) -> tuple[int, int, int, int]:
    """Returns the strides, in elements, of A along M and K, and of B along N and K."""
    lda, ldb, _ = problem.leading_dimensions
    a = (1, lda) if problem.layout[0] == "T" else (lda, 1)
    b = (ldb, 1) if problem.layout[1] == "T" else (1, ldb)
    return (*a, *b)
