"""A Triton kernel and one launch of it, as plain data: no Triton is needed to describe them."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "sources"
Constant = int | bool | str


class Parameter(NamedTuple):
    name: str
    # In Triton's spelling: "*bf16", "i32", "fp32".
    type: str
    # What the value is promised to be a multiple of. Loads are only vectorised given this.
    multiple_of: int = 1


class TritonKernel(NamedTuple):
    """All that decides one binary."""

    module: str
    function: str
    parameters: tuple[Parameter, ...]
    constants: tuple[tuple[str, Constant], ...] = ()
    num_warps: int = 4
    num_stages: int = 1
    # Those of one back end alone.
    options: tuple[tuple[str, int], ...] = ()


class Launch(NamedTuple):
    kernel: TritonKernel
    grid: tuple[int, int]
    # One for each parameter. A string names a buffer.
    arguments: tuple[str | int | float, ...]


def pointer(name: str, element: str) -> Parameter:
    return Parameter(name, f"*{element}", multiple_of=16)


def scalars(kind: str, *names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, kind) for name in names)


@cache
def source_text(file_name: str) -> str:
    return (SOURCES / file_name).read_text()


@cache
def source_digest(file_name: str) -> str:
    import hashlib

    return hashlib.sha256((SOURCES / file_name).read_bytes()).hexdigest()[:12]
