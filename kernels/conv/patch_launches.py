"""The copies between a convolution's tensors and im2col's matrices."""

from __future__ import annotations

import math

from tilecast.kernels.conv.lowering import Lowering, is_pointwise, patch_depth
from tilecast.kernels.conv.problem import ROLES, Conv
from tilecast.kernels.conv.staging import element, vector_length
from tilecast.kernels.launch import Arguments, Launch, Passed, Region, buffer, launch_of, number
from tilecast.kernels.tiling import ceil_div

# The elements of a tile. Large, so that each division serves many of them.
_COPIED_TILE, _SUMMED_TILE = 4096, 2048
_FILTER_BLOCK = 1024
# The sum of the filters' copies is narrow and deep, because there are few filters and many copies.
_SUM_BLOCK, _COPIES_AT_ONCE = 128, 16
_GEOMETRY = ("taps", "stride", "pad", "gap")


def _buffer_of(problem: Conv, tensor: str) -> str:
    return "abc"[ROLES[problem.direction].index(tensor)]


def matrix_region(problem: Conv, plan: Lowering, tensor: str, chunk: int) -> Region:
    if tensor in plan.parts:
        return plan.region(tensor, chunk * plan.w_step_bytes if tensor == "w" else 0)
    start = 0 if tensor == "w" else _chunk_start(problem, plan, tensor, chunk)
    return Region(_buffer_of(problem, tensor), start * element(problem).itemsize)


def image_launch(
    problem: Conv, plan: Lowering, tensor: str, chunk: int, bias: bool = False
) -> Launch:
    """Copies a chunk of `x` or `y` to its matrix, or back from there if it is the result."""
    is_x, is_result = tensor == "x", _buffer_of(problem, tensor) == "c"
    channels_last, pointwise = problem.layout == "NHWC", not is_x or is_pointwise(problem)
    channels = (problem.c if is_x else problem.k) // problem.groups
    size, depth = (problem.size, plan.depth) if is_x else (problem.out_size, channels)
    area, out_area, vector = math.prod(size), math.prod(problem.out_size), vector_length(problem)

    # Only the contiguous axis has hints, so that fewer binaries are needed.
    def along(value: int, is_contiguous: bool) -> Passed:
        return number(value, "i32", math.gcd(value, vector) if is_contiguous else 1)

    sizes = {
        "groups": number(problem.groups),
        "channels": along(channels, channels_last),
        "area": along(area, not channels_last and (pointwise or is_result)),
        "out_area": along(out_area, not channels_last and pointwise),
        "pixels": along(plan.pixels, not channels_last and (pointwise or not is_result)),
        "depth": along(depth, channels_last),
    }
    pairs = zip(
        _GEOMETRY, (problem.filter, problem.stride, problem.padding, problem.dilation), strict=True
    )
    rows, columns = (
        (plan.pixels // out_area * area, channels) if is_result else (plan.pixels, depth)
    )
    block_depth = 4 if columns <= 4 else 16 if columns <= 32 or not channels_last else 64
    # A thread divides for each of its pixels, and narrow tiles give it more of those.
    block_pixels = min((_SUMMED_TILE if is_result else _COPIED_TILE) // block_depth, 256)
    start_multiple = sizes["channels" if channels_last else "area"].multiple_of
    arguments: Arguments = {
        **_pointers(problem, plan, tensor, ("images", "patches"), chunk),
        "start": number(_chunk_start(problem, plan, tensor, chunk), "i64", start_multiple),
        **sizes,
        "height": number(size[0]),
        "width": number(size[1]),
        "out_width": number(problem.out_size[1]),
        **{f"{name}_{'hw'[axis]}": number(pair[axis]) for name, pair in pairs for axis in (0, 1)},
        "block_pixels": block_pixels,
        "block_depth": block_depth,
        "channels_last": channels_last,
        "pointwise": pointwise,
    }
    grid = (plan.gemm.batch * ceil_div(rows, block_pixels) * ceil_div(columns, block_depth), 1)
    if not is_result:
        return launch_of("conv_patches.im2col", grid, arguments)
    added = buffer("bias", element(problem).triton_name) if bias else None
    return launch_of("conv_patches.col2im", grid, {**arguments, "bias": added})


def filter_launch(problem: Conv, plan: Lowering) -> Launch:
    """Copies `w` to its matrices, or adds those up into it if it is the result."""
    length, size = patch_depth(problem), problem.k * plan.depth
    multiple = math.gcd(plan.depth, vector_length(problem))
    arguments: Arguments = {
        **_pointers(problem, plan, "w", ("filters", "copies"), 0),
        "size": number(size, "i32", multiple),
        "length": number(length, "i32", math.gcd(length, multiple)),
        "depth": number(plan.depth, "i32", multiple),
    }
    if _buffer_of(problem, "w") != "c":
        grid = (plan.slices * ceil_div(size, _FILTER_BLOCK), 1)
        return launch_of("conv_patches.spread_filters", grid, {**arguments, "block": _FILTER_BLOCK})
    itemsize = 4 if plan.keeps_fp32 else element(problem).itemsize
    chunks = problem.n // plan.images
    is_deep = plan.slices * chunks >= _COPIES_AT_ONCE
    block = _SUM_BLOCK if is_deep else _FILTER_BLOCK
    arguments = {
        **arguments,
        "slices": number(plan.slices),
        "chunks": number(chunks),
        "chunk_step": number(plan.w_step_bytes // itemsize, "i32", 16 // itemsize),
        "block": block,
        "at_once": _COPIES_AT_ONCE if is_deep else 1,
    }
    return launch_of("conv_patches.sum_filters", (ceil_div(size, block), 1), arguments)


def _chunk_start(problem: Conv, plan: Lowering, tensor: str, chunk: int) -> int:
    return chunk * plan.images * math.prod(problem.shapes[tensor][1:])


def _pointers(
    problem: Conv, plan: Lowering, tensor: str, names: tuple[str, str], chunk: int
) -> dict[str, Passed]:
    """To a tensor and to its matrix."""
    own, kind = _buffer_of(problem, tensor), element(problem).triton_name
    staged = "fp32" if plan.keeps_fp32 and own == "c" else kind
    matrix = Passed(matrix_region(problem, plan, tensor, chunk), f"*{staged}", 16)
    return dict(zip(names, (buffer(own, kind), matrix), strict=True))
