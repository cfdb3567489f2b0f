"""Rows of text from a file, however it was saved."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tilecast.hardware_models.errors import InvalidInputError

_LARGEST_BYTES = 1 << 30
_LINES_ABOVE_HEADER = 20


class Sheet:
    """A header and its rows, which can be read once. Cells keep their text."""

    def __init__(
        self,
        path: Path,
        header: list[str],
        rows: Iterable[tuple[int, list[str]]],
        implied_problem: tuple[str, ...] = (),
        unit: str = "line",
    ) -> None:
        self.path, self.header, self.implied_problem = path, header, implied_problem
        self.titles = [cell.strip().strip('"').strip() for cell in header]
        self.names = [title.lower() for title in self.titles]
        self._rows, self._unit, self._number = rows, unit, 0

    def place(self, name: str) -> int | None:
        if self.names.count(name := name.lower()) > 1:
            raise InvalidInputError(f"{self.path} has two columns named {name}; keep one")
        return self.names.index(name) if name in self.names else None

    def cells(self, names: Iterable[str | None]) -> Callable[[list[str]], tuple[str, ...]]:
        """A function from a row to these cells of it, empty for an absent column."""
        places = [None if name is None else self.place(name) for name in names]
        return lambda row: tuple(["" if place is None else row[place] for place in places])

    @contextmanager
    def reading(self) -> Iterator[Iterator[list[str]]]:
        """The rows that are not blank. An error raised meanwhile gains the file and the line."""
        try:
            yield self._filled_rows()
        except (InvalidInputError, csv.Error) as error:
            raise InvalidInputError(f"{self.path}, {self._unit} {self._number}: {error}") from None

    def _filled_rows(self) -> Iterator[list[str]]:
        width = len(self.header)
        for place, row in self._rows:
            self._number = place
            if not "".join(row).strip():
                continue
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise InvalidInputError(f"{len(row)} cells under {width} columns; mend it")
            # Tables that were joined end to end repeat their header.
            if row != self.header:
                yield row if len(row) == width else row[:width]


def content_of(path: Path, most_bytes: int = _LARGEST_BYTES + 1) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.peek(3)
            stream: io.BufferedIOBase = file
            if start.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            elif start.startswith(b"BZh"):
                import bz2

                stream = bz2.BZ2File(file)
            content = stream.read(most_bytes)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path}: {reason}; check the file") from None
    if len(content) > _LARGEST_BYTES:
        raise InvalidInputError(f"{path} holds over 1 GiB of text; split it")
    return content


def lines_of(content: bytes) -> io.TextIOWrapper:
    wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    # Bytes of another encoding pass through, so that a row can be written back as it came.
    encoding, errors = ("utf-16", "replace") if wide else ("utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(io.BytesIO(content), encoding, errors, newline="")


def csv_sheet(path: Path, content: bytes, is_header: Callable[[set[str]], bool]) -> Sheet | None:
    """None if none of the first lines is a header, judged by its names in lower case."""
    lines = lines_of(content)
    for above, line in enumerate(itertools.islice(lines, _LINES_ABOVE_HEADER)):
        delimiter = max(",;\t|", key=line.count)
        if is_header({name.strip().strip('"').strip() for name in line.lower().split(delimiter)}):
            reader = csv.reader(itertools.chain([line], lines), delimiter=delimiter)
            try:
                header = next(reader)
            except csv.Error as error:
                raise InvalidInputError(f"{path}, line {above + 1}: {error}") from None
            return Sheet(path, header, ((above + reader.line_num, row) for row in reader))
    return None


def whole_number(name: str, cell: str) -> int:
    # "1.000" may be one or a thousand, but "16.0" can only be what a spreadsheet made of 16.
    digits = cell.strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 16 and int(digits)):
        raise InvalidInputError(
            f"{name} is {cell.strip()!r}; write a whole number of 1 or more, in digits"
        )
    return int(digits)


def number(name: str, cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        raise InvalidInputError(
            f"{name} is {cell.strip()!r}; write a plain number with a decimal point, such as 1234.5"
        ) from None
