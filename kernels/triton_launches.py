"""The launches that carry out a GEMM with each Triton family."""

from __future__ import annotations

from collections.abc import Mapping

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.amd_space import OPTIONS as AMD_OPTIONS
from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.gemm import Gemm, operand_sizes, variant_of
from tilecast.kernels.launch import Launch, Parameter, TritonKernel, pointer, scalars
from tilecast.kernels.tiling import ceil_div, tile_count

# Masked-off lanes of an edge tile count past the operand's end, hence the margin.
_MOST_32_BIT_ELEMENTS = 2**31 - 2**16
_SUM_BLOCK = 1024


def tiled_launches(config: Mapping[str, int], problem: Gemm, hardware: Hardware) -> list[Launch]:
    variant = variant_of(problem)
    element = DTYPES[variant.dtype].triton_name
    splits = config["split_k"]
    wide = max(operand_sizes(problem).values()) > _MOST_32_BIT_ELEMENTS
    index = "i64" if wide else "i32"
    has_tf32 = hardware.vendor == "nvidia" or hardware.architecture == "gfx942"
    options = tuple((name, config[name]) for name in AMD_OPTIONS if name in config)
    kernel = TritonKernel(
        "tiled",
        "tiled_gemm",
        (
            pointer("a", element),
            pointer("b", element),
            pointer("c", element if splits == 1 else "fp32"),
            Parameter("m", index, variant.align_m),
            Parameter("n", index, variant.align_n),
            Parameter("k", index, variant.align_k),
            Parameter("batch", index),
            *scalars("fp32", "alpha", "beta"),
        ),
        (
            *((knob, config[knob]) for knob in ("block_m", "block_n", "block_k", "group_m")),
            ("a_transposed", variant.a_transposed),
            ("b_transposed", variant.b_transposed),
            ("precision", "tf32" if variant.dtype == "tf32" and has_tf32 else "ieee"),
            ("reads_c", variant.reads_c and splits == 1),
            ("wide", wide),
            ("chiplets", hardware.limits.chiplets if options else 1),
        ),
        config["num_warps"],
        config["num_stages"],
        options,
    )
    sizes = (problem.m, problem.n, problem.k, problem.batch)
    arguments = ("a", "b", "c" if splits == 1 else "workspace", *sizes, problem.alpha, problem.beta)
    tiles = tile_count(problem, config["block_m"], config["block_n"])
    main = Launch(kernel, (tiles, splits), arguments)
    return [main] if splits == 1 else [main, _sum_splits(problem, splits)]


def _sum_splits(problem: Gemm, splits: int) -> Launch:
    variant = variant_of(problem)
    size = operand_sizes(problem)["c"]
    kernel = TritonKernel(
        "tiled",
        "sum_splits",
        (
            pointer("partials", "fp32"),
            pointer("c", DTYPES[variant.dtype].triton_name),
            Parameter("size", "i32", variant.align_n),
            Parameter("splits", "i32"),
            Parameter("beta", "fp32"),
        ),
        (("reads_c", variant.reads_c), ("block", _SUM_BLOCK)),
    )
    arguments = ("workspace", "c", size, splits, problem.beta)
    return Launch(kernel, (ceil_div(size, _SUM_BLOCK), 1), arguments)


def naive_launches(config: Mapping[str, int], problem: Gemm) -> list[Launch]:
    variant = variant_of(problem)
    element = DTYPES[variant.dtype].triton_name
    kernel = TritonKernel(
        "naive",
        "naive_gemm",
        (
            *(pointer(name, element) for name in "abc"),
            *scalars("i64", "m", "n", "k"),
            *scalars("fp32", "alpha", "beta"),
        ),
        (
            *((knob, config[knob]) for knob in ("block_m", "block_n")),
            ("a_transposed", variant.a_transposed),
            ("b_transposed", variant.b_transposed),
            ("reads_c", variant.reads_c),
        ),
    )
    arguments = ("a", "b", "c", problem.m, problem.n, problem.k, problem.alpha, problem.beta)
    tiles = tile_count(problem, config["block_m"], config["block_n"])
    return [Launch(kernel, (tiles, 1), arguments)]
