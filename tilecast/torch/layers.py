"""The public products and layers. Parameters have PyTorch's names, so keywords carry over."""

from __future__ import annotations

from threading import get_ident
from types import MethodType

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing as is_capturing
from torch.nn.functional import linear as linear_by_pytorch

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.torch.convolution import conv2d
from tilecast.torch.layer_shortcuts import LayerShortcut
from tilecast.torch.preparation import prepare
from tilecast.torch.routing import is_direct, is_plain, route, route_scaled
from tilecast.torch.stock import require_storage


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    return _product("matmul", input, other)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """As `torch.bmm`."""
    return _product("bmm", input, mat2)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. On a GPU, the kernel adds the bias."""
    return _product("linear", input, weight, bias)


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias` in bf16, for fp8 `a[..., M, K]` and `b[..., K, N]`.

    The scales are fp32: one value, or one for each row of `a` and each column of `b`. The bias
    is N values of bf16. It has no gradient.
    """
    return route_scaled(a, b, scale_a, scale_b, bias)


def _product(name: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    # Some of PyTorch's own products would read past the end of such a tensor.
    if is_direct(a, b, bias):
        require_storage(a, b, bias)
    return route(name, a, b, bias)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same arguments and state."""

    _shortcut: LayerShortcut | None = None
    # TorchScript would try to compile its type.
    __jit_ignored_attributes__ = ("_shortcut",)

    def forward(self, input: Tensor) -> Tensor:
        # Reading them as attributes takes longer than the rest of the way to PyTorch's operator.
        own = self._parameters
        try:
            weight, bias = own["weight"], own["bias"]
        except KeyError:
            weight, bias = self.weight, self.bias
        # Dynamo would compile each layer again if it saw the layer's shortcut.
        if type(input) is not Tensor or is_dynamo_compiling():
            return route("linear", input, weight, bias)
        # A model that is bound by its launches pays about 0.5% for each call that is made here.
        if (
            (shortcut := self._shortcut)
            and shortcut.calls_left > 0
            and shortcut.thread == get_ident()
            # Under `torch.jit.trace` it is a tensor, and comparing it would warn.
            and type(elements := input.numel()) is int
            and shortcut.elements == elements
            and not (is_grad_enabled() or (shortcut.has_kernel and is_capturing()))
        ):
            shortcut.calls_left -= 1
            shortcut.tally.on_pytorch += 1
            return linear_by_pytorch(input, weight, bias)
        return route("linear", input, weight, bias, layer=self)


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and state."""

    def forward(self, input: Tensor) -> Tensor:
        # As in `Linear`, this repays the time that finding the shortcut takes.
        own = self._parameters
        if type(input) is Tensor and "weight" in own and "bias" in own:
            return self._conv_forward(input, own["weight"], own["bias"])
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            margins = self._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, margins, self.padding_mode), (0, 0)
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)


def swap_linear(model: nn.Module) -> nn.Module:
    """Makes each `nn.Linear` of the model a `Linear`, in place, and returns the model.

    Subclasses are left alone, since they may compute something else.
    """
    _swap(model, nn.Linear, Linear)
    weights = (getattr(each, "weight", None) for each in model.modules() if type(each) is Linear)
    plain = (each for each in weights if isinstance(each, Tensor) and is_plain(each))
    for place, dtype in {(each.device, each.dtype) for each in plain if each.is_cuda}:
        prepare(place, dtype)
    return model


def swap_conv2d(model: nn.Module) -> nn.Module:
    """As `swap_linear`, for each `nn.Conv2d`."""
    return _swap(model, nn.Conv2d, Conv2d)


def _swap(model: nn.Module, theirs: type[nn.Module], ours: type[nn.Module]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    for module in model.modules():
        if type(module) is theirs:
            # The same object, so hooks, tied weights and optimisers' references all hold.
            module.__class__ = ours
            # accelerate's hooks keep the method that they wrap.
            for name, kept in list(vars(module).items()):
                if isinstance(kept, MethodType) and kept.__func__ is theirs.forward:
                    vars(module)[name] = MethodType(ours.forward, kept.__self__)
    return model
