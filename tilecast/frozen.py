"""The frozen file: a store's winners as read-only JSON, for deployment."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.paths import write_atomically
from tilecast.store import Key, Winner

FORMAT = "tilecast-frozen"
FORMAT_VERSION = 1

_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys((*Key._fields, "search", "created_utc", "kernel"), str),
    "compute_units": int, "config": dict, "time_us": int | float, "samples": int,
}  # fmt: skip


def latest(winners: Iterable[Winner]) -> list[Winner]:
    """The newest for each question, or of equally new ones the first, in a fixed order."""
    newest: dict[tuple[object, ...], Winner] = {}
    for winner in sorted(winners, key=lambda winner: winner.created_utc, reverse=True):
        newest.setdefault(winner.key.question, winner)
    return sorted(newest.values(), key=lambda winner: winner.key)


def entry(winner: Winner) -> dict[str, Any]:
    fields = winner._asdict()
    return {**fields.pop("key")._asdict(), **fields}


def write_frozen(path: Path, winners: Iterable[Winner]) -> int:
    """Adds the winners to the file, in place of older ones, and counts its entries."""
    entries = [
        entry(each) for each in latest([*winners, *(read_frozen(path) if path.exists() else ())])
    ]
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": entries}
    write_atomically(path, (json.dumps(document, indent=1) + "\n").encode())
    return len(entries)


def read_frozen(path: Path) -> list[Winner]:
    remedy = "make one with `tilecast store freeze`"
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not a frozen file ({error}); {remedy}") from None
    is_ours = isinstance(document, dict) and document.get("format") == FORMAT
    if not is_ours or not isinstance(document.get("entries"), list):
        raise InvalidInputError(f"{path} is not a frozen file; {remedy}")
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise InvalidInputError(
            f"{path} has format {version!r} and this tilecast reads {FORMAT_VERSION}; "
            "upgrade tilecast"
        )
    winners = []
    for number, fields in enumerate(document["entries"], 1):
        if fault := _faulty_field(fields):
            raise InvalidInputError(f"{path}: entry {number} has no valid {fault}; {remedy}")
        key = Key(*(fields[name] for name in Key._fields))
        winners.append(Winner(key, *(fields[name] for name in Winner._fields[1:])))
    return winners


def _faulty_field(fields: Any) -> str | None:
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(fields, dict) or not isinstance(fields.get(name), kind):
            return name
    if not all(type(value) is int for value in fields["config"].values()):
        return "config"
    return None if 0 < fields["time_us"] < math.inf else "time_us"
