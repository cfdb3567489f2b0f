"""How the implicit GEMM sees a convolution: its sizes, its loads, and what it repacks."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple

from tilecast.kernels.conv.addressing import (
    element,
    is_pointwise,
    is_strided,
)
from tilecast.kernels.conv.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    ROLES,
    Conv,
    Extents,
)
from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm, Variant
from tilecast.kernels.gemm.tiled_cost import ASYNC_COPY_BYTES
from tilecast.kernels.tiling import PARTIAL_SUM_BYTES, ceil_div

_REGION_BYTES = 256
# Up to this many channels are padded only to this many, which halves a first layer's work.
_FEW_CHANNELS = 4
# An operand whose loads are already this wide gains too little from a copy.
_WIDE_ENOUGH_BYTES = 8
# The most elements in an access, of any dtype.
_LONGEST_VECTOR = 8
_COPY_TILE = 4096
_COPY_CHANNELS = (4, 16, 64)


class Copy(NamedTuple):
    """A tensor's channels-last copy in the workspace, shaped `[images, pixels, padded]`."""

    images: int
    pixels: int
    channels: int
    padded: int
    offset_bytes: int


class Loop(NamedTuple):
    """How the main loop loads, which decides its cost. Many layers share one."""

    # That of a plain GEMM which lays out and loads its tiles in the same way.
    variant: Variant
    # The widths of the accesses that run along pixels, and of the GEMM's to each tensor.
    pixel_vector: int
    x_vector: int
    y_vector: int
    filter_vector: int
    to_weights: bool
    is_pointwise: bool
    # Whether the GEMM reads consecutive pixels of its image, with no gather.
    is_dense: bool
    # Whether it is strided backward-data, run in phases of pixels whole strides apart.
    is_phased: bool
    repacks: bool
    # Whether the GEMM writes repacked filters, whose layout the reduction must restore.
    reorders: bool
    # Whether the gathered image's loads are too narrow to be prefetched.
    is_narrow: bool

    def image_vector(self, tensor: str) -> int:
        return self.x_vector if tensor == "x" else self.y_vector


