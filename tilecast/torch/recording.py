"""Finding the products and convolutions that a model computes, and tuning them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilecast.engine.results import TuneResult
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.problem import Problem
from tilecast.torch.chooser import Policy
from tilecast.torch.convolution import ConvCall, forward_call, gradients, served_conv
from tilecast.torch.interception import come_back, is_intercepting, watched_by
from tilecast.torch.planner import current_planner, served_geometry
from tilecast.torch.routing import Backward, is_plain, needs_gradient
from tilecast.torch.snapshot import changes_undone
from tilecast.torch.stock import autocast, is_served, stock

_OURS = {
    getattr(torch.ops.tilecast, name).default: name
    for name in ("matmul", "bmm", "linear", "scaled_matmul")
}
_ADDMM = (torch.addmm, Tensor.addmm)
_PYTORCHS = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), "matmul"),
    **dict.fromkeys((torch.mm, Tensor.mm, *_ADDMM), "matmul"),
    **dict.fromkeys((torch.bmm, Tensor.bmm), "bmm"),
    nn.functional.linear: "linear",
}
_KEYWORDS = ("input", "other", "mat2", "weight", "bias")


def tune(
    model: Callable[..., object],
    example_inputs: Tensor | Sequence[object] | Mapping[str, object],
    *,
    backward: bool = False,
    mode: str = "guided",
    k: int | Literal["auto"] = 5,
    budget_s: float | None = None,
) -> list[TuneResult]:
    """Calls the model once, and tunes each distinct product and convolution that it computed.

    The inputs are a tensor, a tuple of arguments or a dict of keywords. With `backward`, those
    of the gradients are tuned too. `mode`, `k` and `budget_s` are those of
    `Selector.tune`, for each one. The model, the inputs and the random state are left as they were.
    """
    policy, planner = Policy.checked(mode, k, budget_s), current_planner()
    counts = {name: replace(tally) for name, tally in planner.tallies.items()}
    try:
        problems = recorded(model, example_inputs, backward)
        return [planner.chooser(place).tune(problem, policy) for place, problem in problems]
    finally:
        # The report is of the program's own calls.
        planner.tallies = counts
        planner.forget_plans()
        come_back()


def recorded(
    model: Callable[..., object], inputs: Any, backward: bool
) -> list[tuple[torch.device, Problem]]:
    """Calls the model once, and returns the distinct problems that it computed on each device."""
    if not callable(model):
        raise InvalidInputError(f"the model is a {type(model).__name__}; give a module or function")
    if not isinstance(inputs, Tensor | tuple | list | Mapping):
        raise InvalidInputError(
            f"the example inputs are of type {type(inputs).__name__}; give a tensor, a tuple of "
            "arguments or a dict of keywords"
        )
    if isinstance(inputs, Mapping):
        args, kwargs = _detached(((), dict(inputs)))
    else:
        args, kwargs = _detached(((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}))
    recorder = _Recorder(backward)
    come_back()
    with (
        _eager(),
        changes_undone(model, args, kwargs),
        torch.set_grad_enabled(backward),
        watched_by(recorder.note_both_ways),
        recorder,
    ):
        model(*args, **kwargs)
    planner = current_planner()
    # A kernel that must copy an operand runs only if the user insists on it.
    return [
        (place, problem)
        for (place, problem), needs_no_copy in recorder.problems.items()
        if needs_no_copy or planner.promises_kernel(planner.chooser(place), problem)
    ]


def _detached(inputs: Any) -> Any:
    """Cuts the inputs from the caller's autograd graph, which an in-place layer would rewrite."""

    def detach(x: Tensor) -> Tensor:
        if x.is_leaf and (x.requires_grad or not is_plain(x)):
            return x
        with torch.enable_grad():
            # A leaf that requires a gradient cannot be changed in place, and its clone can.
            alias = x.detach().requires_grad_().clone() if x.requires_grad else x.data
        vars(alias).update(vars(x))
        return alias

    # A tensor that is given twice stays one tensor: attention tests `query is key`.
    aliases = {id(x): detach(x) for x in tree_leaves(inputs) if isinstance(x, Tensor)}
    return tree_map_only(Tensor, lambda x: aliases[id(x)], inputs)


