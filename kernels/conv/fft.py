"""Convolution as a product of spectra, by PyTorch's FFT in fp32.

The transform is circular and has a stride of 1. A stride is taken from its result, or in
backward-data spread out in its input. Padding and dilation are phases of the filters' spectra.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import element, rounded_up
from tilecast.kernels.conv.family import ConvFamily, Stream
from tilecast.kernels.conv.in_torch import channels_first, full_precision
from tilecast.kernels.conv.problem import BACKWARD_DATA, FORWARD, Conv, Extents
from tilecast.kernels.family import Buffers, Call, Config, Tolerance
from tilecast.kernels.tiling import (
    MAX_WORKSPACE_BYTES,
    Row,
    ceil_div,
    workspace_shortfall,
)

# A chunk takes about ten launches, and the timer must queue many calls before any one starts.
_MOST_CHUNKS = 4
_REAL_BYTES, _COMPLEX_BYTES, _ALIGNMENT = 4, 8, 256
# A transform's result and its work area, and for the inverse a copy of its input too.
_FORWARD_TEMPORARIES, _INVERSE_TEMPORARIES = 2, 3
# The FFT libraries are several times slower for a length with a larger prime factor.
_FACTORS = (2, 3, 5, 7)
# With no more taps than this and one group, it took over four times the best on 223 timed layers.
_FEW_TAPS = 9


class Spectra(NamedTuple):
    """The arrays for one chunk of the batch.

    Chunks are equal in size, so the last two may overlap.
    """

    images: int
    lengths: Extents
    # The shape of each array in the workspace. `canvas` is the padded real input, and the rest are
    # complex.
    shapes: Mapping[str, Extents]

    def bytes_of(self, name: str) -> int:
        itemsize = _REAL_BYTES if name == "canvas" else _COMPLEX_BYTES
        return itemsize * math.prod(self.shapes[name])

    @property
    def size_bytes(self) -> int:
        """Their size plus PyTorch's own temporaries, so that a workspace limit counts those too."""
        temporaries = max(
            _FORWARD_TEMPORARIES * self.bytes_of("inputs"),
            _INVERSE_TEMPORARIES * self.bytes_of("outputs"),
        )
        return temporaries + sum(rounded_up(self.bytes_of(n), _ALIGNMENT) for n in self.shapes)


