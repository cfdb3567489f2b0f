"""The backward pass of a product, as more products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]


class Backward(NamedTuple):
    """What the gradients need to know, apart from the operands' values."""

    is_linear: bool
    a_shape: Sequence[int]
    # For a linear layer, that of the transposed weight.
    b_shape: Sequence[int]
    b_by_columns: bool

    @classmethod
    def of(cls, name: str, a: Tensor, b: Tensor) -> Backward:
        b = b.t() if name == "linear" else b
        return cls(name == "linear", a.shape, b.shape, b.dim() == 2 and bool(b.stride(0) == 1))

    def gradients(
        self, matmul: Matmul, grad: Tensor, a: Tensor | None, b: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Of A if `b` is given, and of B if `a` is."""
        # One copy serves both products, and their shapes then follow from the forward pass alone.
        grad = grad.contiguous()
        grad = grad.unsqueeze(-1) if len(self.b_shape) == 1 else grad
        grad = grad.unsqueeze(-2) if len(self.a_shape) == 1 else grad
        return (
            None if b is None else self._of_a(matmul, grad, b.t() if self.is_linear else b),
            None if a is None else self._of_b(matmul, grad, a),
        )

    def _of_a(self, matmul: Matmul, grad: Tensor, b: Tensor) -> Tensor:
        b = b.unsqueeze(-1) if b.dim() == 1 else b
        if len(self.a_shape) > 2:
            return matmul(grad, b.mH).sum_to_size(self.a_shape)
        # The sum over the batch joins the product's own.
        return matmul(_folded(grad.mT).mT, _folded(b.mH)).reshape(self.a_shape)

    def _of_b(self, matmul: Matmul, grad: Tensor, a: Tensor) -> Tensor:
        a = a.unsqueeze(0) if a.dim() == 1 else a
        if len(self.b_shape) > 2:
            return matmul(a.mH, grad).sum_to_size(self.b_shape)
        a, grad = _folded(a).conj(), _folded(grad)
        # Laid out as B is, or autograd would copy it.
        result = matmul(grad.mT, a).mT if self.b_by_columns else matmul(a.mT, grad)
        result = result.squeeze(-1) if len(self.b_shape) == 1 else result
        return result.t() if self.is_linear else result


def _folded(matrices: Tensor) -> Tensor:
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])
