"""The inputs of the networks that correct convolution times. Saved models depend on their order."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.choice import FEATURES, FLAGS
from tilecast.kernels.tiling import Column
from tilecast.predictor.correction import Inputs
from tilecast.predictor.program import log2

if TYPE_CHECKING:
    from tilecast.kernels.conv.problem import Conv
    from tilecast.predictor.analytical.conv import ConvCost

# The distance, in octaves, that each unit outside a feature's training range adds.
_PROBLEM_REACH = {
    "n": 0.5, "channels": 0.5, "filters": 0.5, "groups": 0.5, "pixels": 0.5, "width": 0.5,
    "taps": 1, "stride": 1, "dilation": 1, "flops": 1, "itemsize": 4, "compute_units": 4,
    "channel_alignment": 0, "filter_alignment": 0, "in_alignment": 0, "out_alignment": 0,
    "width_alignment": 0,
}  # fmt: skip
_FLAG_REACH = {"channels_last": 3, "backward_data": 4, "backward_weights": 4, "is_pointwise": 2}
_TERMS = ("launch", "compute", "loads", "l2", "dram", "latency", "epilogue", "sum", "transforms")
_SCHEDULE = ("time", "occupancy", "waves", "tile_fill", "wave_fill")
NAMES = (*_PROBLEM_REACH, *_FLAG_REACH, *FLAGS, *_TERMS, *_SCHEDULE, *FEATURES[len(FLAGS) :])
REACH = np.array([(_PROBLEM_REACH | _FLAG_REACH).get(name, 0) for name in NAMES], np.float32)
_SHARED = len(_PROBLEM_REACH) + len(_FLAG_REACH)
INPUTS = Inputs(range(_SHARED), range(_SHARED, len(NAMES)), (), REACH)


# What `of_problem` gives, and what a choice has.
PROBLEM_NUMBERS, CANDIDATE_NUMBERS = _SHARED, len(FEATURES)


def conv_features(problem: Sequence[Column], own: Sequence[Column], cost: ConvCost) -> list[Column]:
    """The features that `NAMES` lists, from the numbers of a problem and of its candidates."""
    sizes, kinds = len(_PROBLEM_REACH), len(FLAGS)
    least = np.float32(1e-3)
    total_us = np.maximum(cost.total_us, least)
    schedule = (np.maximum(cost.schedule[name], least) for name in _SCHEDULE[1:])
    return [
        *(*map(log2, problem[:sizes]), *problem[sizes:], *own[:kinds]),
        *(term / total_us for term in cost.terms),
        *map(log2, (total_us, *schedule, *(1 + knob for knob in own[kinds:]))),
    ]


def of_problem(p: Conv, hardware: Hardware) -> tuple[int, ...]:
    channels, filters, pixels = p.c // p.groups, p.k // p.groups, prod(p.out_size)
    taps, stride, width = prod(p.filter), prod(p.stride), p.out_size[-1]
    return (
        p.n,
        channels,
        filters,
        p.groups,
        pixels,
        width,
        taps,
        stride,
        prod(p.dilation),
        p.flops,
        4 if p.dtype == "fp32" else 2,
        hardware.limits.compute_units,
        # A depthwise layer's channels run across its groups.
        gcd(channels if channels > 1 else p.c, 64),
        gcd(filters if filters > 1 else p.k, 64),
        gcd(prod(p.size), 64),
        gcd(pixels, 64),
        gcd(width, 64),
        p.layout == "NHWC",
        p.direction == "backward_data",
        p.direction == "backward_weights",
        taps == stride == 1 and not any(p.padding),
    )