class Fft(ConvFamily):
    algorithm = "fft"
    directions = (FORWARD, BACKWARD_DATA)
    uses_torch = True
    most_launches = 48
    # Its error follows the length of the transforms, however few taps the filter has.
    tolerance = Tolerance(additions=8)
    room_bytes = MAX_WORKSPACE_BYTES

    # It leaves out PyTorch's version, so that a trained model stays valid on other machines.
    version = "e5c075217bdf"

    def spectra(self, problem: Conv) -> Spectra:
        return _in_fewest_chunks(problem, self.room_bytes)

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        reason = super().refusal(problem, hardware)
        return reason or workspace_shortfall(self.spectra(problem).size_bytes, self.room_bytes)

    def workspace_bytes(self, config: Config, problem: Conv) -> int:
        return self.spectra(problem).size_bytes

    def is_long_shot(self, problem: Conv, hardware: Hardware) -> bool:
        return problem.groups == 1 and math.prod(problem.filter) <= _FEW_TAPS

    def streams(self, config: Row, problem: Conv, hardware: Hardware) -> list[Stream]:
        plan = self.spectra(problem)
        size = {name: plan.bytes_of(name) for name in plan.shapes}
        a, _, c = (problem.elements[n] * element(problem).itemsize for n in problem.roles)
        a, c = (each // problem.n * plan.images for each in (a, c))
        # A complex multiply-add is 8 operations, and a complex number 8 bytes.
        filters = size["taps"] + 2 * size["half"] + size["filters"] + size["canvas"]
        once = Stream(filters, filters, size["filters"] * problem.filter[0], launches=4)
        operands = size["inputs"] + size["filters"] + size["outputs"]
        each = [
            _copy(a, a // element(problem).itemsize * _REAL_BYTES, element(problem).itemsize),
            _transform(size["inputs"], plan.lengths),
            _copy(size["inputs"], size["inputs"], _COMPLEX_BYTES),
            Stream(operands, operands, size["filters"] * plan.images),
            _copy(size["outputs"], size["outputs"], _COMPLEX_BYTES),
            _transform(size["outputs"], plan.lengths),
            _copy(size["outputs"], c, element(problem).itemsize),
        ]
        chunks = ceil_div(problem.n, plan.images)
        return [once, *(stream._replace(repeats=chunks) for stream in each)]

    def bind(self, kernel: Any, problem: Conv, buffers: Buffers) -> Call:
        import torch

        plan = self.spectra(problem)
        arrays = _carved(plan, buffers.workspace)
        transform_filters = _filter_transform(problem, plan, buffers.b, arrays)
        canvas, inputs, filters, outputs = (
            arrays[name] for name in ("canvas", "inputs", "filters", "outputs")
        )
        source, target = (
            channels_first(problem, each).unflatten(1, (problem.groups, -1))
            for each in (buffers.a, buffers.c)
        )
        read, _, written = problem.roles
        painted, wanted = canvas[_pixels(problem, read)], _pixels(problem, written)
        operands = [each.flatten(0, 2) for each in (inputs, filters, outputs)]
        # A batched GEMM is slow with nothing to add up, as in a depthwise convolution.
        multiply = torch.mul if inputs.shape[-1] == 1 else torch.bmm
        starts = [*range(0, problem.n - plan.images, plan.images), problem.n - plan.images]

        @full_precision()
        def call() -> None:
            transform_filters()
            canvas.zero_()
            for start in starts:
                painted.copy_(source[start : start + plan.images])
                inputs.permute(3, 2, 4, 0, 1).copy_(torch.fft.rfft2(canvas))
                multiply(*operands[:2], out=operands[2])
                # This norm leaves the inverse unscaled: the filters' spectra have the factor.
                result = torch.fft.irfft2(
                    outputs.permute(3, 2, 4, 0, 1), plan.lengths, norm="forward"
                )
                target[start : start + plan.images].copy_(result[wanted])
                del result

        return call


@lru_cache(maxsize=256)
def _in_fewest_chunks(problem: Conv, room_bytes: int) -> Spectra:
    """Returns the plan with the fewest chunks that fits, or else the smallest plan."""
    for images in dict.fromkeys(ceil_div(problem.n, count + 1) for count in range(_MOST_CHUNKS)):
        if (plan := _plan(problem, images)).size_bytes <= room_bytes:
            break
    return plan


def _plan(problem: Conv, images: int) -> Spectra:
    # What wraps round from one side's padding lands in the other's, so one of them is enough.
    axes = zip(problem.size, problem.padding, problem.out_size, problem.stride, strict=True)
    lengths = tuple(_fast_length(max(x + pad, (y - 1) * step + 1)) for x, pad, y, step in axes)
    groups, (rows, columns) = problem.groups, (lengths[0], lengths[1] // 2 + 1)
    channels = {"x": problem.c // groups, "y": problem.k // groups}
    read, written = channels[problem.roles[0]], channels[problem.roles[2]]
    shapes = {
        "taps": (*problem.filter, groups, read, written),
        "half": (problem.filter[0], columns, groups, read, written),
        "filters": (rows, columns, groups, read, written),
        "canvas": (images, groups, read, *lengths),
        "inputs": (rows, columns, groups, images, read),
        "outputs": (rows, columns, groups, images, written),
    }
    return Spectra(images, lengths, shapes)


def _fast_length(least: int) -> int:
    """Returns the next even FFT length that has only small prime factors."""
    lengths = [2]
    for factor in _FACTORS:
        for length in list(lengths):
            while length < least:
                lengths.append(length := length * factor)
    return min(length for length in lengths if length >= least)


def _carved(plan: Spectra, workspace: Any) -> dict[str, Any]:
    """Returns the plan's arrays as views of the workspace."""
    import torch

    arrays, start = {}, 0
    for name, shape in plan.shapes.items():
        size, kind = plan.bytes_of(name), torch.float32 if name == "canvas" else torch.complex64
        arrays[name] = workspace[start : start + size].view(kind).view(shape)
        start += rounded_up(size, _ALIGNMENT)
    return arrays


def _pixels(problem: Conv, tensor: str) -> tuple[Any, ...]:
    """Returns the index of the pixels of `x` or `y` within a transform."""
    if tensor == "x":
        return (..., *map(slice, problem.size))
    axes = zip(problem.out_size, problem.stride, strict=True)
    return (..., *(slice(0, (y - 1) * step + 1, step) for y, step in axes))


def _filter_transform(problem: Conv, plan: Spectra, w: Any, arrays: Mapping[str, Any]) -> Call:
    """Returns a call that computes the filters' spectra, as two matrix products.

    With so few taps, that beats an FFT and needs no padded copy.
    """
    import torch

    taps, half, filters = arrays["taps"], arrays["half"], arrays["filters"]
    down, across = (
        torch.as_tensor(_phases(problem, plan, axis), device=w.device) for axis in (0, 1)
    )
    by_group = channels_first(problem, w).unflatten(0, (problem.groups, -1))
    source = by_group.permute(3, 4, 0, *((2, 1) if problem.direction == FORWARD else (1, 2)))
    across = across.expand(len(taps), -1, -1).contiguous()

    def call() -> None:
        taps.copy_(source)
        torch.bmm(across, taps.flatten(2), out=half.flatten(2))
        torch.mm(down, half.flatten(1), out=filters.flatten(1))

    return call


def _phases(problem: Conv, plan: Spectra, axis: int) -> NDArray[np.complex64]:
    """Returns the DFT matrix `[frequency, tap]` for one axis.

    It includes the inverse transform's scale. For backward-data it is conjugated.
    """
    length, sign = plan.lengths[axis], 1 if problem.direction == FORWARD else -1
    offsets = np.arange(problem.filter[axis]) * problem.dilation[axis] - problem.padding[axis]
    turns = np.outer(np.arange(plan.shapes["filters"][axis]), offsets) % length / length
    return np.asarray(np.exp(sign * 2j * np.pi * turns) / length, np.complex64)


def _copy(read_bytes: int, written_bytes: int, access_bytes: int) -> Stream:
    """Describes a copy that reorders or converts, one element at a time."""
    moved = read_bytes + written_bytes
    return Stream(moved, moved, access_bytes=access_bytes)


def _transform(spectra_bytes: int, lengths: Extents) -> Stream:
    """Describes a 2-D FFT, which passes over the data once for each axis."""
    flops = 5 * math.log2(math.prod(lengths)) * spectra_bytes / _COMPLEX_BYTES
    moved = 2 * len(lengths) * spectra_bytes
    return Stream(moved, moved, flops, access_bytes=_COMPLEX_BYTES, launches=len(lengths))
