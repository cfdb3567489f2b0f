"""The tiled Triton GEMM on AMD GPUs: which configurations suit each, and what they need."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from types import MappingProxyType

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.amd_profile import AmdBlock, amd_tiling
from tilecast.kernels.gemm import VECTOR_BYTES, Variant
from tilecast.kernels.tiled_space import KNOBS
from tilecast.kernels.tiling import Column, Tiling

# Triton's own names. `waves_per_eu` caps the registers so that so many waves fit a SIMD, and 0
# leaves that to the compiler.
OPTIONS = {"matrix_instr_nonkdim": (16, 32), "waves_per_eu": (0, 1, 2, 3, 4), "kpack": (1, 2)}
AMD_KNOBS = MappingProxyType(KNOBS | {"num_stages": (2, 1, 3, 4)} | OPTIONS)

_SIDES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 4, 8, 16)
_GROUP_M = 8
_REGISTER_GRANULE = 8
# Where a matrix instruction takes 8 bytes a lane, so that `kpack` can read two at once.
_PACKS = ("gfx90", "gfx94")
# Registers a thread: a base, and then for each sum, each load of a step, and each register's worth
# of a step's operands that it holds. Regressed on 250 code objects from Triton 3.6.
_REGISTERS = {"cdna": (9.7, 1.34, 1.87, 1.55, 0.75), "rdna": (12.8, 1.19, 2.15, 1.39, 0.81)}
# Nine in ten use less than this times the estimate. A config must have room for that.
_MARGIN = 1.15


def _has_matrix_unit(hardware: Hardware, variant: Variant) -> bool:
    if hardware.speeds:
        return bool(hardware.speeds.matrix_flops_per_cycle(variant.dtype))
    return variant.itemsize == 2


def amd_space(hardware: Hardware, variant: Variant) -> list[tuple[int, ...]]:
    """Rows of knob values, in the order of `AMD_KNOBS`, that fit LDS and should not spill."""
    rows = np.array(list(_shapes(hardware, variant)))
    knobs = dict(zip(AMD_KNOBS, rows.T, strict=True))
    wanted, cap = _wanted_registers(knobs, hardware, variant), _register_cap(knobs, hardware)
    fits = _lds_bytes(knobs, hardware, variant) <= hardware.limits.shared_bytes_per_block
    # A cap is worth asking for only where the compiler might just pass it.
    asked = knobs["waves_per_eu"] > 0
    useful = np.where(asked, np.abs(_MARGIN * wanted / cap - 1) < 0.05, _MARGIN * wanted <= cap)
    return [tuple(row) for row in rows[fits & useful].tolist()]


def _shapes(hardware: Hardware, variant: Variant) -> Iterator[tuple[int, ...]]:
    limits, matrix = hardware.limits, _has_matrix_unit(hardware, variant)
    is_cdna = limits.warp_size == 64
    wide = min(variant.a_access_bytes, variant.b_access_bytes) == VECTOR_BYTES
    # The compiler unrolls a whole step of plain multiply-adds, so those must stay short.
    row_sizes = (64, 128, 256, 512) if matrix and wide else (64, 128) if matrix else (64,)
    # RDNA has too few registers to hold a large step while it multiplies another.
    stages = (2, 3) if limits.async_copy and wide else (2,) if is_cdna else (1, 2)
    packs = hardware.architecture.startswith(_PACKS) and variant.itemsize == 2
    for rows, columns, row_bytes, waves in itertools.product(
        _SIDES, _SIDES, row_sizes, (1, 2, 4, 8)
    ):
        area, depth = rows * columns, row_bytes // variant.itemsize
        # Enough waves to use every SIMD, where the tile has an instruction for each.
        if waves != min(4, area // 256) and (waves != 8 or area < 64 * 128):
            continue
        if max(rows, columns) > 8 * min(rows, columns) or (
            row_bytes == 64 and wide and matrix and area < 64 * 64
        ):
            continue
        sides = (16, 32) if is_cdna and matrix and min(rows, columns) >= 64 else (16,)
        splits = _SPLITS if area <= 128 * 128 and row_bytes > min(row_sizes[-1] - 1, 64) else (1,)
        for count, split, side, cap in itertools.product(stages, splits, sides, (0, 2, 3, 4)):
            if split == 1 or not (cap or side == 32):
                kpack = 2 if packs else 1
                yield rows, columns, depth, waves, count, split, _GROUP_M, side, cap, kpack


def _register_terms(
    knobs: Mapping[str, Column], hardware: Hardware, variant: Variant
) -> list[Column]:
    rows, columns, lanes = knobs["block_m"], knobs["block_n"], hardware.limits.warp_size
    threads, depth_bytes = knobs["num_warps"] * lanes, knobs["block_k"] * variant.itemsize
    sums = rows * columns / threads
    loads = (
        (rows / variant.a_access_bytes + columns / variant.b_access_bytes) * depth_bytes / threads
    )
    staged = (rows + columns) * depth_bytes / threads / 4
    wave_area = np.maximum(rows * columns / knobs["num_warps"], 256)
    wave_rows = np.clip(np.sqrt(wave_area), wave_area / columns, rows)
    # RDNA 3 keeps each operand twice, once in each half of a wave.
    copies = 2 if hardware.architecture.startswith("gfx11") else 1
    operands = copies * (wave_rows + wave_area / wave_rows) * depth_bytes / lanes / 4
    if not _has_matrix_unit(hardware, variant):
        operands = 2 * np.sqrt(sums) * knobs["block_k"]
    return [np.ones_like(sums), sums, loads, staged * (knobs["num_stages"] > 1), operands]


def _wanted_registers(knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Column:
    weights = _REGISTERS["cdna" if hardware.limits.warp_size == 64 else "rdna"]
    terms = _register_terms(knobs, hardware, variant)
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


def _register_cap(knobs: Mapping[str, Column], hardware: Hardware) -> Column:
    """All of a block's waves must fit one compute unit."""
    limits = hardware.limits
    waves = np.maximum(
        knobs["num_warps"], np.maximum(knobs["waves_per_eu"], 1) * limits.simds_per_cu
    )
    share = limits.registers_per_cu // limits.warp_size // waves
    return np.minimum(
        share // _REGISTER_GRANULE * _REGISTER_GRANULE, limits.max_registers_per_thread
    )


