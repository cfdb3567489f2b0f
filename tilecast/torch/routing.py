"""The custom operators for products, their gradients, and the cheapest route for each call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, _is_functional_tensor, is_grad_enabled, nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _has_storage,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing as is_capturing
from torch.utils.flop_counter import register_flop_formula

from tilecast.kernels.problem import Problem
from tilecast.torch import interception
from tilecast.torch.geometry import Geometry
from tilecast.torch.launching import Plan
from tilecast.torch.layer_shortcuts import add_layer_shortcut
from tilecast.torch.planner import Key, current_planner, plan_of, run, served_geometry
from tilecast.torch.stock import STOCK, autocast, check_scaled, is_served, require_storage, stock
from tilecast.torch.takeover import Takeover
from tilecast.torch.waiting import Stock

Matmul = Callable[[Tensor, Tensor], Tensor]
_PLAIN = (Tensor, nn.Parameter)
_TRACEABLE = (*_PLAIN, FakeTensor, FunctionalTensor)
_SIGNATURES = {
    "matmul": "Tensor input, Tensor other",
    "bmm": "Tensor input, Tensor mat2",
    "linear": "Tensor input, Tensor weight, Tensor? bias",
    "scaled_matmul": "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias",
}


class Backward(NamedTuple):
    """The backward pass of a product. It holds all that it needs but the operands' values."""

    is_linear: bool
    a_shape: Sequence[int]
    # For a linear layer, this is the shape of the transposed weight.
    b_shape: Sequence[int]
    b_by_columns: bool

    @classmethod
    def of(cls, name: str, a: Tensor, b: Tensor) -> Backward:
        b = b.t() if name == "linear" else b
        return cls(name == "linear", a.shape, b.shape, b.dim() == 2 and bool(b.stride(0) == 1))

    def gradients(
        self, matmul: Matmul, grad: Tensor, a: Tensor | None, b: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradient of A if `b` is given, and that of B if `a` is given."""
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
        # The batch is folded into K, so the product also sums over it.
        return matmul(_folded(grad.mT).mT, _folded(b.mH)).reshape(self.a_shape)

    def _of_b(self, matmul: Matmul, grad: Tensor, a: Tensor) -> Tensor:
        a = a.unsqueeze(0) if a.dim() == 1 else a
        if len(self.b_shape) > 2:
            return matmul(a.mH, grad).sum_to_size(self.b_shape)
        a, grad = _folded(a).conj(), _folded(grad)
        # The gradient is laid out as B is, or autograd would copy it.
        result = matmul(grad.mT, a).mT if self.b_by_columns else matmul(a.mT, grad)
        result = result.squeeze(-1) if len(self.b_shape) == 1 else result
        return result.t() if self.is_linear else result


def _folded(matrices: Tensor) -> Tensor:
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def route(
    name: str, a: Tensor, b: Tensor, bias: Tensor | None = None, layer: nn.Module | None = None
) -> Tensor:
    """Computes a product: by PyTorch, by a direct launch, or else through the dispatcher.

    The `layer` that calls may be given a shortcut of its own.
    """
    if key := shortcut_key(name, a, b, bias):
        tally = (planner := current_planner()).shortcuts.get(key)
        # A graph gains from kernels that are too short for an eager call.
        if tally and (key[0] or not (a.is_cuda and is_capturing())):
            tally.on_pytorch += 1
            if layer is not None and not (is_grad_enabled() or planner.has_promised):
                add_layer_shortcut(layer, a, tally)
            return STOCK[name](a, b) if bias is None else STOCK[name](a, b, bias)
        if interception.is_enabled():
            return stock(name, a, b, bias)
    if not (key and is_direct(a, b, bias)):
        return _dispatch(name, a, b, bias)
    require_storage(a, b, bias)
    if _is_any_autocast_enabled():
        a, b, bias = autocast(a, b, bias)
    if key[0]:
        if is_tracked_by_us(key, a, b, lambda: served_geometry(name, a, b, bias)):
            return _Product.apply(a, b, bias, name)
        return stock(name, a, b, bias)
    result = (plan := plan_of(name, a, b, bias))(a, b, bias)
    add_shortcut_if_idle(key, plan)
    return result


def shortcut_key(name: object, a: Tensor, b: Tensor, bias: Tensor | None) -> Key | None:
    """Returns a key that is quick to make, and begins with whether gradients are needed.

    It leaves much out, as it only ever sends a call to PyTorch, which is right for any operands.
    """
    if is_dynamo_compiling() or type(a) not in _PLAIN or type(b) not in _PLAIN:
        return None
    if _is_tracing() or _is_torch_function_mode_enabled():
        return None
    try:
        return (
            is_grad_enabled()
            and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)),
            name, a.shape, b.shape, a.dtype, a.is_cuda, bias is None,
            _is_any_autocast_enabled(), _get_deterministic_algorithms(), get_ident(),
        )  # fmt: skip
    # A nested tensor has no shape, and a bias may be no tensor.
    except (RuntimeError, AttributeError):
        return None


def add_shortcut_if_idle(key: Key, plan: Plan) -> None:
    if isinstance(plan, Stock | Takeover) and plan.is_idle:
        current_planner().add_shortcut(key, plan.tally)


def is_tracked_by_us(
    key: Key,
    a: Tensor,
    b: Tensor,
    served: Callable[[], Geometry | None],
    passes: Callable[[Any], Sequence[Problem]] = lambda problem: [problem],
) -> bool:
    """Whether a call with gradients gets our autograd function. If not, it gets a shortcut."""
    planner = current_planner()
    if key in planner.shortcuts:
        return planner.shortcuts[key] is None
    reason: str | None = "tilecast has no kernel for these operands"
    if geometry := served():
        # With no warm-up, PyTorch's library might not be able to start inside the capture.
        if a.is_cuda and is_capturing():
            return True
        reason = planner.why_not_with_gradients(a.device, passes(geometry.problem))
    tally = None
    if reason:
        tally = planner.tally(a, b, geometry)
        tally.on_pytorch, tally.reason = tally.on_pytorch + 1, reason
    planner.add_shortcut(key, tally)
    return tally is None


def route_scaled(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> Tensor:
    given = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    is_bare = not _is_watched() and all(map(is_plain, given))
    # The operator objects to a backward pass, where a direct call would silently cut it short.
    if is_bare and not (needs_gradient(a, b, bias) or needs_gradient(scale_a, scale_b, None)):
        return run("scaled_matmul", a, b, bias, scale_a, scale_b)
    check_scaled(a, b, bias, scale_a, scale_b)
    return torch.ops.tilecast.scaled_matmul.default(a, b, scale_a, scale_b, bias)


def is_direct(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Whether a kernel can be launched without the dispatcher."""
    return not _is_watched() and is_plain(a) and is_plain(b) and (bias is None or is_plain(bias))


def is_dispatchable(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Whether our operators can take these. Subclasses, such as sharded weights, need PyTorch's."""
    is_known = _is_traceable(a) and _is_traceable(b) and (bias is None or _is_traceable(bias))
    if not is_known or _is_transformed():
        return False
    # A mode that watches real tensors, as selective checkpointing does, looks for ATen's operators.
    return is_dynamo_compiling() or not (_is_under_mode() and {type(a), type(b)} <= set(_PLAIN))


def _is_under_mode() -> bool:
    return bool(_is_torch_function_mode_enabled() or _len_torch_dispatch_stack())


def _is_watched() -> bool:
    """Whether a compiler, tracer or mode is active, which must see the call as an operator."""
    return bool(is_dynamo_compiling() or _is_under_mode() or _is_tracing() or _is_transformed())


def _is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is active. They know only PyTorch's operators."""
    return bool(_are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_plain(x: Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at its address."""
    return bool(
        type(x) in _PLAIN
        and _has_storage(x)
        and not (x.is_nested or x.is_neg() or x._is_zerotensor() or _is_functional_tensor(x))
    )


def needs_gradient(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    return bool(
        torch.is_grad_enabled()
        and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
    )


def _dispatch(name: str, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not is_dispatchable(a, b, bias):
        return stock(name, a, b, bias)
    a, b, bias = autocast(a, b, bias)
    if not is_served(a, b, bias):
        return stock(name, a, b, bias)
    operator = getattr(torch.ops.tilecast, name).default
    return operator(a, b, bias) if name == "linear" else operator(a, b)


def _is_traceable(x: Tensor) -> bool:
    return type(x) in _TRACEABLE and x.layout == torch.strided and not x.is_nested


def _compute(
    name: str, a: Tensor, b: Tensor, bias: Tensor | None = None, *scales: Tensor
) -> Tensor:
    result = run(name, a, b, bias, *scales).contiguous()
    # PyTorch's own result can be a view, which autograd would not let the caller change in place.
    return result.detach() if result._is_view() else result


def _compute_scaled(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> Tensor:
    return _compute("scaled_matmul", a, b, bias, scale_a, scale_b)


def _fake(name: str, *operands: Tensor | None) -> Tensor:
    result = stock(name, *operands)
    return result.new_empty(result.shape)


def _fake_scaled(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> Tensor:
    return _fake("scaled_matmul", a, b, bias, scale_a, scale_b)


def _save(name: str, ctx: Any, inputs: tuple[Tensor, ...], output: Tensor | None = None) -> None:
    a, b, bias = (*inputs, None)[:3]
    assert a is not None and b is not None
    ctx.product, ctx.bias_shape = Backward.of(name, a, b), None if bias is None else bias.shape
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    of_a, of_b = ctx.product.gradients(partial(route, "matmul"), grad, *ctx.saved_tensors)
    of_bias = grad.sum_to_size(ctx.bias_shape) if any(needs[2:]) else None
    return (of_a, of_b, of_bias, None)[: len(needs)]


class _Product(torch.autograd.Function):
    """A product with gradients, without the cost of going through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, name: str) -> Tensor:
        _save(name, ctx, (a, b, bias))
        return _compute(name, a, b, bias)

    backward = staticmethod(_backward)


def _under_autocast(name: str, *operands: Tensor | None) -> Tensor:
    cast = autocast(*operands)
    with torch._C._DisableAutocast():
        return getattr(torch.ops.tilecast, name).default(*cast)


def _flops(a: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    """Counts a product's FLOPs for PyTorch's `FlopCounterMode`, which passes shapes."""
    return 2 * math.prod(out_shape) * a[-1]


def _define(name: str, compute: Any, fake: Any) -> Any:
    schema = f"({_SIGNATURES[name]}) -> Tensor"
    operator = torch.library.custom_op(f"tilecast::{name}", compute, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    register_flop_formula(getattr(torch.ops.tilecast, name))(_flops)
    return operator


# The registrations last only as long as this object does.
_LIBRARY = torch.library.Library("tilecast", "FRAGMENT")
_define("scaled_matmul", _compute_scaled, _fake_scaled)
for _name in ("matmul", "bmm", "linear"):
    _operator = _define(_name, partial(_compute, _name), partial(_fake, _name))
    _operator.register_autograd(_backward, setup_context=partial(_save, _name))
    for _key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(_name, partial(_under_autocast, _name), _key)
