"""The launches that fill, check and steady a test on a GPU."""

from __future__ import annotations

import math

from tilecast.kernels.family import Leeway
from tilecast.kernels.gemm import Gemm, operand_strides
from tilecast.kernels.launch import Launch, TritonKernel, pointer, scalars
from tilecast.kernels.operands import Problem, element_of, operand_sizes, scale_shapes
from tilecast.kernels.reference import tolerance_for
from tilecast.kernels.tiling import ceil_div, tile_count

EVICT_BLOCK = 8192
_BLOCK = 1024
_REFERENCE_SIDE, _REFERENCE_DEPTH = 64, 16


def input_sizes(problem: Problem) -> dict[str, int]:
    """In elements: the operands and any scales."""
    scales = {name: math.prod(shape) for name, shape in scale_shapes(problem).items()}
    return operand_sizes(problem) | scales


def fill_all(problem: Problem) -> list[Launch]:
    return [fill(problem, name) for name in input_sizes(problem)]


def fill(problem: Problem, operand: str, scale: float = 1.0) -> Launch:
    """Each operand gets its own noise, the same every time. A scale of NaN poisons it."""
    return _fill(operand, _element(problem, operand), input_sizes(problem)[operand], scale)


def poison_workspace(problem: Problem, size_bytes: int) -> list[Launch]:
    """Two 16-bit NaNs side by side are an fp32 one too."""
    size = size_bytes // element_of(problem, "c").itemsize
    return [_fill("workspace", _element(problem, "c"), size, math.nan)] if size else []


def _fill(buffer: str, element: str, size: int, scale: float) -> Launch:
    parameters = (
        pointer("out", element),
        *scalars("i64", "size", "seed"),
        *scalars("fp32", "scale"),
    )
    kernel = TritonKernel("testbed", "fill", parameters, (("block", _BLOCK),))
    seed = 1000 * sum(buffer.encode())
    return Launch(kernel, (ceil_div(size, _BLOCK), 1), (buffer, size, seed, scale))


def reference(problem: Problem) -> list[Launch]:
    """Into the buffer `expected`, in fp32."""
    if isinstance(problem, Gemm):
        return [_gemm_reference(problem)]
    from tilecast.kernels.conv.testbed import reference_launch

    return [_fill("expected", "fp32", operand_sizes(problem)["c"], 0.0), reference_launch(problem)]


def _gemm_reference(problem: Gemm) -> Launch:
    scales = list(scale_shapes(problem))
    parameters = (
        *(pointer(name, _element(problem, name)) for name in "abc"),
        pointer("out", "fp32"),
        *scalars("i64", "m", "n", "k"),
        *scalars("fp32", "alpha", "beta"),
        *scalars("i64", "a_row", "a_depth", "b_column", "b_depth"),
        *(pointer(name, "fp32") for name in scales),
    )
    constants = (("side", _REFERENCE_SIDE), ("depth", _REFERENCE_DEPTH))
    absent = () if scales else (("scale_a", None), ("scale_b", None))
    p = problem
    tiles = tile_count(p, _REFERENCE_SIDE, _REFERENCE_SIDE)
    return Launch(
        TritonKernel("testbed", "reference_gemm", parameters, constants + absent, num_warps=8),
        (tiles, 1),
        ("a", "b", "c", "expected", p.m, p.n, p.k, p.alpha, p.beta, *operand_strides(p), *scales),
    )


def count_wrong(problem: Problem, tolerance: float | Leeway = 1.0) -> Launch:
    size = operand_sizes(problem)["c"]
    parameters = (
        pointer("got", _element(problem, "c")),
        pointer("expected", "fp32"),
        pointer("count", "i64"),
        *scalars("i64", "size"),
        *scalars("fp32", "absolute", "relative", "largest"),
    )
    kernel = TritonKernel("testbed", "count_wrong", parameters, (("block", _BLOCK),))
    arguments = ("c", "expected", "count", size, *tolerance_for(problem, tolerance))
    return Launch(kernel, (ceil_div(size, _BLOCK), 1), arguments)


def evict(blocks: int) -> Launch:
    parameters = (pointer("filler", "fp32"), pointer("sink", "fp32"))
    kernel = TritonKernel("testbed", "evict", parameters, (("block", EVICT_BLOCK),))
    return Launch(kernel, (blocks, 1), ("filler", "sink"))


def gate(patience: int, vendor: str) -> Launch:
    parameters = (pointer("flag", "i32"), *scalars("i32", "patience"))
    kernel = TritonKernel("testbed", "gate", parameters, (("atomically", vendor == "amd"),), 1)
    return Launch(kernel, (1, 1), ("flag", patience))


def _element(problem: Problem, operand: str) -> str:
    return element_of(problem, operand).triton_name
