"""The operators that a rewritten graph calls: products and their epilogues, on the best kernels."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from tilecast.kernels.gemm.problem import Gemm
from tilecast.torch.geometry import geometry_of
from tilecast.torch.planner import MOST_PLANS, current_planner, expected_gain, run_fused, wait
from tilecast.torch.stock import uses_tf32

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": partial(functional.silu, inplace=True),
}
# Products with more rows fill the GPU each by itself, and are slower side by side.
MOST_SIBLING_ROWS = 128
_SIDE_STREAMS = 3
# By device. Two threads may capture at once, and a stream can be in only one capture.
_side_streams = threading.local()
# For each planner, the kinds of call whose kernels have been waited for.
_AWAITED: WeakKeyDictionary[object, set[tuple[Any, ...]]] = WeakKeyDictionary()


def dtype_of(dtype: torch.dtype, place: torch.device) -> object:
    return "tf32" if dtype == torch.float32 and place.type == "cuda" and uses_tf32() else dtype


def problem_of(
    a: Tensor, weight: Tensor, epilogue: tuple[str, ...], place: torch.device
) -> Gemm | None:
    """Returns the GEMM, or None if it is empty or an operand would have to be copied."""
    geometry = geometry_of("linear", a, weight, None, dtype_of(a.dtype, place))
    if not geometry or geometry.copy_a or geometry.copy_b:
        return None
    bare = geometry.problem
    assert isinstance(bare, Gemm)
    if "swiglu_pair" not in epilogue:
        return replace(bare, epilogue=epilogue)
    return replace(bare, n=2 * bare.n, epilogue=epilogue) if bare.layout[1] == "T" else None


def _fused_product(
    a: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None, steps: str, waits: bool
) -> Tensor:
    """`other` is the residual or the second weight. `steps` is the epilogue, with commas."""
    # A backward pass may run under an autocast that its graph was not compiled for. Inductor would
    # read the narrower result as the type that it expects.
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            return _fused_product(a, weight, bias, other, steps, waits)
    epilogue, by_pytorch = _parsed(steps)
    if waits:
        _wait_once(a, weight, epilogue)
    if other is None:
        return run_fused("linear", a, weight, bias, epilogue, by_pytorch)
    if epilogue[-1] == "swiglu_pair":
        return run_fused("linear", a, weight, bias, epilogue, by_pytorch, up=other)
    residual = other.reshape(len(a), len(weight))
    return run_fused("linear", a, weight, bias, epilogue, by_pytorch, residual)


def _sibling_products(
    a: Tensor, weights: list[Tensor], biases: list[Tensor | None]
) -> list[Tensor]:
    """Products of one input. A CUDA graph gets them as branches, which the GPU runs together."""
    calls = [
        partial(_fused_product, a, weight, bias, None, "" if bias is None else "bias", True)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    if not (a.is_cuda and len(a) <= MOST_SIBLING_ROWS and torch.cuda.is_current_stream_capturing()):
        return [call() for call in calls]
    if not (streams := vars(_side_streams).get(str(a.device))):
        streams = [torch.cuda.Stream(a.device) for _ in range(_SIDE_STREAMS)]
        setattr(_side_streams, str(a.device), streams)
    main, sides, results = torch.cuda.current_stream(a.device), streams[: len(calls) - 1], []
    # A side stream reuses its memory only after this wait, so no tensor needs `record_stream`.
    for side in sides:
        side.wait_stream(main)
    try:
        for call, stream in zip(calls, itertools.cycle([main, *sides])):
            with torch.cuda.stream(stream):
                results.append(call())
    finally:
        for side in sides:
            main.wait_stream(side)
    return results


def _wait_once(a: Tensor, weight: Tensor, epilogue: tuple[str, ...]) -> None:
    """Has the kernel ready for a shape's first run, since the next may be captured in a graph.

    It is done here because a graph from Inductor's cache goes through no pass.
    """
    awaited = _AWAITED.setdefault(current_planner(), set())
    key = (a.shape, a.stride(), weight.shape, weight.stride(), a.dtype, a.device, epilogue)
    if key in awaited or (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if len(awaited) >= MOST_PLANS:
        awaited.clear()
    awaited.add(key)
    problem = problem_of(a, weight, epilogue, a.device)
    if problem and expected_gain(problem, a.device) > 1:
        wait()


@cache
def _parsed(steps: str) -> tuple[tuple[str, ...], Callable[..., Tensor]]:
    epilogue = tuple(filter(None, steps.split(",")))
    return epilogue, partial(_by_pytorch, epilogue)


def _by_pytorch(
    epilogue: tuple[str, ...],
    a: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    other: Tensor | None = None,
) -> Tensor:
    result = functional.linear(a, weight, bias)
    for step in epilogue:
        if step == "swiglu_pair":
            result = functional.silu(result, inplace=True).mul_(functional.linear(a, other))
        elif step == "swiglu":
            gate, up = result.chunk(2, -1)
            result = functional.silu(gate).mul_(up)
        elif step == "residual":
            result = result.add_(other)
        elif step != "bias":
            result = _ACTIVATIONS[step](result)
    return result


def _fake(
    a: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None, steps: str, waits: bool
) -> Tensor:
    return a.new_empty(a.shape[0], weight.shape[0] // (2 if steps.endswith("swiglu") else 1))


def _fake_siblings(a: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    return [a.new_empty(a.shape[0], weight.shape[0]) for weight in weights]


def _define(name: str, schema: str, compute: Any, fake: Any) -> Any:
    """Only graphs that are past autograd call these, so they are spared `custom_op`'s layers.

    With a flexible layout, Inductor hands them the same operands that it would hand to `mm`.
    """
    _LIBRARY.define(name + schema, tags=(torch.Tag.flexible_layout,))
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, compute, key)
    torch.library.register_fake(f"tilecast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tilecast, name).default


_LIBRARY = torch.library.Library("tilecast", "FRAGMENT")
FUSED_PRODUCT = _define(
    "fused_product",
    "(Tensor a, Tensor weight, Tensor? bias, Tensor? other, str steps, bool waits) -> Tensor",
    _fused_product,
    _fake,
)
SIBLING_PRODUCTS = _define(
    "sibling_products",
    "(Tensor a, Tensor[] weights, Tensor?[] biases) -> Tensor[]",
    _sibling_products,
    _fake_siblings,
)
