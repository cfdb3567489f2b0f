"""The arguments of the implicit GEMM's kernels."""

from __future__ import annotations

import math

from tilecast.kernels.conv.addressing import (
    aligned,
    divisor,
    element,
    image_strides,
    is_pointwise,
    pair,
    reciprocal,
    scratch,
    tensor,
    vector,
)
from tilecast.kernels.conv.implicit_plan import ImplicitPlan, copy_tile
from tilecast.kernels.conv.problem import (
    BACKWARD_DATA,
    ROLES,
)
from tilecast.kernels.family import Config
from tilecast.kernels.launch import Arguments, Launch, Passed, launch_of, number
from tilecast.kernels.tiling import ceil_div

# Every `block_k` is a multiple of this.
_LEAST_STEP = 16


def _stored(plan: ImplicitPlan, name: str) -> Passed:
    return tensor(plan.problem, "abc"[ROLES[plan.problem.direction].index(name)])


def operand_pointer(plan: ImplicitPlan, name: str) -> Passed:
    """Returns a pointer to the tensor's repacked copy if it has one, or else to the tensor."""
    if copy := plan.copies.get(name):
        return scratch(copy.offset_bytes, element(plan.problem).triton_name)
    return _stored(plan, name)


def repack_launch(plan: ImplicitPlan, name: str) -> Launch:
    """Returns the launch that copies a tensor to the workspace, channels last."""
    p, copy = plan.problem, plan.copies[name]
    skips, last = name == "x" and plan.subsampled, p.layout == "NHWC"
    pixels = math.prod(p.size) if skips else copy.pixels
    along = 1 if skips or last else vector(p, pixels)
    block_pixels, block_channels = copy_tile(copy)
    count = copy.images * copy.pixels
    steps = divisor("width", p.out_size[1]) | {
        "step_down": number(min(p.stride[0], p.size[0]) * p.size[1]),
        "step_right": number(p.stride[1]),
    }
    arguments: Arguments = {
        "source": _stored(plan, name),
        "target": operand_pointer(plan, name),
        "count": aligned(count, along),
        "channels": number(copy.channels),
        "padded": aligned(copy.padded, vector(p, copy.padded)),
        **divisor("pixels", copy.pixels, along),
        **image_strides("source", copy.channels, pixels, last, along),
        "block_pixels": block_pixels,
        "block_channels": block_channels,
        "pixel_vector": along,
        "last": last,
        **(steps if skips else dict.fromkeys(steps)),
    }
    blocks = ceil_div(count, block_pixels) * ceil_div(copy.padded, block_channels)
    return launch_of("conv_repack.repack", (blocks, 1), arguments)


def _walk(config: Config, plan: ImplicitPlan) -> Arguments:
    """Returns the divisors with which a block finds its tile, and a row its pixel."""
    _, n, k = plan.sizes
    steps = ceil_div(ceil_div(k, config["block_k"]), config["split_k"])
    return {
        "split_length": aligned(steps * config["block_k"], _LEAST_STEP),
        **divisor("tiles_n", ceil_div(n, config["block_n"])),
        **divisor("groups", plan.problem.groups),
        **divisor("pixels", math.prod(plan.walked), plan.loop.pixel_vector),
        **divisor("width", plan.walked[1]),
    }