@cache
def _loop(
    dtype: str,
    direction: str,
    layout: str,
    copied: tuple[str, ...],
    pointwise: bool,
    strided: bool,
    is_padded: bool,
    has_taps: bool,
    *alignments: int,
) -> Loop:
    """`alignments` are those of an image's pixels, and of a group's channels and filters."""
    backward, to_weights = direction == BACKWARD_DATA, direction == BACKWARD_WEIGHTS
    # The copy of `x` leaves out the pixels that a stride skips.
    is_dense = pointwise and ("x" in copied or backward or not strided)
    is_phased, itemsize = backward and strided, DTYPES[dtype].itemsize
    x_last, y_last = (layout == "NHWC" or tensor in copied for tensor in "xy")
    by_pixel, by_channel, by_filter = (min(each, VECTOR_BYTES // itemsize) for each in alignments)
    # Whether the accesses to each image run along its pixels, where its channels are not last.
    x_along = not x_last and (not is_phased if backward else is_dense)
    y_along = not y_last and (is_dense or not backward)
    pixel = by_pixel if y_along or (x_along and direction != FORWARD) else 1
    x = by_channel if x_last else pixel if x_along else 1
    y = by_filter if y_last else pixel if y_along else 1
    w = 1 if backward and not (y_last or pointwise) else by_channel
    if direction == FORWARD:
        variant = Variant(dtype, "NT" if x_last else "TT", x, y, w, False)
    elif backward:
        variant = Variant(dtype, "NN" if y_last else "TN", y, w, y, False)
    else:
        sides = ("T" if y_last else "N") + ("N" if x_last else "T")
        variant = Variant(dtype, sides, y, x if x_last else w, y if x_last else x, False)
    reorders = to_weights and "x" in copied and (is_padded or (layout == "NCHW" and has_taps))
    is_narrow = (y if backward else x) * itemsize < ASYNC_COPY_BYTES
    flags = (to_weights, pointwise, is_dense, is_phased, bool(copied), reorders, is_narrow)
    return Loop(variant, pixel, x, y, w, *flags)


class ImplicitPlan:
    """Each lookup makes one, so its facts are worked out together."""

    def __init__(
        self, problem: Conv, copies: dict[str, Copy], size: int, channels: int, subsampled: bool
    ) -> None:
        p = self.problem = problem
        # By the tensor's name, and their bytes in all.
        self.copies, self.copied_bytes = copies, size
        # The channels in one group of `x`, with any padding.
        self.channels = channels
        self.filters = filters = p.k // p.groups
        # Whether the copy of `x` holds only the pixels that a strided 1x1 filter reads.
        self.subsampled = subsampled
        self.taps = taps = math.prod(p.filter)
        backward, strided = p.direction == BACKWARD_DATA, is_strided(p)
        # Along each axis: the phases, the distance between the taps that reach one phase, and the
        # pixels that the GEMM covers in one image and phase.
        self.phases: Extents = (1, 1)
        self.periods: Extents = (1, 1)
        self.walked, self.entries = p.size if backward else p.out_size, p.groups
        if backward and strided:
            axes = zip(p.stride, p.dilation, strict=True)
            self.periods = tuple(step // math.gcd(step, gap) for step, gap in axes)
            self.phases = tuple(map(min, p.stride, p.size))
            self.walked = tuple(map(ceil_div, p.size, p.stride))
            self.entries *= math.prod(self.phases)
            taps = math.prod(map(ceil_div, p.filter, self.periods))
        area = math.prod(self.walked)
        # M, N and K for one group and the phase that has most taps, and one split-K partial's size.
        if p.direction == FORWARD:
            self.sizes, self.partial_size = (p.n * area, filters, taps * channels), p.elements["y"]
        elif backward:
            self.sizes, self.partial_size = (p.n * area, channels, taps * filters), p.elements["x"]
        else:
            self.sizes = filters, taps * channels, p.n * area
            self.partial_size = p.k * taps * channels
        self.loop = _loop(
            p.dtype,
            p.direction,
            p.layout,
            tuple(copies),
            is_pointwise(p),
            strided,
            channels * p.groups != p.c,
            self.taps > 1,
            math.gcd(area, _LONGEST_VECTOR),
            math.gcd(channels, _LONGEST_VECTOR),
            math.gcd(filters, _LONGEST_VECTOR),
        )

    def is_last(self, tensor: str) -> bool:
        """Whether the GEMM reads or writes the tensor with its channels last."""
        return self.problem.layout == "NHWC" or tensor in self.copies

    def tiles(self, block_m: int, block_n: int) -> int:
        m, n, _ = self.sizes
        return -(-m // block_m) * -(-n // block_n) * self.entries

    def gemm(self) -> Gemm:
        """The plain GEMM with the same work. With phases, K is their mean."""
        (m, n, k), variant = self.sizes, self.loop.variant
        if self.loop.is_phased:
            k = min(k, ceil_div(self.taps * self.filters, math.prod(self.phases)))
        return Gemm(m, n, k, variant.dtype, variant.layout, self.entries)

    def has_reduction(self, splits: int) -> bool:
        return splits > 1 or self.loop.reorders

    def workspace_bytes(self, splits: int) -> int:
        partials = self.has_reduction(splits) * splits
        return self.copied_bytes + partials * self.partial_size * PARTIAL_SUM_BYTES


@lru_cache(maxsize=8)
def plans_of(problem: Conv) -> tuple[ImplicitPlan, ImplicitPlan]:
    """Returns the plan for each value of `repack`. With 1, what needs narrow loads is copied."""
    in_place = ImplicitPlan(problem, {}, 0, problem.c // problem.groups, False)
    return in_place, _repacked(in_place)


def _repacked(in_place: ImplicitPlan) -> ImplicitPlan:
    p, channels, loop = in_place.problem, in_place.channels, in_place.loop
    image, itemsize = ROLES[p.direction][0], element(p).itemsize
    if loop.image_vector(image) * itemsize >= _WIDE_ENOUGH_BYTES:
        return in_place
    padded = channels
    if p.groups == 1 and image == "x":
        grain = _FEW_CHANNELS if channels <= _FEW_CHANNELS else VECTOR_BYTES // itemsize
        padded = ceil_div(channels, grain) * grain
    if p.layout == "NHWC" and padded == channels:
        return in_place

    subsampled = image == "x" and is_pointwise(p) and is_strided(p)
    x_pixels, y_pixels = math.prod(p.out_size if subsampled else p.size), math.prod(p.out_size)
    shapes = {}
    if image == "x":
        shapes["x"] = (p.n, x_pixels, p.c, padded * p.groups)
    if (
        p.direction != FORWARD
        and p.layout == "NCHW"
        and loop.y_vector * itemsize < _WIDE_ENOUGH_BYTES
    ):
        shapes["y"] = (p.n, y_pixels, p.k, p.k)
    if p.direction != BACKWARD_WEIGHTS and (in_place.taps > 1 or padded != channels):
        shapes["w"] = (p.k, in_place.taps, channels, padded)
    copies, used = {}, 0
    for name, (images, pixels, depth, pitch) in shapes.items():
        copies[name] = Copy(images, pixels, depth, pitch, used)
        used += ceil_div(images * pixels * pitch * itemsize, _REGION_BYTES) * _REGION_BYTES
    return ImplicitPlan(p, copies, used, padded, subsampled)


def copy_tile(copy: Copy) -> tuple[int, int]:
    """Returns the pixels and the channels in a tile of the repack kernel."""
    channels = next((each for each in _COPY_CHANNELS if each >= copy.padded), _COPY_CHANNELS[-1])
    return _COPY_TILE // channels, channels
