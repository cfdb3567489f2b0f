"""The override files of hipBLASLt and rocBLAS, and the results that their tools print."""

from __future__ import annotations

import csv
import re
from functools import lru_cache
from typing import NamedTuple

from tilecast.files.blas import FIELDS, blas_entry
from tilecast.files.entries import Entry
from tilecast.files.sheets import names_in
from tilecast.hardware_models.errors import InvalidInputError

RESULTS = "BLAS results"
_ALIASES = {"input_type": ("a_type", "b_type"), "output_type": ("c_type", "d_type")}
# hipblaslt-bench numbers its results in front of the header.
_NUMBERED = re.compile(r"\[[0-9]+\]:")
_ROW = re.compile(r"""["\s]*[a-z]["\s]*[,;\t|]""")


def is_blas_header(names: set[str]) -> bool:
    """Transposes alone would not show that a list is column-major."""
    names = set(map(_spelt, names))
    return {"transb", "m", "n", "k"} <= names and bool({"lda", "a_type", "input_type"} & names)


def _spelt(name: str) -> str:
    """A header may have been retyped as words."""
    return joined if (joined := name.replace(" ", "")) in FIELDS else name.replace(" ", "_")


class BlasTable(NamedTuple):
    """Columns are found by name, because they change from one version to the next."""

    format: str
    delimiter: str
    width: int
    places: tuple[tuple[str, int], ...]

    def has(self, line: str) -> bool:
        return bool(_ROW.match(line)) or line.count(self.delimiter) == self.width - 1

    def entry(self, line: str, dtype: str) -> Entry:
        quoted = '"' in line
        try:
            cells = (
                next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
                if quoted
                else line.split(self.delimiter)
            )
        except csv.Error as error:
            raise InvalidInputError(str(error)) from None
        if len(cells) < self.width or "".join(cells[self.width :]).strip():
            raise InvalidInputError(f"{len(cells)} cells under {self.width} columns; mend it")
        fields = {name: cells[place].strip() for name, place in self.places}
        if "a_type" not in fields:
            fields["a_type"] = fields["b_type"] = dtype
        return blas_entry(self.format, fields)


@lru_cache(maxsize=16)
def table_under(line: str) -> BlasTable | None:
    """None unless the line is a header."""
    delimiter, names = names_in(_NUMBERED.sub("", line))
    if not is_blas_header(set(names)):
        return None
    names = list(map(_spelt, names))
    while not names[-1]:
        names.pop()
    places = tuple(
        (field, place)
        for place, name in enumerate(names)
        for field in _ALIASES.get(name, (name,))
        if field in FIELDS
    )
    if len(dict(places)) < len(places):
        raise InvalidInputError("the header names a column twice; keep one")
    if "input_type" in names:
        kind = "rocBLAS override"
    else:
        kind = "hipBLASLt override" if "solution_index" in names else RESULTS
    return BlasTable(kind, delimiter, len(names), places)
