"""The direct convolution, for layers with too few channels in a group to fill a tensor core."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    element,
    offset_refusal,
    power_of_two,
    suits_tensor_cores,
)
from tilecast.kernels.conv.direct_plan import DirectPlan, direct_launches
from tilecast.kernels.conv.family import BestGemms, Configs, Stream, TritonConvFamily
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.family import Config
from tilecast.kernels.launch import Launch
from tilecast.kernels.tiling import (
    MAX_GRID_BLOCKS,
    MAX_WORKSPACE_BYTES,
    Row,
    busy_splits,
    ceil_div,
    workspace_shortfall,
)

_MOST_SPLITS = 1024
# The offered pixels, channels and warps. The first suits most layers, and the second those with the
# fewest channels.
_TILES = {
    "NHWC": ((64, 32, 4), (256, 8, 4), (128, 32, 4), (64, 64, 4), (32, 64, 4), (128, 16, 4)),
    "NCHW": ((128, 8, 4), (512, 2, 4), (256, 4, 4), (256, 8, 4), (128, 16, 4)),
}
# With a single group, a thread holds all of a tile's channels for its pixels.
_SINGLE_TILES = ((256, 32, 4), (512, 4, 4), (128, 32, 4), (256, 8, 4), (512, 8, 4), (256, 16, 4))
# In backward-weights, a block holds a tile of accumulators for each weight, so tiles are smaller.
_WEIGHT_TILES = {
    "NHWC": ((32, 32, 4), (128, 8, 4), (16, 64, 4), (64, 16, 4)),
    "NCHW": ((128, 4, 4), (256, 1, 4), (128, 8, 4), (128, 2, 4)),
}
# With more channels than this to sum over, tensor cores win, so only one tile is offered.
_THIN = 16
# Plain FMAs take about as long for this much work as a launch does.
_FLOPS_OF_A_LAUNCH = 2**27
# For backward-weights: the blocks to aim for on each compute unit, and the fewest steps in a split.
_FILLS = (3, 8)
_LEAST_STEPS_PER_SPLIT = 4


class DirectConstants(NamedTuple):
    """Instruction counts, taken from compiled code and then fitted to an H100's times."""

    product: float = 1.2
    # For each access to an image.
    access: float = 1.7
    # For each accumulator that a thread stores itself, and for each that its block must reduce.
    own_sum: float = 5.3
    joint_sum: float = 16.0


CONSTANTS = DirectConstants()


