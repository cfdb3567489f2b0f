"""The public products. Their parameters have PyTorch's names, so that keywords carry over."""

from __future__ import annotations

from torch import Tensor

from tilecast.torch.routing import route, route_scaled


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    return route("matmul", input, other)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """As `torch.bmm`."""
    return route("bmm", input, mat2)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. On a GPU, the kernel adds the bias."""
    return route("linear", input, weight, bias)


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias` in bf16, for fp8 `a[..., M, K]` and `b[..., K, N]`.

    The scales are fp32: one value, or one for each row of `a` and each column of `b`. The bias
    is N values of bf16. It has no gradient.
    """
    return route_scaled(a, b, scale_a, scale_b, bias)
