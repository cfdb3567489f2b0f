"""Compiled code on disk, shared between processes."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable
from pathlib import Path

from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning
from tilecast.hardware_models.paths import write_atomically
from tilecast.kernels.trial import Binary

_DIGEST_BYTES = hashlib.sha256().digest_size


class BinaryCache:
    """Each entry ends in its own checksum, so a damaged one reads as absent and is rebuilt."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def get(self, key: str) -> bytes | None:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def put(self, key: str, content: bytes) -> None:
        self._write(self._path(key), content + hashlib.sha256(content).digest())

    def export(self, binary: Binary, suffix: str) -> str | None:
        """The path of a plain file of its code, for other tools."""
        name = f"{binary.name}-{hashlib.sha256(binary.code).hexdigest()[:16]}{suffix}"
        path = self._folder / "kernels" / name
        return str(path) if self._write(path, binary.code) else None

    def _write(self, path: Path, content: bytes) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        except (OSError, InvalidInputError) as error:
            warnings.warn(
                f"cannot cache kernels in {path.parent} "
                f"({getattr(error, 'strerror', 'it is full or read-only')}), so they will be "
                "compiled again; set TILECAST_CACHE to a writable folder",
                TilecastWarning,
                stacklevel=1,
            )
            return False
        return True

    def _path(self, key: str) -> Path:
        return self._folder / "binaries-v3" / hashlib.sha256(key.encode()).hexdigest()[:32]


def build_digest(files: Iterable[Path], flags: Iterable[str] = ()) -> str:
    """Tells apart two compilers with one version number, by the sizes of their files.

    Sizes are the same on every host that has the same build, and cost nothing to read.
    """
    sizes = (str(path.stat().st_size) for path in files if path.is_file())
    return hashlib.sha256(" ".join([*sizes, *flags]).encode()).hexdigest()[:8]
