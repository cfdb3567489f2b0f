"""im2col: patches are copied to the workspace, and one of tilecast's GEMMs multiplies them.

The batch is processed in *chunks* that fit the workspace. The GEMM's own batch runs over the
*slices* of a chunk, and within those over the groups. Its matrices are `x` (pixels by depth), `w`
(filters by depth) and `y` (pixels by filters). With NCHW, `x` and `y` are stored transposed, so
that no copy has to transpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    element,
    is_strided,
    loads_widely,
    patch_depth,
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
from tilecast.kernels.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ROLES, Conv
from tilecast.kernels.family import Config
from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm
from tilecast.kernels.launch import Arguments, Launch, Passed, Region, buffer, launch_of, number
from tilecast.kernels.tiling import ceil_div

# The GEMM's A and B, its layout, and which of pixels, filters and depth are its M, N and K.
_PRODUCTS: dict[tuple[str, str], tuple[str, str, Sequence[str]]] = {
    ("NHWC", FORWARD): ("xw", "NT", "pfd"),
    ("NHWC", BACKWARD_DATA): ("yw", "NN", "pdf"),
    ("NHWC", BACKWARD_WEIGHTS): ("yx", "TN", "fdp"),
    ("NCHW", FORWARD): ("wx", "NN", "fpd"),
    ("NCHW", BACKWARD_DATA): ("wy", "TN", "dpf"),
    ("NCHW", BACKWARD_WEIGHTS): ("yx", "NT", "fdp"),
}
# The elements of a tile. Large, so that each division serves many of them.
_COPIED_TILE, _SUMMED_TILE = 4096, 2048
_FILTER_BLOCK = 1024
# From this many on, copying the patches can pay.
_MANY_FILTERS = 256
# The sum of the filters' copies is narrow and deep, because there are few filters and many copies.
_SUM_BLOCK, _COPIES_AT_ONCE = 128, 16
_GEOMETRY = ("taps", "stride", "pad", "gap")


@dataclass
class Lowering(Staging):
    """The GEMM that a convolution becomes. A matrix not in `parts` is the tensor itself."""

    # The matrices that are the GEMM's A, B and C.
    operands: str
    # The slices in a chunk: 1, or one for each image.
    slices: int
    # The pixels in one slice.
    pixels: int
    # The length of a patch, with its padding.
    depth: int
    # The step from one chunk's partial weights to the next one's. It is 0 if `w` is only read.
    w_step_bytes: int


@lru_cache(maxsize=8)
def lowered(problem: Conv, room_bytes: int) -> Lowering:
    """Returns the lowering that moves the fewest bytes.

    With NCHW, one GEMM for each image avoids a copy of `y`, but needs a copy of `w` for each.
    """
    least = 0
    if not _patches_are_pixels(problem):
        patches = math.prod(problem.out_size) * problem.groups
        least = patches * patch_depth(problem) * element(problem).itemsize
    whole = in_fewest_chunks(problem, partial(_lowering, problem, False), room_bytes, least)
    if problem.layout == "NHWC":
        return whole
    by_image = in_fewest_chunks(problem, partial(_lowering, problem, True), room_bytes, least)
    if by_image.size_bytes > room_bytes:
        return whole
    return min(whole, by_image, key=partial(_moved_bytes, problem))


def _patches_are_pixels(problem: Conv) -> bool:
    """Whether `x` is already its own patch matrix: the filter is 1x1, unstrided and unpadded."""
    return problem.filter == problem.stride == (1, 1) and problem.padding == (0, 0)


def _patches_overlap(problem: Conv) -> bool:
    axes = zip(problem.filter, problem.stride, problem.dilation, strict=True)
    return any(taps > step // math.gcd(step, gap) for taps, step, gap in axes)


def _is_aligned(problem: Conv, tensor: str, chunks: int) -> bool:
    """Whether each of the tensor's chunks starts where a full-width access can."""
    return chunks == 1 or problem.elements[tensor] // chunks % vector_length(problem) == 0


