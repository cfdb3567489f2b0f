"""How the implicit GEMM sees a convolution: its sizes, its loads, and what it repacks."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from tilecast.kernels.conv.addressing import (
    element,
    is_pointwise,
    is_strided,
    vector_length,
)
from tilecast.kernels.conv.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    ROLES,
    Conv,
    Extents,
)
from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm, Variant
from tilecast.kernels.tiling import PARTIAL_SUM_BYTES, ceil_div

_REGION_BYTES = 256
# Up to this many channels are padded only to this many, which halves a first layer's work.
_FEW_CHANNELS = 4
# An operand whose loads are already this wide gains too little from a copy.
_WIDE_ENOUGH_BYTES = 8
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
    """All that the cost of a config's main loop depends on. Many layers share one."""

    # That of a plain GEMM which lays out and loads its tiles in the same way.
    variant: Variant
    to_weights: bool
    is_pointwise: bool
    is_dense: bool
    is_phased: bool
    reorders: bool


class ImplicitPlan:
    """Each lookup makes one, so its facts are worked out together."""

    def __init__(
        self, problem: Conv, copies: dict[str, Copy], size: int, channels: int, subsampled: bool
    ) -> None:
        p = self.problem = problem
        # By the tensor's name, and their bytes in all.
        self.copies, self.copied_bytes = copies, size
        # The channels in one group of `x`, with any padding.
        self.channels, self.filters = channels, p.k // p.groups
        # Whether the copy of `x` holds only the pixels that a strided 1x1 filter reads.
        self.subsampled = subsampled
        self.taps = math.prod(p.filter)
        backward, to_weights = p.direction == BACKWARD_DATA, p.direction == BACKWARD_WEIGHTS
        pointwise, strided = is_pointwise(p), is_strided(p)
        # Whether the GEMM reads consecutive pixels of its image, with no gather.
        self.is_dense = pointwise and (subsampled or backward or not strided)
        # Whether it is strided backward-data, run in phases of pixels whole strides apart.
        self.is_phased = backward and strided
        # Whether the GEMM writes repacked filters, whose layout the reduction must restore.
        moved = (p.layout == "NCHW" and self.taps > 1) or channels != p.c // p.groups
        self.reorders = to_weights and "x" in copies and moved
        self._find_sizes()
        self._find_vectors()
        flags = (to_weights, pointwise, self.is_dense, self.is_phased, self.reorders)
        self.loop = Loop(self.variant, *flags)

    def _find_sizes(self) -> None:
        p, taps = self.problem, self.taps
        # Along each axis: the phases, the distance between the taps that reach one phase, and the
        # pixels that the GEMM covers in one image and phase.
        self.phases: Extents = (1, 1)
        self.periods: Extents = (1, 1)
        self.walked = p.size if p.direction == BACKWARD_DATA else p.out_size
        if self.is_phased:
            axes = zip(p.stride, p.dilation, strict=True)
            self.periods = tuple(step // math.gcd(step, gap) for step, gap in axes)
            self.phases = tuple(map(min, p.stride, p.size))
            self.walked = tuple(map(ceil_div, p.size, p.stride))
            taps = math.prod(map(ceil_div, p.filter, self.periods))
        self.entries, pixels = p.groups * math.prod(self.phases), p.n * math.prod(self.walked)
        # M, N and K for one group and the phase that has most taps, and one split-K partial's size.
        if p.direction == FORWARD:
            self.sizes = pixels, self.filters, taps * self.channels
            self.partial_size = pixels * p.k
        elif p.direction == BACKWARD_DATA:
            self.sizes = pixels, self.channels, taps * self.filters
            self.partial_size = math.prod(p.shapes["x"])
        else:
            self.sizes = self.filters, taps * self.channels, pixels
            self.partial_size = p.k * taps * self.channels

    def _find_vectors(self) -> None:
        p, dtype, x_last, y_last = self.problem, self.problem.dtype, *map(self.is_last, "xy")
        assert dtype
        # Whether the accesses to each image run along its pixels, where its channels are not last.
        backward, widest = p.direction == BACKWARD_DATA, vector_length(p)
        x_along = not x_last and (not self.is_phased if backward else self.is_dense)
        y_along = not y_last and (self.is_dense or not backward)
        is_along = y_along or (x_along and p.direction != FORWARD)
        # The widths of the accesses that run along pixels, and of the GEMM's to each tensor.
        self.pixel_vector = math.gcd(math.prod(self.walked), widest) if is_along else 1
        by_channel, by_filter = math.gcd(self.channels, widest), math.gcd(self.filters, widest)
        x = by_channel if x_last else self.pixel_vector if x_along else 1
        y = by_filter if y_last else self.pixel_vector if y_along else 1
        w = 1 if backward and not (y_last or is_pointwise(p)) else by_channel
        self.image_vectors, self.filter_vector = {"x": x, "y": y}, w
        if p.direction == FORWARD:
            self.variant = Variant(dtype, "NT" if x_last else "TT", x, y, w, False)
        elif backward:
            self.variant = Variant(dtype, "NN" if y_last else "TN", y, w, y, False)
        else:
            layout = ("T" if y_last else "N") + ("N" if x_last else "T")
            self.variant = Variant(dtype, layout, y, x if x_last else w, y if x_last else x, False)

    def is_last(self, tensor: str) -> bool:
        """Whether the GEMM reads or writes the tensor with its channels last."""
        return self.problem.layout == "NHWC" or tensor in self.copies

    def tiles(self, block_m: int, block_n: int) -> int:
        m, n, _ = self.sizes
        return -(-m // block_m) * -(-n // block_n) * self.entries

    def gemm(self) -> Gemm:
        """The plain GEMM with the same work. With phases, K is their mean."""
        (m, n, k), variant = self.sizes, self.variant
        if self.is_phased:
            k = min(k, ceil_div(self.taps * self.filters, math.prod(self.phases)))
        return Gemm(m, n, k, variant.dtype, variant.layout, self.entries)

    def has_reduction(self, splits: int) -> bool:
        return splits > 1 or self.reorders

    def workspace_bytes(self, splits: int) -> int:
        partials = self.has_reduction(splits) * splits
        return self.copied_bytes + partials * self.partial_size * PARTIAL_SUM_BYTES


@lru_cache(maxsize=256)
def plans_of(problem: Conv) -> tuple[ImplicitPlan, ImplicitPlan]:
    """Returns the plan for each value of `repack`. With 1, what needs narrow loads is copied."""
    in_place = ImplicitPlan(problem, {}, 0, problem.c // problem.groups, False)
    return in_place, _repacked(in_place)


def _repacked(in_place: ImplicitPlan) -> ImplicitPlan:
    p, channels, vectors = in_place.problem, in_place.channels, in_place.image_vectors
    image, itemsize = ROLES[p.direction][0], element(p).itemsize
    if vectors[image] * itemsize >= _WIDE_ENOUGH_BYTES:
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
        and vectors["y"] * itemsize < _WIDE_ENOUGH_BYTES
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
