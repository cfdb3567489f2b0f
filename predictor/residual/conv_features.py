"""The inputs of the networks that correct convolution times. Saved models depend on their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import gcd, prod
from operator import itemgetter
from struct import Struct
from typing import TYPE_CHECKING, Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.family import packed
from tilecast.kernels.family import Family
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
_ALGORITHMS = ("implicit_gemm", "gemm", "winograd", "fft", "direct")
_GEMMS = ("triton_specialised", "triton_persistent", "triton_stream_k", "triton_skinny")
_TERMS = ("launch", "compute", "loads", "l2", "dram", "latency", "epilogue", "sum", "transforms")
_SCHEDULE = ("time", "occupancy", "waves", "tile_fill", "wave_fill")
_KNOBS = (
    "block_m",
    "block_n",
    "block_k",
    "num_warps",
    "num_stages",
    "split_k",
    "swapped",
    "in_turn",
)
# A family's other knobs, in its own order.
_OTHERS = ("first_other", "second_other", "third_other")
NAMES = (
    *_PROBLEM_REACH,
    *_FLAG_REACH,
    *_ALGORITHMS,
    *_GEMMS,
    *_TERMS,
    *_SCHEDULE,
    *_KNOBS,
    *_OTHERS,
)
REACH = np.array([(_PROBLEM_REACH | _FLAG_REACH).get(name, 0) for name in NAMES], np.float32)
_PACK_KNOBS = Struct(f"{len(_KNOBS + _OTHERS)}f").pack
_SHARED = len(_PROBLEM_REACH) + len(_FLAG_REACH)
INPUTS = Inputs(range(_SHARED), range(_SHARED, len(NAMES)), (), REACH)


# What `of_problem` and `of_candidate` give.
PROBLEM_NUMBERS, CANDIDATE_NUMBERS = _SHARED, len((*_ALGORITHMS, *_GEMMS, *_KNOBS, *_OTHERS))


def conv_features(problem: Sequence[Column], own: Sequence[Column], cost: ConvCost) -> list[Column]:
    """The features that `NAMES` lists, from the numbers of a problem and of its candidates."""
    sizes, kinds = len(_PROBLEM_REACH), len(_ALGORITHMS) + len(_GEMMS)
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


def of_candidate(candidate: Candidate) -> bytes:
    """One-hot flags for its algorithm and for the GEMM that it is built on, and then its knobs."""
    values = (*candidate.values, 0)
    flags, knobs = _layout(candidate.family, values[0] if type(values[0]) is str else None)
    return flags + _PACK_KNOBS(*knobs(values))


@cache
def _layout(family: Family, gemm: str | None) -> tuple[bytes, Callable[[Any], Any]]:
    """The flags, and what picks the knobs from a config's values, which a 0 must follow."""
    own = (getattr(family, "algorithm", None), gemm)
    knobs = enumerate(family.knobs.items())
    places = {name: at for at, (name, legal) in knobs if not isinstance(legal[0], str)}
    named = [places.pop(name, -1) for name in _KNOBS]
    others = [*places.values(), *[-1] * len(_OTHERS)][: len(_OTHERS)]
    return packed([name in own for name in _ALGORITHMS + _GEMMS]), itemgetter(*named, *others)
