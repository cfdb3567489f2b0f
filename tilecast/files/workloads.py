"""Reading a workload: the problems that a model runs, in any of the formats that list them."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilecast.files.blas_tables import is_blas_header
from tilecast.files.entries import Defaults
from tilecast.files.logs import is_logged, read_lines
from tilecast.files.problem_lists import is_list_header, read_sheet
from tilecast.files.sheets import LINES_ABOVE_HEADER, csv_sheet, streamed_lines
from tilecast.files.tally import Remark, Workload
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.dtypes import dtype_name
from tilecast.kernels.gemm import LAYOUTS

__all__ = ["Remark", "Workload", "read_workload"]

_CONV_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC")


def read_workload(path: Path, dtype: str, layout: str | None) -> Workload:
    """`dtype` and `layout` are for lines that give none. It has at least one problem."""
    defaults = _defaults(dtype, layout)
    with collector_paused(), streamed_lines(path) as rest:
        first = list(itertools.islice(rest, LINES_ABOVE_HEADER))
        lines = itertools.chain(first, rest)
        # In a script, a comment such as "# batch, m, n, k" is no header.
        if any(map(is_logged, first)):
            first = [line for line in first if not line.startswith("#")]
        is_list = csv_sheet(path, first, _is_row_major)
        if is_list and (sheet := csv_sheet(path, lines, _is_row_major)):
            workload = read_sheet(sheet, defaults)
        else:
            workload = read_lines(path, lines, defaults)
    if not workload.counts:
        reasons = "".join(f"line {each.line}: {each.reason}; " for each in workload.skipped[:3])
        raise InvalidInputError(
            f"{path} lists no problem that tilecast can run; {reasons}give rows of M,N,K, or a log "
            "of GEMMs or convolutions"
        )
    return workload


@contextmanager
def collector_paused() -> Iterator[None]:
    """A workload's problems hold no cycles, and searching a million for them doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _is_row_major(names: set[str]) -> bool:
    return is_list_header(names) and not is_blas_header(names)


def _defaults(dtype: str, layout: str | None) -> Defaults:
    """A layout is for the operation that has such a layout."""
    name = (layout or "NT").strip().upper()
    if name in LAYOUTS:
        return Defaults(dtype_name(dtype), gemm_layout=name)
    if name in _CONV_LAYOUTS:
        return Defaults(dtype_name(dtype), conv_layout=name)
    raise InvalidInputError(f"unknown layout {layout!r}; use {', '.join(LAYOUTS)}, NCHW or NHWC")
