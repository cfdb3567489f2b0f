"""The convolution families for the CPU."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import element, patch_depth
from tilecast.kernels.conv.family import ConvFamily, Stream
from tilecast.kernels.conv.inner_configs import gemm_families, joint_knobs
from tilecast.kernels.conv.inner_gemm import (
    ROOM_BYTES,
    GemmBasedConv,
    Staging,
    in_fewest_chunks,
)
from tilecast.kernels.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ROLES, Conv
from tilecast.kernels.family import Buffers, Call, Config, Toolchain
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.launch import source_text
from tilecast.kernels.problem import Array
from tilecast.kernels.tiling import Row

_FLOAT_BYTES = 4
# The matrices that are the GEMM's A, B and C.
_OPERANDS = {FORWARD: "wxy", BACKWARD_DATA: "wyx", BACKWARD_WEIGHTS: "yxw"}


class CpuIm2col(GemmBasedConv):
    """im2col in numpy around a CPU GEMM. Its matrices are fp32, so the result is rounded once."""

    algorithm = "gemm"
    own_version = "1"
    on_cpu = True
    vendors = ("cpu",)
    gemms = gemm_families(on_cpu=True)
    knobs = joint_knobs(gemms)
    room_bytes = ROOM_BYTES

    def staging(self, problem: Conv) -> Staging:
        return in_fewest_chunks(problem, partial(_staging, problem), self.room_bytes)

    def copies(self, problem: Conv, plan: Staging) -> list[Stream]:
        chunks, staged = problem.n // plan.images, plan.size_bytes
        moved = staged + _tensor_bytes(problem) / chunks
        # numpy copies on one core.
        return [Stream(moved, 2 * staged, staged / _FLOAT_BYTES, 1, _FLOAT_BYTES, repeats=chunks)]

    def build(self, config: Config, problem: Conv, tools: Toolchain) -> Any:
        inner, plan = self.inner(config), self.staging(problem)
        built = inner.family.build(inner.config, plan.gemm, tools)
        return partial(inner.family.bind, built, plan.gemm), self.workspace_bytes(config, problem)

    def bind(self, kernel: Any, problem: Conv, buffers: Buffers) -> Call:
        bind_gemm, workspace_bytes = kernel
        buffers = buffers.replace(workspace=buffers.workspace[:workspace_bytes])
        return Im2colCall(problem, self.staging(problem), bind_gemm, buffers)


def _staging(problem: Conv, images: int) -> Staging:
    pixels, depth = images * math.prod(problem.out_size), patch_depth(problem)
    filters, weights = problem.k // problem.groups, problem.k * depth
    m, n, k, layout = {
        FORWARD: (filters, pixels, depth, "NN"),
        BACKWARD_DATA: (depth, pixels, filters, "TN"),
        BACKWARD_WEIGHTS: (filters, depth, pixels, "NT"),
    }[problem.direction]
    sums = {BACKWARD_DATA: images * problem.c * math.prod(problem.size), BACKWARD_WEIGHTS: weights}
    floats = {
        "x": problem.groups * depth * pixels,
        "w": weights,
        "y": problem.k * pixels,
        "sums": sums.get(problem.direction, 0),
    }
    parts = {name: count * _FLOAT_BYTES for name, count in floats.items()}
    return Staging(Gemm(m, n, k, "fp32", layout, problem.groups), images, parts, keeps_fp32=False)


def _tensor_bytes(problem: Conv) -> int:
    return sum(problem.elements.values()) * element(problem).itemsize


class CpuNaive(ConvFamily):
    """The last resort on the CPU: one plain sum in C for each element of the result."""

    algorithm = "naive"
    version = "4b7c94a36760"
    on_cpu = True
    vendors = ("cpu",)
    last_resort = True

    def streams(self, config: Row, problem: Conv, hardware: Hardware) -> list[Stream]:
        itemsize, lanes = element(problem).itemsize, hardware.limits.warp_size
        # It loads both factors of every product, and uses one lane of one core.
        loaded, flops = problem.flops * itemsize, problem.flops * lanes
        return [Stream(_tensor_bytes(problem), loaded, flops, blocks=1, access_bytes=itemsize)]

    def build(self, config: Config, problem: Conv, tools: Toolchain) -> Any:
        defines = (element(problem).triton_name, f"writes_{ROLES[problem.direction][2]}")
        return tools.c_library(source_text("conv_cpu.c"), [each.upper() for each in defines])

    def bind(self, kernel: Any, problem: Conv, buffers: Buffers) -> Call:
        return naive_call(kernel, problem, buffers)


def _channels_first(problem: Conv, buffers: Buffers) -> dict[str, Array]:
    """Returns NCHW views of `x`, `w` and `y`."""
    axes = (0, 3, 1, 2) if problem.layout == "NHWC" else (0, 1, 2, 3)
    stored = zip(ROLES[problem.direction], (buffers.a, buffers.b, buffers.c), strict=True)
    return {name: array.reshape(problem.shapes[name]).transpose(axes) for name, array in stored}


class Im2colCall:
    """One im2col convolution, bound to its buffers.

    Patches are stored as `[channel, tap, image, pixel]`, so that numpy copies whole rows.
    """

    def __init__(
        self, problem: Conv, plan: Staging, bind_gemm: Callable[[Buffers], Call], buffers: Buffers
    ) -> None:
        def part(name: str, *shape: int) -> Array:
            start = plan.region(name).offset_bytes
            floats: Array = buffers.workspace[start : start + plan.parts[name]].view(np.float32)
            return floats.reshape(shape)

        self._direction, self._taps = problem.direction, list(_taps(problem))
        self._chunks = [slice(at, at + plan.images) for at in range(0, problem.n, plan.images)]
        tensors = _channels_first(problem, buffers)
        self._x, self._y = (tensors[name].swapaxes(0, 1) for name in "xy")
        self._w, self._is_padded = tensors["w"], any(problem.padding)
        self._patches = part("x", problem.c, *problem.filter, plan.images, *problem.out_size)
        self._filters = part("w", *self._w.shape)
        self._outputs = part("y", problem.k, plan.images, *problem.out_size)
        is_image = problem.direction == BACKWARD_DATA
        self._sums = part("sums", *((problem.c, plan.images, *problem.size) if is_image else (-1,)))
        shapes = zip(
            _OPERANDS[problem.direction],
            (each.shape for each in plan.gemm.operands.values()),
            strict=True,
        )
        a, b, c = (part(name, *shape) for name, shape in shapes)
        self._multiply = bind_gemm(
            Buffers(a=a, b=b, c=c, workspace=buffers.workspace[plan.size_bytes :])
        )

    def __call__(self) -> None:
        # As on a GPU, a result too large for its type is infinite, with no warning.
        with np.errstate(over="ignore", invalid="ignore"):
            getattr(self, f"_{self._direction}")()

    def _forward(self) -> None:
        self._filters[...] = self._w
        for chunk in self._chunks:
            self._gather(chunk)
            self._multiply()
            self._y[:, chunk] = self._outputs

    def _backward_data(self) -> None:
        self._filters[...] = self._w
        for chunk in self._chunks:
            self._outputs[...] = self._y[:, chunk]
            self._multiply()
            self._sums.fill(0)
            for in_patches, in_image in self._taps:
                self._sums[in_image] += self._patches[in_patches]
            self._x[:, chunk] = self._sums

    def _backward_weights(self) -> None:
        self._sums.fill(0)
        for chunk in self._chunks:
            self._gather(chunk)
            self._outputs[...] = self._y[:, chunk]
            self._multiply()
            self._sums += self._filters.ravel()
        self._w[...] = self._sums.reshape(self._w.shape)

    def _gather(self, chunk: slice) -> None:
        if self._is_padded:
            self._patches.fill(0)
        for in_patches, in_image in self._taps:
            self._patches[in_patches] = self._x[:, chunk][in_image]


def _taps(problem: Conv) -> Iterator[tuple[Any, Any]]:
    """Yields, for each tap that meets the image, an index into the patches and one into `x`."""
    every = slice(None)
    for (r, p, h), (s, q, w) in itertools.product(_spans(problem, 0), _spans(problem, 1)):
        yield (every, r, s, every, p, q), (every, every, h, w)


def _spans(problem: Conv, axis: int) -> Iterator[tuple[int, slice, slice]]:
    """Yields each tap along an axis, with the outputs and the inputs that it connects."""
    step, outputs = problem.stride[axis], np.arange(problem.out_size[axis])
    for tap in range(problem.filter[axis]):
        inputs = outputs * step + tap * problem.dilation[axis] - problem.padding[axis]
        if (met := np.flatnonzero((inputs >= 0) & (inputs < problem.size[axis]))).size:
            first, last = met[0], met[-1]
            yield tap, slice(first, last + 1), slice(inputs[first], inputs[last] + 1, step)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )


class _ConvJob(ctypes.Structure):
    """`Job` in conv_cpu.c."""

    _fields_ = (("tensors", _Tensor * 3), ("geometry", ctypes.c_int64 * 7))


def naive_call(library: ctypes.CDLL, problem: Conv, buffers: Buffers) -> Call:
    views = _channels_first(problem, buffers)
    tensors = tuple(
        _Tensor(each.ctypes.data, each.shape, tuple(step // each.itemsize for step in each.strides))
        for each in (views[name] for name in "xwy")
    )
    job = _ConvJob(tensors, (*problem.stride, *problem.padding, *problem.dilation, problem.groups))
    job.buffers = buffers  # The job holds only their addresses.
    return partial(library.convolve, ctypes.byref(job))
