"""What the fp8 product accepts, and what it means."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.torch.geometry import aligned

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
OUTPUT = torch.bfloat16


def scaled_product(
    a: Tensor, b: Tensor, bias: Tensor | None, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    """The definition, in fp32. It runs wherever no kernel does."""
    check_scaled(a, b, bias, scale_a, scale_b)
    with torch._C._DisableAutocast():
        product = torch.matmul(a.float(), b.float()) * _as_column(scale_a) * scale_b
    return (product if bias is None else product + bias).to(OUTPUT)


def vendor_scaled_product(
    a: Tensor, b: Tensor, bias: Tensor | None, scale_a: Tensor, scale_b: Tensor
) -> Tensor:
    """For a single `b`. The library wants `a` by rows and `b` by columns."""
    shape = (*[1] * (b.dim() - a.dim()), *a.shape[:-1], b.shape[-1])
    rows, columns = dense_scales(shape, scale_a, scale_b)
    a, b = aligned(a.flatten(0, -2).contiguous()), aligned(b.mT.flatten(0, -2).contiguous()).mT
    bias = None if bias is None else aligned(bias.contiguous())
    product = torch._scaled_mm(a, b, rows.view(-1, 1), columns.view(1, -1), bias, out_dtype=OUTPUT)
    return product.view(shape)


def dense_scales(
    shape: Sequence[int], scale_a: Tensor, scale_b: Tensor, folded: bool = True
) -> tuple[Tensor, Tensor]:
    """A value for each row and column of a result. If it is `folded`, it has one set of columns."""
    *batch, m, n = shape
    if scale_a.numel() != math.prod((*batch, m)):
        scale_a = _as_column(scale_a).expand(*batch, m, 1)
    if folded:
        batch = [1] * len(batch)
    if scale_b.numel() != math.prod((*batch, n)):
        scale_b = scale_b.expand(*batch, 1, n)
    return aligned(scale_a.contiguous()), aligned(scale_b.contiguous())


def check_scaled(
    a: Tensor, b: Tensor, bias: Tensor | None, scale_a: Tensor, scale_b: Tensor
) -> None:
    scales = {"scale_a": scale_a, "scale_b": scale_b}
    for name, x in ({"a": a, "b": b} | scales | ({} if bias is None else {"bias": bias})).items():
        if not isinstance(x, Tensor):
            raise InvalidInputError(f"{name} is a {type(x).__name__}; give a tensor")
        if x.device != a.device:
            raise InvalidInputError(f"{name} is on {x.device} and a is on {a.device}; move it")
        wanted = FP8 if name in ("a", "b") else (OUTPUT if name == "bias" else torch.float32,)
        if x.dtype not in wanted:
            names = " or ".join(map(str, wanted))
            raise InvalidInputError(f"{name} holds {x.dtype}; convert it to {names}")
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise InvalidInputError(
            f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; give [..., M, K] and [..., K, N]"
        )
    _check_scale("scale_a", scale_a, (*a.shape[:-1], 1), "row of a")
    _check_scale("scale_b", scale_b, (*b.shape[:-2], 1, b.shape[-1]), "column of b")
    if bias is not None and bias.shape != b.shape[-1:]:
        raise InvalidInputError(f"bias has shape {tuple(bias.shape)}; give ({b.shape[-1]},)")


def _check_scale(name: str, scale: Tensor, full: tuple[int, ...], each: str) -> None:
    shape = _as_column(scale).shape if name == "scale_a" else scale.shape
    sizes = zip(reversed(shape), reversed(full), strict=False)
    if scale.dim() > len(full) or not all(size == wanted or size == 1 for size, wanted in sizes):
        raise InvalidInputError(
            f"{name} has shape {tuple(scale.shape)}; give one value, or one for each {each}, "
            f"shaped {full}"
        )


def _as_column(scale: Tensor) -> Tensor:
    return scale.unsqueeze(-1) if scale.dim() == 1 else scale
