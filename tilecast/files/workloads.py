"""Reading a plain list of problems."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tilecast.files.columns import CONV_COLUMN, gemm_reader
from tilecast.files.miopen_driver import convs_of_line, is_driver_line
from tilecast.files.sheets import Sheet, content_of, csv_sheet, lines_of
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.conv.text import conv_from_text
from tilecast.kernels.operands import Problem

_BETWEEN_SIZES = re.compile(r"\s*[,;|xX\N{MULTIPLICATION SIGN}]\s*|\s+")


@dataclass(frozen=True)
class Remark:
    """One reason, how many lines it is true of, and the first of them."""

    reason: str
    count: int
    line: int


@dataclass(frozen=True)
class Workload:
    format: str
    # The calls of each distinct problem, in order of first appearance.
    counts: Mapping[Problem, int]
    # Lines of other operations, and of problems that tilecast cannot run.
    skipped: tuple[Remark, ...] = ()
    # Lines whose problem is kept, though something in them is no part of what is tuned.
    notes: tuple[Remark, ...] = ()


def read_workload(path: Path, dtype: str, layout: str | None) -> Workload:
    """`dtype` and `layout` are for rows that give none."""
    content = content_of(path)
    problems: Counter[Problem]
    if sheet := _conv_lines(path, content):
        with sheet.reading() as rows:
            problems = Counter(c for (line,) in rows for c in _convs(line, dtype, layout))
    else:
        sheet = csv_sheet(path, content, {"m", "n", "k"}.issubset) or _bare_sizes(path, content)
        read = gemm_reader(sheet, dtype, layout or "NT")
        with sheet.reading() as rows:
            problems = Counter(map(read, rows))
    if not problems:
        raise InvalidInputError(f"{path} lists no problem; give rows of M,N,K")
    return Workload("list", problems)


def _conv_lines(path: Path, content: bytes) -> Sheet | None:
    """If the first line that is no comment is a convolution. A driver's flags may have a `#`."""
    numbered = enumerate(map(str.strip, lines_of(content)), 1)
    lines = [(number, [line]) for number, line in numbered if line and line[0] != "#"]
    first = lines[0][1][0] if lines else ""
    is_conv = is_driver_line(first) or first.lower().startswith("conv ")
    return Sheet(path, [CONV_COLUMN], iter(lines)) if is_conv else None


def _convs(line: str, dtype: str, layout: str | None) -> list[Conv]:
    if is_driver_line(line):
        return convs_of_line(line)
    return [conv_from_text(line, dtype=dtype, layout=layout)]


def _bare_sizes(path: Path, content: bytes) -> Sheet:
    lines = enumerate((line.partition("#")[0].strip() for line in lines_of(content)), 1)
    rows = ((number, _BETWEEN_SIZES.split(line.replace('"', ""))) for number, line in lines)
    return Sheet(path, ["m", "n", "k"], rows)
