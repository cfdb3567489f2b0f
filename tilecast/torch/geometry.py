"""From the shapes and strides of two tensors to one batched GEMM over dense operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, memory_format

from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm
from tilecast.kernels.problem import Problem


class Copy(NamedTuple):
    """How to copy a product's operand so that it is dense."""

    # The shape that it is broadcast to.
    shape: tuple[int, ...]
    # Whether its last two dimensions are stored the other way round.
    transposed: bool

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.expand(self.shape)
        return (tensor.mT if self.transposed else tensor).contiguous()


class Reformat(NamedTuple):
    """How to copy a convolution's operand so that it is dense."""

    order: memory_format

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=self.order)


class Geometry(NamedTuple):
    """The problem that computes a call, the result's shape, and the copies that come first."""

    problem: Problem
    shape: tuple[int, ...]
    # None for an operand that is dense as it is.
    copy_a: Copy | Reformat | None
    copy_b: Copy | Reformat | None
    # Whether the problem is that of `b.mT @ a.mT`, whose result is to be transposed.
    swapped: bool = False
    # The result's strides, if it may not be row-major.
    strides: tuple[int, ...] | None = None
    # The problem without its epilogue, if it has one.
    unfused: Problem | None = None
    # Whether a convolution's kernel adds a bias. A GEMM's bias is part of its problem.
    adds_bias: bool = False

    @property
    def is_scaled(self) -> bool:
        return "scale_a" in self.problem.operands

    @property
    def is_unbatched(self) -> bool:
        return self.problem.parameters.get("batch") == 1

    @property
    def needs_copy(self) -> bool:
        """Whether a product's kernel needs a copy that PyTorch's operator may do without."""
        is_copied = self.swapped or isinstance(self.copy_a, Copy) or isinstance(self.copy_b, Copy)
        # PyTorch's fp8 product needs dense operands too.
        return is_copied and not self.is_scaled

    @property
    def saves_launches(self) -> bool:
        """Whether PyTorch needs several operators for it, and so more of the host's time."""
        is_fused = isinstance(self.problem, Gemm) and set(self.problem.epilogue) - {"bias"}
        return bool(is_fused) or self.is_scaled

    def fused(self, epilogue: tuple[str, ...]) -> Geometry | None:
        """Returns this product with the epilogue, or None if no kernel could apply that."""
        plain = self.unfused or self.problem
        assert isinstance(plain, Gemm)
        if not epilogue or self.swapped or (self.copy_b and "swiglu_pair" in epilogue):
            return None if epilogue else self
        # A pair's second weight is an operand of its own, and counts in N.
        plain = plain.resized(n=2 * plain.n) if "swiglu_pair" in epilogue else plain
        problem = replace(plain, epilogue=epilogue)
        shape = self.shape if problem.columns == plain.n else (*self.shape[:-1], problem.columns)
        return self._replace(problem=problem, shape=shape, unfused=plain)


def geometry_of(
    name: str, a: Tensor, b: Tensor, bias: Tensor | None, dtype: object
) -> Geometry | None:
    """Returns the GEMM for a product, or None for empty or mismatched sizes or an unusual bias."""
    if not (a.dim() and b.dim() and a.numel() and b.numel()):
        return None
    if name == "bmm" and not (a.dim() == b.dim() == 3 and len(a) == len(b)):
        return None
    if name == "linear" and b.dim() != 2:
        return None
    m, k = (1, *a.shape)[-2:]
    is_weight = name == "linear" or b.dim() == 1
    n, depth = (1, *b.shape)[-2:] if is_weight else b.mT.shape[-2:]
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    if depth != k or batch is None or (bias is not None and bias.shape != (n,)):
        return None
    shape = (*batch, *a.shape[-2:-1], *([n] if b.dim() > 1 else []))
    entries = math.prod(batch)
    if b.numel() == n * k:
        # Every entry of the batch has the same B, so the batch folds into M.
        a_transposed, copy_a = _storage(a, a.shape, may_transpose=entries == 1)
        b_transposed, copy_b = _storage(b, b.shape)
        m, entries = m * entries, 1
    elif name == "matmul" and a.numel() == m * k > n * (m + k):
        # Copying B and the result moves less than repeating A for every entry would.
        mirror = geometry_of(name, b.mT, a.mT, None, dtype)
        return mirror and mirror._replace(swapped=True)
    else:
        a_transposed, copy_a = _storage(a, (*batch, m, k))
        b_transposed, copy_b = _storage(b, (*batch, k, n))
    # A vector is stored alike either way, and is read fastest along K.
    layout = "NT"[a_transposed and m > 1] + "NT"[b_transposed != is_weight or n == 1]
    plain = Gemm(m, n, k, dtype, layout, entries, dtype_b=None if a.dtype == b.dtype else b.dtype)
    if bias is None:
        return Geometry(plain, shape, copy_a, copy_b)
    return Geometry(replace(plain, epilogue=("bias",)), shape, copy_a, copy_b, unfused=plain)


def aligned(dense: Tensor) -> Tensor:
    return dense.clone() if dense.data_ptr() % VECTOR_BYTES else dense


def _storage(
    tensor: Tensor, shape: Sequence[int], may_transpose: bool = True
) -> tuple[bool, Copy | None]:
    """Returns whether the kernel reads the tensor transposed, and any copy that must come first."""
    is_whole = tensor.numel() == math.prod(shape)
    if is_whole and tensor.is_contiguous():
        return False, None
    may_transpose &= tensor.dim() > 1
    if is_whole and may_transpose and tensor.mT.is_contiguous():
        return True, None
    # A copy is fastest when it keeps the direction that is contiguous already.
    transposed = may_transpose and tensor.stride(-2) == 1 != tensor.stride(-1)
    return transposed, Copy(tuple(shape), transposed)


def _broadcast(left: Sequence[int], right: Sequence[int]) -> list[int] | None:
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))
    fits = all(x == y or 1 in (x, y) for x, y in pairs)
    return [max(pair) for pair in reversed(pairs)] if fits else None
