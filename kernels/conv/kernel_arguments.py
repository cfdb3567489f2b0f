"""Arguments that the direct and implicit kernels share, and the launch that sums their splits."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilecast.kernels.conv.addressing import element
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.launch import Arguments, Launch, Passed, Region, buffer, launch_of, number
from tilecast.kernels.tiling import ceil_div

_SUM_TILE = 1024
# With this many planes, a block's threads take different ones, or too few would have work.
_MANY_SPLITS = 32


def tensor(problem: Conv, name: str) -> Passed:
    return buffer(name, element(problem).triton_name)


def scratch(offset_bytes: int, kind: str = "fp32") -> Passed:
    return Passed(Region("workspace", offset_bytes), f"*{kind}", multiple_of=16)


def aligned(value: int, multiple_of: int) -> Passed:
    return number(value, "i32", multiple_of)


def reciprocal(divisor: int) -> Passed:
    """For `divide`: a shift in the high half, and 2^shift / divisor, rounded up, in the low."""
    shift = 31 + (divisor - 1).bit_length()
    return number(shift << 32 | ceil_div(1 << shift, divisor), "i64")


def divisor(name: str, value: int, multiple_of: int = 1) -> dict[str, Passed]:
    return {name: aligned(value, multiple_of), f"by_{name}": reciprocal(value)}


def pair(name: str, values: Iterable[int], kind: str = "i32") -> dict[str, Passed]:
    return {f"{name}_{axis}": number(x, kind) for axis, x in zip("hw", values, strict=True)}


def image_strides(name: str, channels: int, pixels: int, last: bool, vector: int) -> Arguments:
    """`vector` is along the channels if they come `last`, and along the pixels if not."""
    return {
        f"{name}_image": aligned(channels * pixels, vector),
        f"{name}_pixel": aligned(channels, vector) if last else 1,
        f"{name}_channel": 1 if last else aligned(pixels, vector),
    }


def sum_shares(
    problem: Conv, size: int, splits: int, offset_bytes: int = 0, padded: int = 0
) -> Launch:
    """Given `padded`, each plane holds filters with their channels last, and so many of those."""
    block_splits = _MANY_SPLITS if splits >= _MANY_SPLITS else 1
    block = _SUM_TILE // block_splits
    arguments: Arguments = {
        "partials": scratch(offset_bytes),
        "c": tensor(problem, "c"),
        "size": aligned(size, 1 if size % 4 else 4),
        "splits": number(splits),
        "block": block,
        "block_splits": block_splits,
    }
    names = ("taps", "channels", "padded", "c_tap", "c_channel")
    taps, channels = math.prod(problem.filter), problem.c // problem.groups
    strides = (channels, 1) if problem.layout == "NHWC" else (1, taps)
    order = zip(names, (taps, channels, padded, *strides), strict=True)
    arguments = {**arguments, **{name: number(x) if padded else None for name, x in order}}
    return launch_of("conv_sum.sum_shares", (ceil_div(size, block), 1), arguments)
