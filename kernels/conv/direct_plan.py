"""How the direct kernels divide a convolution, and the launches that follow from that."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecast.kernels.conv.addressing import (
    aligned,
    divisor,
    element,
    image_strides,
    is_strided,
    pair,
    scratch,
    sum_partials,
    tensor,
    vector,
)
from tilecast.kernels.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Conv
from tilecast.kernels.dtypes import DTYPES, Dtype
from tilecast.kernels.family import Config
from tilecast.kernels.launch import Arguments, Launch, Passed, launch_of, number
from tilecast.kernels.tiling import (
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    Column,
    ceil_div,
)

_TRANSPOSED_TILE = (16, 32)


class DirectPlan(NamedTuple):
    """A convolution seen as a matrix of pixels by channels, each element with a short sum."""

    problem: Conv

    @property
    def to_weights(self) -> bool:
        return self.problem.direction == BACKWARD_WEIGHTS

    @property
    def is_last(self) -> bool:
        """Whether the channels come last in memory."""
        return self.problem.layout == "NHWC"

    @property
    def grouping(self) -> str:
        p = self.problem
        return "depthwise" if p.groups == p.c == p.k else "single" if p.groups == 1 else "gathered"

    @property
    def channels(self) -> int:
        """The channels that the tiles cover, in all groups."""
        return self.problem.c if self.problem.direction == BACKWARD_DATA else self.problem.k

    @property
    def depth(self) -> int:
        """The channels of the other image that each of `channels` is connected to."""
        p = self.problem
        return (p.k if p.direction == BACKWARD_DATA else p.c) // p.groups

    @property
    def taps(self) -> int:
        return math.prod(self.problem.filter)

    @property
    def is_phased(self) -> bool:
        """Whether it is a strided backward-data pass, which runs in phases.

        A phase is a set of input pixels that are whole strides apart, and so meet the same taps.
        """
        return self.problem.direction == BACKWARD_DATA and is_strided(self.problem)

    @property
    def phases(self) -> int:
        return math.prod(self.problem.stride) if self.is_phased else 1

    @property
    def walked(self) -> tuple[int, ...]:
        """The height and width that the tiles cover in one image, in one phase."""
        p = self.problem
        backward = p.direction == BACKWARD_DATA
        return tuple(map(ceil_div, p.size, p.stride)) if backward else p.out_size

    @property
    def pixels(self) -> int:
        return self.problem.n * math.prod(self.walked)

    @property
    def vector(self) -> int:
        """The width of image accesses. It is 1 in NCHW, where taps shift rows out of alignment."""
        return vector(self.problem, self.channels) if self.is_last else 1

    @property
    def filter_vector(self) -> int:
        """The width of the loads of weights, or 0 if they are not adjacent."""
        p = self.problem
        in_place = self.is_last and self.grouping == "single" and p.direction == BACKWARD_DATA
        return vector(p, self.channels) if self.copy_dtype or in_place else 0

    @property
    def unroll(self) -> int:
        """The taps to unroll. The common 3-wide depthwise filters get binaries of their own."""
        p = self.problem
        is_common = self.grouping == "depthwise" and (p.filter[1], p.dilation[1]) == (3, 1)
        return p.filter[1] if is_common else 1

    @property
    def copy_dtype(self) -> Dtype | None:
        """The type of the filters' transposed copy, or None if no copy is made.

        In the copy, a tile's weights for one tap are adjacent. Where each thread reads all of them,
        an fp32 copy saves it the conversions.
        """
        p, full = self.problem, DTYPES["fp32"]
        if self.to_weights or p.elements["w"] * full.itemsize > MAX_WORKSPACE_BYTES:
            return None
        if self.grouping == "depthwise":
            return element(p) if self.is_last else full
        return full if self.grouping == "single" and p.direction == FORWARD else None

    def blocks(
        self, block_pixels: Column, block_channels: Column, span: Column, splits: Column
    ) -> Column:
        across = ceil_div(self.channels, block_channels)
        if self.to_weights:
            return across * ceil_div(self.taps * self.depth, span) * splits
        return across * ceil_div(self.pixels, block_pixels) * self.phases

    def workspace_bytes(self, splits: Column) -> Column:
        if self.to_weights:
            return splits * self.problem.elements["w"] * PARTIAL_SUM_BYTES
        return self.problem.elements["w"] * self.copy_dtype.itemsize if self.copy_dtype else 0


def direct_launches(config: Config, plan: DirectPlan, bias: bool) -> list[Launch]:
    p, splits = plan.problem, config["split_k"]
    tile = {knob: config[knob] for knob in ("block_pixels", "block_channels")}
    blocks = plan.blocks(config["block_pixels"], config["block_channels"], config["span"], splits)
    grid = (int(blocks), 1)
    shared = {**tile, "grouping": plan.grouping, "last": plan.is_last}
    if plan.to_weights:
        arguments = {**_gathering(config, plan), **shared}
        gather = launch_of("conv_direct.gather_weights", grid, arguments, config["num_warps"])
        return [gather, sum_partials(p, p.elements["w"], splits)]
    arguments = {**_sliding(config, plan, bias and p.direction == FORWARD), **shared}
    slide = launch_of("conv_direct.slide", grid, arguments, config["num_warps"])
    return [_transpose(plan), slide] if plan.copy_dtype else [slide]


def _filters(plan: DirectPlan) -> Passed:
    return scratch(0, plan.copy_dtype.triton_name) if plan.copy_dtype else tensor(plan.problem, "b")


def _transpose(plan: DirectPlan) -> Launch:
    """Returns the launch that transposes the filters.

    It reuses the repack kernel, with the filters as channels and their weights as pixels.
    """
    p, count = plan.problem, plan.taps * plan.depth
    block_pixels, block_channels = _TRANSPOSED_TILE
    arguments: Arguments = {
        "source": tensor(p, "b"),
        "target": _filters(plan),
        "count": number(count),
        "channels": number(p.k),
        "padded": number(p.k),
        **divisor("pixels", count),
        **image_strides("source", p.k, count, False, 1),
        "block_pixels": block_pixels,
        "block_channels": block_channels,
        "pixel_vector": 1,
        "last": False,
        **dict.fromkeys(("width", "by_width", "step_down", "step_right")),
    }
    blocks = ceil_div(count, block_pixels) * ceil_div(p.k, block_channels)
    return launch_of("conv_repack.repack", (blocks, 1), arguments)


def _sizes(plan: DirectPlan) -> Arguments:
    return {
        "m": number(plan.pixels),
        "n": aligned(plan.channels, plan.filter_vector or plan.vector),
        "depth": 1 if plan.grouping == "depthwise" else number(plan.depth),
    }


def _walk(config: Config, plan: DirectPlan) -> Arguments:
    """Returns the divisors with which a block finds its tile, and a thread its pixel."""
    return {
        **divisor("tiles_n", ceil_div(plan.channels, config["block_channels"])),
        **divisor("members", plan.channels // plan.problem.groups),
        **divisor("pixels", math.prod(plan.walked)),
        **divisor("width", plan.walked[1]),
    }


def _lifts(plan: DirectPlan) -> list[int]:
    """Returns the number of whole strides that a filter spans, along each axis."""
    p = plan.problem
    axes = zip(p.filter, p.dilation, p.stride, strict=True)
    return [ceil_div((taps - 1) * gap, step) for taps, gap, step in axes]


def _window(plan: DirectPlan, name: str) -> Arguments:
    """Returns the arguments by which pixel `p` reads `p * step + origin + tap * gap`."""
    p = plan.problem
    size, steps, origins, gaps = p.size, p.stride, [-pad for pad in p.padding], list(p.dilation)
    if p.direction == BACKWARD_DATA:
        size, steps, gaps = p.out_size, (1, 1), [-gap for gap in gaps]
        origins = [-lift for lift in _lifts(plan)] if plan.is_phased else list(p.padding)
    return {
        f"{name}_height": number(size[0]),
        f"{name}_width": number(size[1]),
        **pair("step", steps),
        **pair("origin", origins),
        "gap_h": number(gaps[0]),
        "gap_w": gaps[1] if plan.unroll > 1 else number(gaps[1]),
    }


def _strides(plan: DirectPlan, name: str, image: str) -> Arguments:
    p = plan.problem
    channels, size = (p.c, p.size) if image == "x" else (p.k, p.out_size)
    is_wide = plan.grouping == "depthwise" or image != p.roles[0]
    return image_strides(
        name, channels, math.prod(size), plan.is_last, plan.vector if is_wide else 1
    )


def _filter_strides(plan: DirectPlan) -> Arguments:
    p, channels = plan.problem, plan.problem.c // plan.problem.groups
    by_filter = plan.taps * channels
    by_channel, by_tap = (1, channels) if plan.is_last else (plan.taps, 1)
    column, depth = by_filter, by_channel
    if plan.copy_dtype:
        depth, by_tap = by_channel * p.k, by_tap * p.k
    elif p.direction == BACKWARD_DATA and plan.grouping != "depthwise":
        column, depth = depth, column
    return {
        "b_group": number(p.k // p.groups * by_filter),
        "b_column": 1 if plan.filter_vector else number(column),
        "b_depth": aligned(depth, plan.filter_vector or 1),
        "b_tap": aligned(by_tap, plan.filter_vector or 1),
    }


def _sliding(config: Config, plan: DirectPlan, bias: bool) -> Arguments:
    """Returns the arguments of the forward and backward-data kernel."""
    p = plan.problem
    axes = zip(p.padding, _lifts(plan), p.stride, strict=True)
    phasing = {
        **divisor("phases_h", p.stride[0]),
        **divisor("phases_w", p.stride[1]),
        **pair("reach", (pad + lift * step for pad, lift, step in axes)),
        "c_height": number(p.size[0]),
        "c_width": number(p.size[1]),
    }
    return {
        "a": tensor(p, "a"),
        "b": _filters(plan),
        "c": tensor(p, "c"),
        "bias": tensor(p, "bias") if bias else None,
        **_sizes(plan),
        **_walk(config, plan),
        "taps_h": number(p.filter[0]),
        "taps_w": plan.unroll if plan.unroll > 1 else number(p.filter[1]),
        **_window(plan, "a"),
        **_strides(plan, "a", p.roles[0]),
        **_filter_strides(plan),
        **_strides(plan, "c", p.roles[2]),
        "unroll": plan.unroll,
        **(phasing if plan.is_phased else dict.fromkeys(phasing)),
    }


def _gathering(config: Config, plan: DirectPlan) -> Arguments:
    """Returns the arguments of the backward-weights kernel."""
    p, block = plan.problem, config["block_pixels"]
    return {
        "x": tensor(p, "a"),
        "y": tensor(p, "b"),
        "partials": scratch(0),
        **_sizes(plan),
        "split_length": number(ceil_div(ceil_div(plan.pixels, block), config["split_k"]) * block),
        **divisor("spans", ceil_div(plan.taps * plan.depth, config["span"])),
        **_walk(config, plan),
        **divisor("taps", plan.taps),
        **divisor("taps_w", p.filter[1]),
        **_window(plan, "x"),
        **_strides(plan, "x", "x"),
        **_strides(plan, "y", "y"),
        "span": config["span"],
        "unroll": math.gcd(plan.unroll, config["span"]),
    }
