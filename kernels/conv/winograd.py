"""A 3x3 convolution as a batch of 16 GEMMs, between Winograd's F(2x2, 3x3) transforms.

Backward-data is a forward pass over `y` with flipped filters. The workspace has the matrices `w`
(filters by channels), and `x` and `y` (tiles by channels, transposed with NCHW). All are in the
problem's dtype: `y` in fp32 would double its traffic for a fifth less error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    element,
    loads_widely,
    rounded_up,
    suits_tensor_cores,
    vector_length,
)
from tilecast.kernels.conv.family import Stream
from tilecast.kernels.conv.inner_gemm import (
    ROOM_BYTES,
    Staging,
    TritonGemmBasedConv,
    in_fewest_chunks,
)
from tilecast.kernels.conv.problem import BACKWARD_DATA, FORWARD, ROLES, Conv, Extents
from tilecast.kernels.family import Config, Tolerance
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.launch import Arguments, Launch, Passed, buffer, launch_of, number

_PLACES, _TAPS = 16, 9
_THREADS = 128
# For each channel of a tile, or of a filter: the transform, conversions and addresses.
_FLOPS = 96
# Where channels times filters, over their sum, is less than this, it seldom beats implicit GEMM.
_PAYING_CHANNELS = 96
_GEMM_LAYOUTS = {
    ("NHWC", FORWARD): "NT",
    ("NHWC", BACKWARD_DATA): "NN",
    ("NCHW", FORWARD): "NN",
    ("NCHW", BACKWARD_DATA): "TN",
}


@dataclass
class WinogradPlan(Staging):
    # The matrices that are the GEMM's A, B and C.
    operands: tuple[str, str, str]
    # The tiles of one image, down and across.
    grid: Extents
    # The tiles of a chunk, and the channels of a group of `x` and of `y`, all padded to give the
    # GEMM full-width loads.
    rows: int
    depths: Mapping[str, int]


class Winograd(TritonGemmBasedConv):
    algorithm = "winograd"
    directions = (FORWARD, BACKWARD_DATA)
    own_version = "070010c19a00"
    # The three matrices are rounded, and the last transform cancels most of what it adds up.
    tolerance = Tolerance(additions=4, roundings=3)
    room_bytes = ROOM_BYTES

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        is_suited = problem.filter == (3, 3) and problem.stride == problem.dilation == (1, 1)
        if not is_suited and problem.direction == self.direction and problem.is_plain:
            return "takes only 3x3 filters with a stride and a dilation of 1"
        return super().refusal(problem, hardware)

    def is_long_shot(self, problem: Conv, hardware: Hardware) -> bool:
        # The transforms grow with the sum of the channels, and the saving with their product.
        is_slow = problem.c * problem.k < _PAYING_CHANNELS * (problem.c + problem.k)
        return is_slow and loads_widely(problem) and suits_tensor_cores(problem)

    def staging(self, problem: Conv) -> WinogradPlan:
        return _plan_that_fits(problem, self.room_bytes)

    def launches(
        self, config: Config, problem: Conv, hardware: Hardware, bias: bool = False
    ) -> list[Launch]:
        plan, (read, _, written) = self.staging(problem), problem.roles
        regions = [plan.region(name) for name in plan.operands]
        product = self.gemm_launches(config, plan, hardware, regions)
        launches = [_filter_launch(problem, plan)]
        for chunk in range(problem.n // plan.images):
            launches += [_image_launch(problem, plan, read, chunk), *product]
            launches.append(_image_launch(problem, plan, written, chunk, bias))
        return launches

    def copies(self, problem: Conv, plan: WinogradPlan) -> list[Stream]:
        return [_transform(problem, plan, name) for name in problem.roles]


@lru_cache(maxsize=8)
def _plan_that_fits(problem: Conv, room_bytes: int) -> WinogradPlan:
    # A tile has 16 places for four pixels.
    pixels = math.prod(_size(problem, problem.roles[2]))
    image_bytes = 4 * pixels * (problem.c + problem.k) * element(problem).itemsize
    return in_fewest_chunks(problem, partial(_plan, problem), room_bytes, image_bytes)


def _plan(problem: Conv, images: int) -> WinogradPlan:
    vector, (read, _, written) = vector_length(problem), problem.roles
    height, width = _size(problem, written)
    grid = down, across = (height + 1) // 2, (width + 1) // 2
    rows, batch = rounded_up(images * down * across, vector), _PLACES * problem.groups
    x = rounded_up(problem.c // problem.groups, vector)
    y = rounded_up(problem.k // problem.groups, vector)
    depths, size = {"x": x, "y": y}, batch * element(problem).itemsize
    parts = {"w": size * x * y, "x": size * rows * x, "y": size * rows * y}
    if problem.layout == "NHWC":
        operands, m, n = (read, "w", written), rows, depths[written]
    else:
        operands, m, n = ("w", read, written), depths[written], rows
    layout = _GEMM_LAYOUTS[problem.layout, problem.direction]
    gemm = Gemm(m, n, depths[read], problem.dtype, layout, batch)
    return WinogradPlan(gemm, images, parts, False, operands, grid, rows, depths)


def _channels(problem: Conv, tensor: str) -> int:
    return (problem.k if tensor == "y" else problem.c) // problem.groups


def _size(problem: Conv, tensor: str) -> Extents:
    return problem.size if tensor == "x" else problem.out_size


def _access_width(problem: Conv, tensor: str) -> int:
    """Returns the elements in one access: a full vector or 1, so that few binaries are needed.

    The matrices get no wider accesses than the tensor, or values would cross between threads.
    """
    vector = vector_length(problem)
    return vector if problem.layout == "NHWC" and _channels(problem, tensor) % vector == 0 else 1


def _block(problem: Conv, tensor: str, run: int) -> tuple[int, int]:
    """Returns a block's rows and depth, given the width of its accesses.

    NCHW has depth 1, or a warp would straddle channels.
    """
    if problem.layout == "NCHW" and tensor != "w":
        return _THREADS, 1
    depth = 8 * run if run > 1 else 32
    return _THREADS * run // depth, depth


def _blocks(problem: Conv, plan: WinogradPlan, tensor: str, run: int) -> int:
    depths, (block_rows, block_depth) = plan.depths, _block(problem, tensor, run)
    rows, depth = (depths["y"], depths["x"]) if tensor == "w" else (plan.rows, depths[tensor])
    return -rows // block_rows * (-depth // block_depth) * problem.groups


def _launch(
    problem: Conv, plan: WinogradPlan, tensor: str, kernel: str, arguments: Arguments
) -> Launch:
    run = _access_width(problem, tensor)
    blocking = dict(zip(("block_rows", "block_depth"), _block(problem, tensor, run), strict=True))
    arguments = {**arguments, **blocking, "channels_last": problem.layout == "NHWC"}
    return launch_of(f"conv_winograd.{kernel}", (_blocks(problem, plan, tensor, run), 1), arguments)


def _matrices(problem: Conv, plan: WinogradPlan, tensor: str) -> Passed:
    return Passed(plan.region(tensor), f"*{element(problem).triton_name}", 16)


def _place_stride(problem: Conv, plan: WinogradPlan, tensor: str) -> int:
    """Returns the elements between the matrices of two of a tile's 16 places."""
    return plan.parts[tensor] // (_PLACES * element(problem).itemsize)


