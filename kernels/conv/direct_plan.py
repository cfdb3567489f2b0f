"""A convolution as the direct kernels see it: pixels by channels, each with a short sum."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecast.kernels.applicability import MAX_WORKSPACE_BYTES, PARTIAL_SUM_BYTES
from tilecast.kernels.conv.addressing import element, elements, is_strided, vector
from tilecast.kernels.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Conv
from tilecast.kernels.tiling import Column, ceil_div


class DirectPlan(NamedTuple):
    problem: Conv

    @property
    def to_weights(self) -> bool:
        return self.problem.direction == BACKWARD_WEIGHTS

    @property
    def is_last(self) -> bool:
        return self.problem.layout == "NHWC"

    @property
    def grouping(self) -> str:
        p = self.problem
        return "depthwise" if p.groups == p.c == p.k else "single" if p.groups == 1 else "gathered"

    @property
    def channels(self) -> int:
        """Those that tiles cover, in all groups."""
        return self.problem.c if self.problem.direction == BACKWARD_DATA else self.problem.k

    @property
    def depth(self) -> int:
        """The channels of the other image that each of those meets."""
        p = self.problem
        return (p.k if p.direction == BACKWARD_DATA else p.c) // p.groups

    @property
    def taps(self) -> int:
        return math.prod(self.problem.filter)

    @property
    def is_phased(self) -> bool:
        return self.problem.direction == BACKWARD_DATA and is_strided(self.problem)

    @property
    def phases(self) -> int:
        return math.prod(self.problem.stride) if self.is_phased else 1

    @property
    def walked(self) -> tuple[int, ...]:
        """The pixels of one image that tiles cover, in one phase."""
        p = self.problem
        backward = p.direction == BACKWARD_DATA
        return tuple(map(ceil_div, p.size, p.stride)) if backward else p.out_size

    @property
    def pixels(self) -> int:
        return self.problem.n * math.prod(self.walked)

    @property
    def vector(self) -> int:
        """In NCHW, a tap shifts a run of pixels off any alignment, so accesses are scalar."""
        return vector(self.problem, self.channels) if self.is_last else 1

    @property
    def filter_bytes(self) -> int:
        return elements(self.problem, "w") * element(self.problem).itemsize

    @property
    def transposes(self) -> bool:
        """Whether the filters are first copied, so that a tile's weights for a tap are adjacent."""
        forward = self.problem.direction == FORWARD
        apart = self.grouping == "depthwise" or (self.grouping == "single" and forward)
        fits = self.filter_bytes <= MAX_WORKSPACE_BYTES
        return self.is_last and not self.to_weights and apart and fits

    def blocks(
        self, block_pixels: Column, block_channels: Column, span: Column, splits: Column
    ) -> Column:
        across = ceil_div(self.channels, block_channels)
        if self.to_weights:
            return across * ceil_div(self.taps * self.depth, span) * splits
        return across * ceil_div(self.pixels, block_pixels) * self.phases

    def workspace_bytes(self, splits: Column) -> Column:
        if self.to_weights:
            return splits * elements(self.problem, "w") * PARTIAL_SUM_BYTES
        return self.filter_bytes * self.transposes
