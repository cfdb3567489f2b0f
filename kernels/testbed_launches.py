"""The launches that fill, check and steady a test on a GPU."""

from __future__ import annotations

import math

from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.gemm import Gemm, operand_sizes, operand_strides, variant_of
from tilecast.kernels.launch import Launch, TritonKernel, pointer, scalars
from tilecast.kernels.reference import tolerance_for
from tilecast.kernels.tiling import ceil_div, tile_count

EVICT_BLOCK = 8192
_BLOCK = 1024
_REFERENCE_SIDE, _REFERENCE_DEPTH = 64, 16


def fill(problem: Gemm, operand: str, scale: float = 1.0) -> Launch:
    """Each operand gets its own noise, the same every time. A scale of NaN poisons it."""
    return _fill(problem, operand, operand_sizes(problem)[operand], scale)


def poison_workspace(problem: Gemm, size_bytes: int) -> list[Launch]:
    """Two 16-bit NaNs side by side are an fp32 one too."""
    size = size_bytes // variant_of(problem).itemsize
    return [_fill(problem, "workspace", size, math.nan)] if size else []


def _fill(problem: Gemm, buffer: str, size: int, scale: float) -> Launch:
    parameters = (
        pointer("out", _element(problem)),
        *scalars("i64", "size", "seed"),
        *scalars("fp32", "scale"),
    )
    kernel = TritonKernel("testbed", "fill", parameters, (("block", _BLOCK),))
    seed = 1000 * ord(buffer[0])
    return Launch(kernel, (ceil_div(size, _BLOCK), 1), (buffer, size, seed, scale))


def reference(problem: Gemm) -> Launch:
    parameters = (
        *(pointer(name, _element(problem)) for name in "abc"),
        pointer("out", "fp32"),
        *scalars("i64", "m", "n", "k"),
        *scalars("fp32", "alpha", "beta"),
        *scalars("i64", "a_row", "a_depth", "b_column", "b_depth"),
    )
    constants = (("side", _REFERENCE_SIDE), ("depth", _REFERENCE_DEPTH))
    p = problem
    tiles = tile_count(p, _REFERENCE_SIDE, _REFERENCE_SIDE)
    return Launch(
        TritonKernel("testbed", "reference_gemm", parameters, constants, num_warps=8),
        (tiles, 1),
        ("a", "b", "c", "expected", p.m, p.n, p.k, p.alpha, p.beta, *operand_strides(p)),
    )


def count_wrong(problem: Gemm, tolerance: float = 1.0) -> Launch:
    size = operand_sizes(problem)["c"]
    parameters = (
        pointer("got", _element(problem)),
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


def _element(problem: Gemm) -> str:
    return DTYPES[variant_of(problem).dtype].triton_name