def _lowering(problem: Conv, by_image: bool, images: int) -> Lowering:
    itemsize, groups, chunks = element(problem).itemsize, problem.groups, problem.n // images
    slices, written = images if by_image else 1, ROLES[problem.direction][2]
    pixels, length = images // slices * math.prod(problem.out_size), patch_depth(problem)
    is_matrix = groups == 1 if problem.layout == "NHWC" else slices == images
    copies_x = not (
        is_matrix and _patches_are_pixels(problem) and _is_aligned(problem, "x", chunks)
    )
    # Padding is free where the patches are copied anyway, and gives the GEMM full-width loads.
    depth = rounded_up(length, VECTOR_BYTES // itemsize) if copies_x else length
    sums_x = written == "x" and _patches_overlap(problem)
    sums_w = written == "w" and slices * chunks > 1
    w_bytes = slices * problem.k * depth * (4 if sums_w else itemsize)
    w_step_bytes = rounded_up(w_bytes, VECTOR_BYTES) if written == "w" else 0
    parts = {}
    if copies_x:
        parts["x"] = slices * groups * pixels * depth * (4 if sums_x else itemsize)
    if depth != length or slices > 1 or sums_w:
        parts["w"] = w_bytes + (chunks - 1) * w_step_bytes
    if not (is_matrix and _is_aligned(problem, "y", chunks)):
        parts["y"] = slices * pixels * problem.k * itemsize
    read, layout, (m, n, k) = _PRODUCTS[problem.layout, problem.direction]
    sizes = {"p": pixels, "f": problem.k // groups, "d": depth}
    gemm = Gemm(sizes[m], sizes[n], sizes[k], problem.dtype, layout, slices * groups)
    keeps_fp32 = (sums_x or sums_w) and itemsize < 4
    return Lowering(
        gemm, images, parts, keeps_fp32, read + written, slices, pixels, depth, w_step_bytes
    )


def _moved_bytes(problem: Conv, plan: Lowering) -> float:
    """Estimates the bytes moved. The GEMM's count for more where it needs narrow loads."""
    chunks, vector = problem.n // plan.images, vector_length(problem)
    staged = {name: size * (1 if name == "w" else chunks) for name, size in plan.parts.items()}
    own = {name: count * element(problem).itemsize for name, count in problem.elements.items()}
    narrowness = vector / math.gcd(plan.pixels, vector)
    return 2 * sum(staged.values()) + narrowness * sum((own | staged).values())


class CopyConstants(NamedTuple):
    """The flops of index arithmetic for each access, fitted to an H100's times."""

    gather_flops: float = 39.0
    # In col2im, for each tap that a pixel checks.
    scatter_flops: float = 48.0


CONSTANTS = CopyConstants()


class Im2col(TritonGemmBasedConv):
    algorithm = "gemm"
    own_version = "19502c913b89"
    offered = 12
    room_bytes = ROOM_BYTES

    def is_long_shot(self, problem: Conv, hardware: Hardware) -> bool:
        if problem.filter == (1, 1) or is_strided(problem):
            return False
        # Adding up overlapping patches is slow, and copying them pays only for many filters.
        is_slow = problem.direction == BACKWARD_DATA or problem.k < _MANY_FILTERS
        return is_slow and loads_widely(problem) and suits_tensor_cores(problem)

    def staging(self, problem: Conv) -> Lowering:
        return lowered(problem, self.room_bytes)

    def launches(
        self, config: Config, problem: Conv, hardware: Hardware, bias: bool = False
    ) -> list[Launch]:
        plan = self.staging(problem)
        read, written = plan.operands[:2], plan.operands[2]
        # The GEMM's fused bias runs along C's columns, and is the same for its whole batch.
        fused = bias and problem.layout == "NHWC" and problem.groups == 1
        launches = [filter_launch(problem, plan)] if "w" in read and "w" in plan.parts else []
        for chunk in range(problem.n // plan.images):
            copied = (name for name in read if name != "w" and name in plan.parts)
            launches += [image_launch(problem, plan, name, chunk) for name in copied]
            regions = [matrix_region(problem, plan, name, chunk) for name in plan.operands]
            launches += self.gemm_launches(config, plan, hardware, regions, fused)
            if written != "w" and (written in plan.parts or bias != fused):
                launches.append(image_launch(problem, plan, written, chunk, bias != fused))
        if written == "w" and "w" in plan.parts:
            launches.append(filter_launch(problem, plan))
        return launches

    def copies(self, problem: Conv, plan: Lowering) -> list[Stream]:
        return [_copy(problem, plan, name) for name in plan.parts]


def _copy(problem: Conv, plan: Lowering, tensor: str) -> Stream:
    """Describes the copy between a tensor and its matrix."""
    itemsize, staged = element(problem).itemsize, plan.parts[tensor]
    repeats = 1 if tensor == "w" else problem.n // plan.images
    own = problem.elements[tensor] * itemsize // repeats
    is_result, is_plain = tensor == plan.operands[2], tensor == "y" or _patches_are_pixels(problem)
    if tensor == "w":
        run = patch_depth(problem)
    else:
        channels = (problem.c if tensor == "x" else problem.k) // problem.groups
        pixels = math.prod(problem.out_size) if is_plain else 1
        run = channels if problem.layout == "NHWC" else pixels
    access = math.gcd(run, vector_length(problem)) * itemsize
    # col2im checks every tap for each pixel, whether or not a patch holds the pixel there.
    steps = math.prod(problem.filter) if tensor == "x" and is_result else 1
    accessed = staged + (own if is_result else staged)
    work = CONSTANTS.scatter_flops * own * steps if is_result else CONSTANTS.gather_flops * staged
    flops = work / access
    # A stride can skip most of the input.
    moved = staged + (own if is_result else min(own, staged))
    return Stream(moved, accessed, flops, access_bytes=access, serial_steps=steps, repeats=repeats)


def _buffer_of(problem: Conv, tensor: str) -> str:
    return "abc"[ROLES[problem.direction].index(tensor)]


def matrix_region(problem: Conv, plan: Lowering, tensor: str, chunk: int) -> Region:
    """Returns where a chunk's matrix for the tensor starts."""
    if tensor in plan.parts:
        return plan.region(tensor, chunk * plan.w_step_bytes if tensor == "w" else 0)
    start = 0 if tensor == "w" else _chunk_start(problem, plan, tensor, chunk)
    return Region(_buffer_of(problem, tensor), start * element(problem).itemsize)


def image_launch(
    problem: Conv, plan: Lowering, tensor: str, chunk: int, bias: bool = False
) -> Launch:
    """Returns the launch that copies a chunk of `x` or `y` to its matrix, or a result back."""
    is_x, is_result = tensor == "x", _buffer_of(problem, tensor) == "c"
    channels_last, pointwise = problem.layout == "NHWC", not is_x or _patches_are_pixels(problem)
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
    """Returns the launch that copies `w` to its matrices, or adds up its partials into it."""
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
    """Returns the pointers to a tensor and to its matrix, under the two `names`."""
    own, kind = _buffer_of(problem, tensor), element(problem).triton_name
    staged = "fp32" if plan.keeps_fp32 and own == "c" else kind
    matrix = Passed(matrix_region(problem, plan, tensor, chunk), f"*{staged}", 16)
    return dict(zip(names, (buffer(own, kind), matrix), strict=True))