def _lds_bytes(knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Column:
    # A load that goes through registers leaves one stage there. One straight to LDS does not.
    stages = knobs["num_stages"]
    buffers = stages if hardware.limits.async_copy else np.maximum(stages - 1, 1)
    return (knobs["block_m"] + knobs["block_n"]) * knobs["block_k"] * variant.itemsize * buffers


def amd_tiled_tiling(knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Tiling:
    wanted, cap = _wanted_registers(knobs, hardware, variant), _register_cap(knobs, hardware)
    tiling = Tiling(
        *(knobs["block_m"], knobs["block_n"], knobs["block_k"]),
        split_k=knobs["split_k"],
        group_m=knobs["group_m"],
        follows_chiplets=1,
        warps=knobs["num_warps"],
        registers=np.minimum(
            np.ceil(_MARGIN * wanted / _REGISTER_GRANULE) * _REGISTER_GRANULE, cap
        ),
        shared_bytes=_lds_bytes(knobs, hardware, variant),
    )
    packs = hardware.architecture.startswith(_PACKS)
    block = AmdBlock(
        tiling,
        instruction=knobs["matrix_instr_nonkdim"] * _has_matrix_unit(hardware, variant),
        a_access_bytes=variant.a_access_bytes,
        b_access_bytes=variant.b_access_bytes,
        lds_read_bytes=8 * knobs["kpack"] if packs else 16,
        prefetch=knobs["num_stages"] - 1,
        spills=np.maximum(_MARGIN * wanted - cap, 0),
    )
    return amd_tiling(block, hardware, variant)
