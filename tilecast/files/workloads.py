"""Reading a plain list of GEMM problems."""

from __future__ import annotations

import re
from pathlib import Path

from tilecast.files.columns import gemm_reader
from tilecast.files.sheets import Sheet, content_of, csv_sheet, lines_of
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.gemm import Gemm

_BETWEEN_SIZES = re.compile(r"\s*[,;|xX\N{MULTIPLICATION SIGN}]\s*|\s+")


def read_workload(path: Path, dtype: str, layout: str) -> list[Gemm]:
    """Its distinct problems, in order. `dtype` and `layout` are for rows that give none."""
    content = content_of(path)
    sheet = csv_sheet(path, content, {"m", "n", "k"}.issubset) or _bare_sizes(path, content)
    read = gemm_reader(sheet, dtype, layout)
    with sheet.reading() as rows:
        problems = list(dict.fromkeys(map(read, rows)))
    if not problems:
        raise InvalidInputError(f"{path} lists no problem; give rows of M,N,K")
    return problems


def _bare_sizes(path: Path, content: bytes) -> Sheet:
    lines = enumerate((line.partition("#")[0].strip() for line in lines_of(content)), 1)
    rows = ((number, _BETWEEN_SIZES.split(line.replace('"', ""))) for number, line in lines)
    return Sheet(path, ["m", "n", "k"], rows)
