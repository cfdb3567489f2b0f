"""The persistent, stream-K and skinny GEMMs, described by how they differ from the tiled one."""

from __future__ import annotations

from collections.abc import Mapping

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.gemm import Variant
from tilecast.kernels.tiled_profile import tiled_tiling
from tilecast.kernels.tiling import Column, Tiling


def any_tiling(knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Tiling:
    return tiled_tiling({"split_k": 1, "group_m": 8, **knobs}, hardware, variant)._replace(
        shared_bytes=0
    )