def _filter_launch(problem: Conv, plan: WinogradPlan) -> Launch:
    aligned = partial(number, multiple_of=_access_width(problem, "w"))
    first_tap, tap_step = (0, 1) if problem.direction == FORWARD else (_TAPS - 1, -1)
    arguments = {
        "filters": buffer("b", element(problem).triton_name),
        "matrices": _matrices(problem, plan, "w"),
        "plane": aligned(_place_stride(problem, plan, "w")),
        "count": number(_channels(problem, "y")),
        "rows": number(plan.depths["y"]),
        "channels": aligned(_channels(problem, "x")),
        "depth": aligned(plan.depths["x"]),
        "first_tap": number(first_tap),
        "tap_step": number(tap_step),
    }
    return _launch(problem, plan, "w", "transform_filters", arguments)


def _image_launch(
    problem: Conv, plan: WinogradPlan, tensor: str, chunk: int, bias: bool = False
) -> Launch:
    """Returns the launch that transforms a chunk of `x` or `y`, to its matrices or back."""
    aligned = partial(number, multiple_of=_access_width(problem, tensor))
    kind, is_result = element(problem).triton_name, tensor == problem.roles[2]
    arguments = {
        "images": buffer("c" if is_result else "a", kind),
        "matrices": _matrices(problem, plan, tensor),
        "start": aligned(chunk * plan.images * math.prod(problem.shapes[tensor][1:]), "i64"),
        "plane": aligned(_place_stride(problem, plan, tensor)),
        "channels": aligned(_channels(problem, tensor)),
        "depth": aligned(plan.depths[tensor]),
        "groups": number(problem.groups),
        **dict(zip(("height", "width"), map(number, _size(problem, tensor)), strict=True)),
        **dict(zip(("down", "across"), map(number, plan.grid), strict=True)),
        "tiles": number(plan.images * math.prod(plan.grid)),
        "rows": number(plan.rows),
    }
    if is_result:
        added = buffer("bias", kind) if bias else None
        return _launch(problem, plan, tensor, "transform_products", {**arguments, "bias": added})
    for name, pad in zip(("pad_h", "pad_w"), problem.padding, strict=True):
        arguments[name] = number(pad if problem.direction == FORWARD else 2 - pad)
    return _launch(problem, plan, tensor, "transform_images", arguments)


def _transform(problem: Conv, plan: WinogradPlan, tensor: str) -> Stream:
    """Describes the transform of one tensor. That of the filters serves every chunk."""
    itemsize, staged = element(problem).itemsize, plan.parts[tensor]
    repeats, run = 1 if tensor == "w" else problem.n // plan.images, _access_width(problem, tensor)
    own = problem.elements[tensor] * itemsize // repeats
    # The input's tiles overlap, so that each pixel is read four times.
    accessed = staged + (staged if tensor == ROLES[problem.direction][0] else own)
    flops, blocks = _FLOPS * staged / (_PLACES * itemsize), _blocks(problem, plan, tensor, run)
    return Stream(staged + own, accessed, flops, blocks, run * itemsize, 1, repeats)
