"""How the compiler will carry out a kernel's products and loads, given its warps and stages."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.triton.dataflow import dependent_dots, feeds_dot_of
from tilecast.predictor.triton.work import Access, Dot, Section

# An asynchronous copy moves at least this many bytes.
_LEAST_COPY = 4


class Options(NamedTuple):
    """The compiler's options that the model knows."""

    warps: int = 4
    stages: int = 3
    most_registers: int | None = None


def uses_warp_groups(dot: Dot, options: Options, hardware: Hardware) -> bool:
    """Whether four warps multiply together, reading their operands from shared memory."""
    rows = hardware.limits.warp_group_rows
    fits = rows and dot.m % rows == 0 and options.warps % 4 == 0 and dot.batch == 1
    return bool(fits) and dot.dtype != "fp32"


def stages_of(section: Section, options: Options) -> int:
    return section.stages or (options.stages if section.can_pipeline else 1)


def is_prefetched(access: Access, section: Section, options: Options) -> bool:
    """Whether the compiler's pipeliner issues the load some trips before its use."""
    if access.kind != "load" or not section.loop or stages_of(section, options) < 2:
        return False
    is_wanted = section.stages or access.is_bulk or feeds_dot_of(section.loop, access.operation)
    thread_bytes = min(access.vector_bytes, max(access.tile_bytes / (32 * options.warps), 1))
    return bool(is_wanted) and max(thread_bytes, access.tile.bits / 8) >= _LEAST_COPY


def instructions(access: Access, threads: int) -> float:
    """Returns how many instructions each thread needs for the access."""
    return 0.0 if access.is_bulk else max(access.tile_bytes / access.vector_bytes / threads, 1)


def warp_tile(
    dot: Dot, section: Section, options: Options, hardware: Hardware
) -> tuple[float, float]:
    """Returns the rows and columns of a product that one warp computes."""
    rows, columns, warps = float(dot.m), float(dot.n), max(options.warps // dot.batch, 1)
    # The warps of products that feed each other lie along one side, so that they share no sums.
    feeds = bool(dependent_dots(dot.operation))
    if uses_warp_groups(dot, options, hardware):
        return 16 * max(rows / 16 / warps, 1), max(
            columns / (1 if feeds else max(16 * warps / rows, 1)), 8
        )
    if feeds or any(dot.operation in dependent_dots(each.operation) for each in section.dots):
        rows, columns = (rows / warps, columns) if rows >= columns else (rows, columns / warps)
    else:
        for _ in range(int(math.log2(warps))):
            is_tall = rows >= columns and rows > 16
            rows, columns = (rows / 2, columns) if is_tall else (rows, columns / 2)
    return max(rows, 16), max(columns, 8)