def _eager() -> AbstractContextManager[object]:
    """Turns `torch.compile` off. A compiled model would hide its calls, and be compiled again."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


def _unwatched() -> AbstractContextManager[None]:
    """For the recorder's own calls of PyTorch, which `enable` would otherwise note again."""
    return watched_by(lambda *_: None)


class _Recorder(TorchFunctionMode):
    """Notes each product and convolution, and lets PyTorch compute it, so nothing is compiled.

    The backward pass is worked out and not run, so no gradient changes and no hook fires.
    """

    def __init__(self, backward: bool) -> None:
        super().__init__()
        self._backward = backward
        # For each problem, whether some call of it needs no copy of an operand.
        self.problems: dict[tuple[torch.device, Problem], bool] = {}

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # PyTorch may copy an operand or add the bias apart, and so compute another problem than
        # our function of the same name. Under `enable`, PyTorch's is the one that will run.
        if func in _OURS or (func in _PYTORCHS and not is_intercepting()):
            with _unwatched():
                return self._product(func, args, kwargs)
        if func is torch.ops.tilecast.conv2d.default:
            a, b, bias, *settings = args
            call = ConvCall.of(settings)
            result = call.stock(a, b, bias)
            self._note_conv_both_ways(call, a, b, result)
            return result
        result = func(*args, **kwargs)
        if func is torch.conv2d:
            self._note_stock_conv(result, *args, **kwargs)
        return result

    def _product(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (name := _OURS.get(func)) == "scaled_matmul":
            a, b, scale_a, scale_b, bias = args
            self._note(name, a, b, bias, scale_a, scale_b)
            return stock(name, a, b, bias, scale_a, scale_b)
        result = stock(name, *args) if name else func(*args, **kwargs)
        if func in _ADDMM:
            # With an alpha or a beta, it is no product that we have a kernel for.
            if kwargs or len(args) != 3:
                return result
            args = (*args[1:], args[0])
        a, b, bias = (*args, *(kwargs[key] for key in _KEYWORDS if key in kwargs), None)[:3]
        if all(x is None or is_plain(x) for x in (a, b, bias)):
            a, b, bias = autocast(a, b, bias)
            self.note_both_ways(name or _PYTORCHS[func], a, b, bias, result)
        return result

    def note_both_ways(
        self, name: str, a: Tensor, b: Tensor, bias: Tensor | None, result: Tensor
    ) -> None:
        if self._note(name, a, b, bias) and self._backward and needs_gradient(a, b, None):
            saved = (a if b.requires_grad else None, b if a.requires_grad else None)
            with torch.no_grad(), torch._C._DisableAutocast(), _unwatched():
                Backward.of(name, a, b).gradients(self._note_matmul, result, *saved)

    def _note_stock_conv(
        self,
        result: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> None:
        if not all(each is None or is_plain(each) for each in (input, weight, bias)):
            return
        x, w, bias = autocast(input.unsqueeze(0) if input.dim() == 3 else input, weight, bias)
        assert x is not None and w is not None
        call = forward_call(x, w, bias, stride, padding, dilation, groups)
        if call and is_served(x, w, bias):
            self._note_conv_both_ways(call, x, w, result.view(call.shape))

    def _note_conv_both_ways(self, call: ConvCall, a: Tensor, b: Tensor, result: Tensor) -> None:
        self._note_conv(a, b, None, call)
        if self._backward and result.requires_grad:
            gradients(call, self._note_conv, result, a, b, (a.requires_grad, b.requires_grad))

    def _note_conv(self, a: Tensor, b: Tensor, bias: None, call: ConvCall) -> Tensor:
        if geometry := served_conv(call, a, b):
            self.problems[a.device, geometry.problem] = True
        return call.empty(a, "meta")

    def _note_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        self._note("matmul", a, b, None)
        return torch.matmul(a, b)

    def _note(self, name: str, a: Tensor, *rest: Tensor | None) -> bool:
        if geometry := served_geometry(name, a, *rest):
            key = (a.device, geometry.problem)
            self.problems[key] = self.problems.get(key) or not geometry.needs_copy
        return geometry is not None
