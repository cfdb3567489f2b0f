"""Paths that users give, and writing to them. Here, because every layer has files."""

from __future__ import annotations

import os
from pathlib import Path

from tilecast.hardware_models.errors import InvalidInputError

PathLike = str | os.PathLike[str]


def user_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise InvalidInputError(f"{what} is {path!r}; give a path, or leave it out")
    return Path(os.path.expanduser(path))


def require_writable(path: Path) -> None:
    """So that long work is not done for an output that has nowhere to go."""
    if os.path.isdir(path):
        raise InvalidInputError(f"cannot write {path}: it is a folder; give a file's name")
    if not os.path.isdir(path.parent):
        raise InvalidInputError(f"cannot write {path}: there is no such folder; choose another")
    if not os.access(path.parent, os.W_OK):
        raise InvalidInputError(f"cannot write {path}: its folder is read-only; choose another")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, and a failure leaves the old one."""
    require_writable(path)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        if os.path.exists(draft):
            draft.unlink()
        raise InvalidInputError(f"cannot write {path}: {error.strerror}; choose another") from None