def _window(plan: ImplicitPlan, name: str) -> Arguments:
    """Returns the arguments by which pixel `p` reads `p * step + origin + tap * gap`."""
    p = plan.problem
    size, steps, origins, gaps = p.size, p.stride, tuple(-pad for pad in p.padding), p.dilation
    if p.direction == BACKWARD_DATA:
        size, steps, origins = p.out_size, (1, 1), p.padding
        axes = zip(p.dilation, plan.periods, p.stride, strict=True)
        gaps = tuple(-gap * period // step for gap, period, step in axes)
    return {
        f"{name}_height": number(size[0]),
        f"{name}_width": number(size[1]),
        **pair("step", steps),
        **pair("origin", origins),
        **pair("gap", gaps),
    }


def _strides(plan: ImplicitPlan, name: str, image: str) -> Arguments:
    p = plan.problem
    channels = plan.channels * p.groups if image == "x" else p.k
    pixels = math.prod(p.size if image == "x" and not plan.subsampled else p.out_size)
    return image_strides(name, channels, pixels, plan.is_last(image), plan.loop.image_vector(image))


def convolve_arguments(config: Config, plan: ImplicitPlan) -> Arguments:
    """Returns the arguments of the forward and backward-data kernel."""
    p, (m, n, _) = plan.problem, plan.sizes
    read, _, written = ROLES[p.direction]
    backward, a_last, c_last = read == "y", plan.is_last(read), plan.is_last(written)
    channels = plan.filters if backward else plan.channels
    depth_vector = plan.loop.image_vector(read) if a_last else 1
    w_vector, filter_size = plan.loop.filter_vector, plan.taps * plan.channels
    by_filter = aligned(filter_size, w_vector)
    if not backward:
        w_strides: Arguments = {"b_column": by_filter, "b_channel": 1, "b_tap": None}
    elif a_last or is_pointwise(p):
        w_strides = {"b_column": 1, "b_channel": by_filter, "b_tap": aligned(n, w_vector)}
    else:
        w_strides = {"b_column": number(plan.taps), "b_channel": by_filter, "b_tap": 1}
    # Forward in NCHW, a filter is one run of channels, each with all of its taps.
    is_run = not (a_last or backward)
    c_vector = plan.loop.image_vector(written)
    return {
        "m": aligned(m, plan.loop.pixel_vector),
        "n": aligned(n, w_vector if backward else c_vector if c_last else 1),
        "channels": aligned(channels, vector(p, channels) if is_run else depth_vector),
        **_walk(config, plan),
        **divisor("inner", plan.taps if is_run else channels, depth_vector),
        **pair("taps", p.filter),
        "by_taps_w": reciprocal(ceil_div(p.filter[1], plan.periods[1])),
        **_window(plan, "a"),
        **_strides(plan, "a", read),
        "b_group": aligned(plan.filters * filter_size, w_vector),
        **w_strides,
        "c_split": aligned(plan.partial_size, c_vector),
        **_strides(plan, "c", written),
        "backward": backward,
        "pointwise": is_pointwise(p),
        "dense": plan.loop.is_dense,
        "a_last": a_last,
        "c_last": c_last,
        "pixel_vector": plan.loop.pixel_vector,
        "depth_vector": depth_vector,
        **_phasing(plan),
    }


def _phasing(plan: ImplicitPlan) -> Arguments:
    p = plan.problem
    axes = zip(p.stride, p.dilation, plan.periods, strict=True)
    inverses = (pow(gap // math.gcd(step, gap), -1, period) for step, gap, period in axes)
    arguments = {
        **pair("phases", plan.phases),
        "c_height": number(p.size[0]),
        "c_width": number(p.size[1]),
        **pair("stride", p.stride),
        **pair("dilation", p.dilation),
        **pair("period", plan.periods),
        **pair("inverse", inverses),
        "by_fewer_taps_w": reciprocal(max(p.filter[1] // plan.periods[1], 1)),
    }
    return arguments if plan.loop.is_phased else dict.fromkeys(arguments)


def correlate_arguments(config: Config, plan: ImplicitPlan) -> Arguments:
    """Returns the arguments of the backward-weights kernel."""
    p, (m, n, k) = plan.problem, plan.sizes
    x_last, y_last = plan.is_last("x"), plan.is_last("y")
    column_vector = plan.loop.x_vector if x_last else 1
    return {
        "m": aligned(m, plan.loop.y_vector if y_last else 1),
        "n": aligned(n, plan.loop.filter_vector),
        "k": aligned(k, plan.loop.pixel_vector),
        "channels": aligned(plan.channels, column_vector),
        **_walk(config, plan),
        **divisor("inner", plan.channels if x_last else plan.taps, column_vector),
        **divisor("taps_w", p.filter[1]),
        **_window(plan, "x"),
        **_strides(plan, "x", "x"),
        **_strides(plan, "y", "y"),
        "pointwise": is_pointwise(p),
        "dense": plan.loop.is_dense,
        "x_last": x_last,
        "y_last": y_last,
        "pixel_vector": plan.loop.pixel_vector,
        "column_vector": column_vector,
    }