class Direct(TritonConvFamily):
    """Plain FMAs over tiles of pixels and channels.

    `span` and `split_k` are for backward-weights only. A block then sums `span` weights of each of
    its filters, over one split of the pixels.
    """

    algorithm = "direct"
    version = "bdb58801a3dc"
    knobs = MappingProxyType(
        {
            "block_pixels": (16, 32, 64, 128, 256, 512),
            "block_channels": (1, 2, 4, 8, 16, 32, 64),
            "num_warps": (2, 4, 8),
            "span": (1, 3, 9),
            "split_k": tuple(range(1, _MOST_SPLITS + 1)),
        }
    )

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        if reason := super().refusal(problem, hardware) or offset_refusal(problem):
            return reason
        plan = DirectPlan(problem)
        if plan.pixels * plan.phases * plan.channels > MAX_GRID_BLOCKS:
            return "has 32-bit offsets, and the image is too large once padded to whole strides"
        return workspace_shortfall(int(plan.workspace_bytes(1)), MAX_WORKSPACE_BYTES)

    def is_long_shot(self, problem: Conv, hardware: Hardware) -> bool:
        return suits_tensor_cores(problem, _FLOPS_OF_A_LAUNCH)

    def space(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> Configs:
        plan = DirectPlan(problem)
        return [
            (*tile, *rest)
            for tile in _tiles(plan)
            for rest in (_spans_and_splits(plan, tile, hardware) if plan.to_weights else [(1, 1)])
        ]

    def why_not(self, config: Config, problem: Conv, hardware: Hardware) -> str | None:
        if reason := self.refusal(problem, hardware):
            return reason
        plan, splits = DirectPlan(problem), config["split_k"]
        if not plan.to_weights and (config["span"], splits) != (1, 1):
            return "span and split_k are only for a backward pass to the weights"
        steps = ceil_div(plan.pixels, config["block_pixels"])
        if (busy := busy_splits(steps, splits)) < splits:
            return f"the sum has work for only {busy} of its {splits} splits"
        return workspace_shortfall(self.workspace_bytes(config, problem), MAX_WORKSPACE_BYTES)

    def workspace_bytes(self, config: Config, problem: Conv) -> int:
        return int(DirectPlan(problem).workspace_bytes(config["split_k"]))

    def streams(self, config: Row, problem: Conv, hardware: Hardware) -> list[Stream]:
        plan = DirectPlan(problem)
        # The second launch adds up the split-K partials, or transposes the filters.
        staged = plan.workspace_bytes(config[-1])
        moved = staged + problem.elements["w"] * element(problem).itemsize
        return [_main_pass(config, plan), *[Stream(moved, moved)] * bool(staged)]

    def launches(
        self, config: Config, problem: Conv, hardware: Hardware, bias: bool = False
    ) -> list[Launch]:
        return direct_launches(config, DirectPlan(problem), bias)


def _tiles(plan: DirectPlan) -> list[Row]:
    layout = plan.problem.layout
    tiles: Sequence[Row] = _SINGLE_TILES if plan.grouping == "single" else _TILES[layout]
    if plan.to_weights:
        tiles = _WEIGHT_TILES[layout]
    widest = max(power_of_two(plan.channels), tiles[1][1])
    fitting = [tile for tile in tiles if tile[1] <= widest]
    return fitting if plan.depth <= _THIN else fitting[:1]


def _spans_and_splits(plan: DirectPlan, tile: Row, hardware: Hardware) -> Iterator[Row]:
    """Yields the pairs of `span` and `split_k` to offer for backward-weights."""
    weights, steps = plan.taps * plan.depth, ceil_div(plan.pixels, tile[0])
    room = MAX_WORKSPACE_BYTES // plan.workspace_bytes(1)
    most = min(steps // _LEAST_STEPS_PER_SPLIT, _MOST_SPLITS, room)
    spans = (1,) if weights == 1 else (3,) if weights <= 3 else (9, 3)
    for span in spans if plan.depth <= _THIN else spans[:1]:
        tiles = plan.blocks(tile[0], tile[1], span, 1)
        wanted = (fill * hardware.limits.compute_units // tiles for fill in _FILLS)
        allowed = (max(min(splits, most), 1) for splits in wanted)
        yield from sorted({(span, busy_splits(steps, splits)) for splits in allowed})


def _main_pass(config: Row, plan: DirectPlan) -> Stream:
    p, itemsize = plan.problem, element(plan.problem).itemsize
    rows, columns, warps, span, splits = config
    blocks, tile = plan.blocks(rows, columns, span, splits), 1.0 * rows * columns
    gathered = rows if plan.grouping == "single" else tile
    width = plan.vector if plan.grouping == "depthwise" else 1
    if plan.to_weights:
        steps = waits = ceil_div(ceil_div(plan.pixels, rows), splits)
        beside = tile
    else:
        steps = plan.taps * plan.depth / plan.phases
        # A row of taps finds most of its pixels in the cache once its first has loaded them.
        waits, beside = steps / p.filter[1] + 1, columns * warps
    accesses = span * gathered / width + beside / plan.vector
    accessed = steps * (span * gathered + beside) + span * tile
    instructions = steps * (CONSTANTS.product * span * tile + CONSTANTS.access * accesses)
    instructions += (CONSTANTS.joint_sum if plan.to_weights else CONSTANTS.own_sum) * span * tile
    # A tile that spans all the channels runs on into the next pixel.
    along_channels = columns if columns < plan.channels else math.inf
    moved = sum(p.elements.values()) * itemsize
    return Stream(
        moved + plan.workspace_bytes(splits),
        blocks * accessed * itemsize,
        # Each instruction takes the issue slot of one FMA, which is two flops.
        flops=2 * blocks * instructions,
        blocks=blocks,
        access_bytes=width * itemsize,
        serial_steps=waits,
        run_bytes=(along_channels if p.layout == "NHWC" else rows) * itemsize,
    )
