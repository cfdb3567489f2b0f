"""Row-major problems as people list them: CSV, AITER's CSV, JSON Lines and bare sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields as fields_of
from typing import Any

from tilecast.files import entries
from tilecast.files.columns import CONV_COLUMN, GEMM_COLUMNS, conv_in
from tilecast.files.entries import Defaults, Entry, UnsupportedError, gemm_dtype, is_on
from tilecast.files.numerals import number, whole_number
from tilecast.files.plain_json import parse_json
from tilecast.files.sheets import Sheet
from tilecast.files.tally import Tally, Workload
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.gemm import Gemm

JSON_LINES, SIZES, CONVS = "JSON Lines", "sizes", "conv"

_COUNTS = ("count", "calls", "call_count")
_TOTALS = frozenset(("total", "totals", "total:", "grand total"))
_EXTRAS = {"bias": entries.BIAS, "activation": entries.ACTIVATION, "bpreshuffle": entries.SHUFFLED}
_AITER_ONLY = {"outdtype", "scaleab", "bpreshuffle", "q_dtype_w", "cu_num"}
# These look like part of a problem, but tools disagree on what they mean.
_DOUBTFUL = {
    **dict.fromkeys(("b", "batch_count", "batch_size"), "batch"),
    **dict.fromkeys(("transa", "transb", "trans_a", "trans_b", "lda", "ldb", "ldc"), "layout"),
    **dict.fromkeys(("precision", "data_type", "datatype", "a_type", "out_dtype"), "dtype"),
}
_READ = (
    *GEMM_COLUMNS, "alpha", CONV_COLUMN, "outdtype", "q_dtype_w", "scaleab", *_COUNTS, *_EXTRAS,
)  # fmt: skip
_CONV_FIELDS = {field.name for field in fields_of(Conv)}
_BETWEEN_SIZES = re.compile(r"\s*[,;|x\N{MULTIPLICATION SIGN}]\s*|\s+")


def is_list_header(names: set[str]) -> bool:
    return {"m", "n", "k"} <= names or (CONV_COLUMN in names and bool(names & {"kernel", *_COUNTS}))


def read_sheet(sheet: Sheet, defaults: Defaults) -> Workload:
    kind = "AITER CSV" if _AITER_ONLY.intersection(sheet.names) else "CSV"
    columns = {name: name for name in _READ if name in sheet.names}
    if kind != "CSV" and "b" in sheet.names:
        columns.setdefault("batch", "b")
    notes = _doubts([name for name in sheet.names if name not in columns.values()])
    tally, cells_of = Tally(), sheet.cells(columns.values())
    with sheet.reading() as rows:
        for row in rows:
            if row[0].strip().lower() in _TOTALS:
                tally.skipped.add("a row of totals", 1, sheet.line)
                continue
            if seen := tally.recent.get(cells := cells_of(row)):
                seen.count += 1
                continue
            try:
                fields = dict(zip(columns, map(str.strip, cells), strict=True))
                entry = _entry(kind, fields, defaults, notes)
            except UnsupportedError as reason:
                entry = Entry(kind, skipped=str(reason))
            tally.add(cells, entry, sheet.line)
    return tally.workload()


def json_entry(line: str, defaults: Defaults) -> Entry:
    """An object with a CSV's columns, or one of the problems that `workload --json` prints."""
    try:
        document = parse_json(line)
    except InvalidInputError as error:
        raise InvalidInputError(f"it is {error}; write one object on each line") from None
    given = {name.strip().lower(): value for name, value in document.items()}
    if len(given) < len(document):
        raise InvalidInputError("two keys differ only in letter case; keep one")
    fields = {name: str(given[name]).strip() for name in _READ if given.get(name) is not None}
    operation = str(given.get("op") or "gemm").strip().lower()
    if operation == "conv" and CONV_COLUMN not in fields:
        conv = _conv(given, defaults)
        return Entry(JSON_LINES, (conv,), _calls(fields), _extras(fields))
    if operation not in ("gemm", "matmul", "conv"):
        raise entries.other_operation(operation)
    return _entry(JSON_LINES, fields, defaults, _doubts(list(given)))


