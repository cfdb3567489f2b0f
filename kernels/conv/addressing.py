"""What the convolution families share: sizes, alignments, kernel arguments and the reduction.

Throughout this folder, `x` is the input, `w` the filters and `y` the output of the forward pass. A
*tap* is one position in a filter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilecast.kernels.conv.problem import CONV_DTYPES, Conv
from tilecast.kernels.dtypes import DTYPES, Dtype
from tilecast.kernels.gemm.problem import VECTOR_BYTES
from tilecast.kernels.launch import Arguments, Launch, Passed, Region, buffer, launch_of, number
from tilecast.kernels.tiling import ceil_div

# Masked-off lanes of an edge tile count past a tensor's end, hence the margin.
_MOST_ELEMENTS = 2**31 - 2**20
# The kernels add a few coordinates together.
_MOST_COORDINATE = 2**28
# They also multiply two numbers below the stride.
_MOST_STRIDE = 2**15
_FEW_CHANNELS, _MANY_FLOPS = 32, 2**33
_VECTOR_LENGTHS: dict[str | None, int] = {
    name: VECTOR_BYTES // DTYPES[name].itemsize for name in CONV_DTYPES
}
_SUM_TILE = 1024
# From this many partials on, a block's threads also divide the partials among them. Otherwise too
# few threads would have work.
_MANY_SPLITS = 32


def element(problem: Conv) -> Dtype:
    """Returns the problem's element type."""
    assert problem.dtype, "the selector settles the dtype"
    return DTYPES[problem.dtype]


def vector(problem: Conv, run: int) -> int:
    """Returns the most elements that one aligned access can move, in rows of length `run`."""
    return math.gcd(run, vector_length(problem))


def power_of_two(count: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (count - 1).bit_length()


def is_pointwise(problem: Conv) -> bool:
    """Whether the filter is 1x1 with no padding, so that no access needs a bounds check."""
    return problem.filter == (1, 1) and problem.padding == (0, 0)


def is_strided(problem: Conv) -> bool:
    return problem.stride != (1, 1)


def suits_tensor_cores(problem: Conv, least_flops: int = _MANY_FLOPS) -> bool:
    """Whether they take most of the time: the layer is 16-bit, and neither thin nor small."""
    is_wide = min(problem.c, problem.k) > _FEW_CHANNELS * problem.groups
    return is_wide and problem.dtype != "fp32" and problem.flops >= least_flops


def loads_widely(problem: Conv) -> bool:
    """Whether the implicit GEMM reads both images with full-width loads, with no copy."""
    grain = problem.groups * vector_length(problem)
    return problem.layout == "NHWC" and problem.c % grain == problem.k % grain == 0


def offset_refusal(problem: Conv) -> str | None:
    """Returns why 32-bit index arithmetic cannot handle the problem, or None if it can."""
    if (most := max(problem.elements.values())) > _MOST_ELEMENTS:
        return f"has 32-bit offsets, and a tensor has {most:,} elements"
    extents = problem.size + problem.padding + problem.dilation
    if max(extents) > _MOST_COORDINATE or max(problem.stride) > _MOST_STRIDE:
        return "has 32-bit coordinates, and the size, padding, dilation or stride is too large"
    return None


def vector_length(problem: Conv) -> int:
    """Returns the number of elements in a 16-byte access."""
    return _VECTOR_LENGTHS[problem.dtype]


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def patch_depth(problem: Conv) -> int:
    """Returns the length of a patch: the inputs that one output element is a sum over."""
    return problem.c // problem.groups * math.prod(problem.filter)


def tensor(problem: Conv, name: str) -> Passed:
    """Returns a pointer argument to the named buffer."""
    return buffer(name, element(problem).triton_name)


def scratch(offset_bytes: int, kind: str = "fp32") -> Passed:
    """Returns a pointer argument into the workspace."""
    return Passed(Region("workspace", offset_bytes), f"*{kind}", multiple_of=16)


def aligned(value: int, multiple_of: int) -> Passed:
    return number(value, "i32", multiple_of)


def reciprocal(divisor: int) -> Passed:
    """Returns the magic number with which the kernels' `divide` divides by `divisor`.

    Its high half is a shift, and its low half is 2^shift / divisor, rounded up.
    """
    shift = 31 + (divisor - 1).bit_length()
    return number(shift << 32 | ceil_div(1 << shift, divisor), "i64")


def divisor(name: str, value: int, multiple_of: int = 1) -> dict[str, Passed]:
    """Returns the argument `name`, and its reciprocal as `by_name`."""
    return {name: aligned(value, multiple_of), f"by_{name}": reciprocal(value)}


def pair(name: str, values: Iterable[int], kind: str = "i32") -> dict[str, Passed]:
    """Returns the arguments `name_h` and `name_w`."""
    return {f"{name}_{axis}": number(x, kind) for axis, x in zip("hw", values, strict=True)}


def image_strides(name: str, channels: int, pixels: int, last: bool, vector: int) -> Arguments:
    """Returns a tensor's strides.

    `vector` is the access width: along the channels if they come `last`, or else along the pixels.
    """
    return {
        f"{name}_image": aligned(channels * pixels, vector),
        f"{name}_pixel": aligned(channels, vector) if last else 1,
        f"{name}_channel": 1 if last else aligned(pixels, vector),
    }


def sum_partials(
    problem: Conv, size: int, splits: int, offset_bytes: int = 0, padded: int = 0
) -> Launch:
    """Returns the launch that adds up split-K partials of `size` elements each.

    If `padded` is not 0, the partials are channels-last filters padded to that many channels, and
    the launch also restores their layout.
    """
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
