"""One direction of a 2-D convolution, as PyTorch's tensors and arguments describe it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilecast.kernels.conv.problem import BACKWARD_DATA, FORWARD, ROLES, Conv
from tilecast.torch.geometry import Geometry, Reformat

_WRITING = {roles[2]: direction for direction, roles in ROLES.items()}


class ConvCall(NamedTuple):
    """All but the tensors `a` and `b`, which are the two that its direction reads."""

    direction: str
    # The result's.
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool

    @classmethod
    def of(cls, settings: Sequence[Any]) -> ConvCall:
        """From the operator's arguments, which hold lists."""
        return cls._make(tuple(each) if isinstance(each, list) else each for each in settings)

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def empty(self, like: Tensor, device: str | None = None) -> Tensor:
        kind: dict[str, Any] = {"dtype": like.dtype, "device": device or like.device}
        return torch.empty(self.shape, memory_format=self.memory_format, **kind)

    def gradient(self, role: str, shape: Sequence[int]) -> ConvCall:
        """The call for an operand's gradient. The result's gradient takes the result's role."""
        return self._replace(direction=_WRITING[role], shape=tuple(shape))

    def fits(self, a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
        if self.direction not in ROLES or (bias is not None and self.direction != FORWARD):
            return False
        given = dict(zip(ROLES[self.direction], (a, b, self.empty(a, "meta")), strict=True))
        settings = (self.stride, self.padding, self.dilation, self.groups)
        forward = forward_call(given["x"], given["w"], bias, *settings)
        return forward is not None and forward.shape == given["y"].shape

    def geometry(self, a: Tensor, b: Tensor) -> Geometry:
        shapes = dict(zip(ROLES[self.direction], (a.shape, b.shape, self.shape), strict=True))
        (n, c, *size), (k, _, *taps) = shapes["x"], shapes["w"]
        problem = Conv(
            *(n, c, size, k, taps),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            direction=self.direction,
            layout="NHWC" if self.channels_last else "NCHW",
            dtype=a.dtype,
        )
        dense = Reformat(self.memory_format)
        return Geometry(problem, self.shape, dense, dense, strides=self.empty(a, "meta").stride())

    def stock(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """By PyTorch's own operator."""
        window = (self.stride, self.padding, self.dilation)
        if self.direction == FORWARD:
            result = torch.conv2d(a, b, bias, *window, self.groups)
        else:
            # It reads only the shape and the layout of the tensor whose gradient it gives.
            given = dict(zip(ROLES[self.direction], (a, b, self.empty(a)), strict=True))
            of_data = self.direction == BACKWARD_DATA
            result = torch.ops.aten.convolution_backward(
                *(given["y"], given["x"], given["w"], None, *window),
                *(False, (0, 0), self.groups, (of_data, not of_data, False)),
            )[0 if of_data else 1]
        return result.contiguous(memory_format=self.memory_format)


def forward_call(
    x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: Any
) -> ConvCall | None:
    """None for what is left to PyTorch, whether it then computes or objects."""
    if x.dim() != 4 or w.dim() != 4 or not (x.numel() and w.numel()):
        return None
    n, c, height, width = x.shape
    k, depth, rows, columns = w.shape
    stride, dilation = _pair(stride, 1), _pair(dilation, 1)
    if not (stride and dilation and _is_count(groups, 1) and c == depth * groups) or k % groups:
        return None
    reach = (dilation[0] * (rows - 1), dilation[1] * (columns - 1))
    if padding == "same" and stride == (1, 1) and not (reach[0] % 2 or reach[1] % 2):
        padding = (int(reach[0]) // 2, int(reach[1]) // 2)
    padding = _pair(0 if padding == "valid" else padding, 0)
    if not padding or (bias is not None and bias.shape != (k,)):
        return None
    height = (height + 2 * padding[0] - reach[0] - 1) // stride[0] + 1
    width = (width + 2 * padding[1] - reach[1] - 1) // stride[1] + 1
    if height < 1 or width < 1:
        return None
    # As in PyTorch, either operand's layout carries over to the result.
    channels_last = _is_channels_last(x) or _is_channels_last(w)
    shape = (n, k, height, width)
    return ConvCall(FORWARD, shape, stride, padding, dilation, groups, channels_last)


def _is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's own rule. A caller may `view` the result, so it must be laid out alike."""
    sizes, strides = tensor.shape, tensor.stride()
    span = 1
    for axis in (1, 3, 2, 0):
        # Where one image would fit either layout, it counts as channels first.
        if strides[axis] < span or (axis == 0 and span == strides[1]):
            return False
        span = strides[axis] * sizes[axis]
    return True


def _pair(given: Any, least: int) -> tuple[int, int] | None:
    if not isinstance(given, tuple | list):
        given = (given,)
    is_valid = 0 < len(given) < 3 and _is_count(given[0], least) and _is_count(given[-1], least)
    return (given[0], given[-1]) if is_valid else None


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least