def sizes_entry(line: str, defaults: Defaults) -> Entry:
    cells = size_cells(line)
    if len(cells) != 3:
        remedy = "name the columns in a header" if len(cells) > 3 else "give M, N and K"
        raise InvalidInputError(f"{len(cells)} cells under 3 columns; {remedy}")
    m, n, k = map(whole_number, "mnk", cells)
    return Entry(SIZES, (Gemm(m, n, k, defaults.dtype, defaults.gemm_layout),))


def size_cells(line: str) -> list[str]:
    return _BETWEEN_SIZES.split(line.partition("#")[0].replace('"', "").rstrip(",;| \t").strip())


def conv_entry(line: str, defaults: Defaults) -> Entry:
    return Entry(CONVS, (_short_conv(line.partition("#")[0], defaults),))


def _entry(
    kind: str, fields: Mapping[str, str], defaults: Defaults, notes: tuple[str, ...]
) -> Entry:
    get = fields.get
    if get(CONV_COLUMN) and not get("m"):
        conv = _short_conv(fields[CONV_COLUMN], defaults)
        return Entry(kind, (conv,), _calls(fields), _extras(fields))
    inputs = tuple(filter(None, (get("dtype"), get("q_dtype_w")))) or (defaults.dtype,)
    dtype = gemm_dtype(inputs, (fields["outdtype"],) if get("outdtype") else ())
    if is_on(get("scaleab", "")) and DTYPES[dtype].output is None:
        notes += (entries.SCALES,)
    gemm = Gemm(
        whole_number("m", get("m", "")),
        whole_number("n", get("n", "")),
        whole_number("k", get("k", "")),
        dtype,
        get("layout") or defaults.gemm_layout,
        whole_number("batch", get("batch") or "1"),
        number("alpha", get("alpha") or "1"),
        number("beta", get("beta") or "0"),
    )
    return Entry(kind, (gemm,), _calls(fields), _extras(fields) + notes)


def _calls(fields: Mapping[str, str]) -> int:
    for name in _COUNTS:
        if fields.get(name):
            if calls := whole_number(name, fields[name], 0):
                return calls
            raise UnsupportedError("the count is 0")
    return 1


def _extras(fields: Mapping[str, str]) -> tuple[str, ...]:
    return tuple([note for name, note in _EXTRAS.items() if name in fields and is_on(fields[name])])


def _doubts(names: list[str]) -> tuple[str, ...]:
    doubtful = (name for name in dict.fromkeys(names) if name in _DOUBTFUL)
    return tuple(f"{name} is not read; tilecast reads {_DOUBTFUL[name]}" for name in doubtful)


def _short_conv(text: str, defaults: Defaults) -> Conv:
    return conv_in(text, dtype=defaults.dtype, layout=defaults.conv_layout)


def _conv(given: Mapping[str, Any], defaults: Defaults) -> Conv:
    if missing := [name for name in ("n", "c", "size", "k", "filter") if given.get(name) is None]:
        raise InvalidInputError(f"the convolution has no {', '.join(missing)}; add it")
    # A misspelt setting would leave its default in place, and so give another convolution.
    if unknown := given.keys() - _CONV_FIELDS - {"op", "name", *_COUNTS, *_EXTRAS}:
        raise InvalidInputError(f"a convolution has no {min(unknown)[:40]!r}; check its spelling")
    if given.get("transposed") not in (None, True, False):
        raise InvalidInputError("transposed is neither true nor false; write one of them")
    settings: dict[str, Any] = {"dtype": defaults.dtype, "layout": defaults.conv_layout}
    settings |= {name: given[name] for name in _CONV_FIELDS if given.get(name) is not None}
    for name in settings.keys() - {"dtype", "layout", "direction", "transposed"}:
        values = (
            settings[name] if (several := isinstance(settings[name], list)) else [settings[name]]
        )
        numbers = [whole_number(name, str(value), 0) for value in values]
        settings[name] = numbers if several else numbers[0]
    settings["dtype"] = gemm_dtype((str(settings["dtype"]),), ())
    return Conv(**settings)
