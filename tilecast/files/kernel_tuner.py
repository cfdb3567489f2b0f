"""Kernel Tuner's cache file, as the rows of a measurement table."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tilecast.files.plain_json import parse_json
from tilecast.files.sheets import Sheet, lines_of
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.kernels.foreign import value_of

_METADATA = ("time_us", "status", "kernel_version", "device")


def is_json(content: bytes) -> bool:
    return lines_of(content).read(256).lstrip().startswith("{")


def cache_sheet(path: Path, content: bytes) -> Sheet:
    """One problem, whose size is in the columns `problem_size_0` and on."""
    document = _document(path, lines_of(content).read())
    knobs, entries = document.get("tune_params_keys"), document.get("cache")
    if not (isinstance(knobs, list) and isinstance(entries, dict)):
        raise InvalidInputError(
            f"{path} is JSON with no tune_params_keys and cache; give a Kernel Tuner cache file "
            "or a CSV table"
        )
    given = document.get("problem_size")
    size = [str(each) for each in (given if isinstance(given, list) else [given])]
    size_columns = tuple(f"problem_size_{axis}" for axis in range(len(size)))
    # Never empty, or times of another kernel or GPU could be mixed with these.
    origin = [str(document.get(name) or "unnamed") for name in ("kernel_name", "device_name")]
    header = [*size_columns, *map(str, knobs)]
    rows = []
    for place, entry in enumerate(entries.values(), 1):
        if not isinstance(entry, dict) or not all(str(knob) in entry for knob in knobs):
            raise InvalidInputError(f"{path}, entry {place}: it lacks a parameter; mend the file")
        settings = [str(entry[str(knob)]) for knob in knobs]
        rows.append((place, [*size, *settings, *_outcome(entry), *origin]))
    return Sheet(path, [*header, *_METADATA], rows, size_columns, unit="entry")


def _document(path: Path, text: str) -> dict[str, Any]:
    # Entries are appended as text, so a file that is still open lacks its two closing braces.
    faults = []
    for ending in (text, text.rstrip().removesuffix(",") + "}}"):
        try:
            return dict(parse_json(ending))
        except InvalidInputError as error:
            faults.append(error)
    raise InvalidInputError(f"{path} is {faults[0]}; check the file")


def _outcome(entry: dict[str, Any]) -> tuple[str, str]:
    """Old files name a failure in place of the time, or give it a time of 1e20."""
    time_ms = value_of(entry.get("time"))
    if error := entry.get("__error__"):
        return "", str(error)
    if not isinstance(time_ms, str) and 0 < time_ms < 1e20:
        return f"{1e3 * time_ms:.9g}", "timed"
    return "", str(time_ms) if str(time_ms).endswith("Config") else "failed"
