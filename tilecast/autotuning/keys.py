"""Configs and calls as plain values, and which calls may share a winner."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

from tilecast.bench.scratch import tensors_in
from tilecast.kernels.foreign import Value
from tilecast.predictor.likeness import ALIGNMENT, Point, is_size, point_of

_ADDRESS = re.compile(" at 0x[0-9a-f]+")


def plain(value: Any) -> Value:
    """The same in every process, so never with an address in it."""
    value = getattr(value, "value", value)  # A `tl.constexpr`, or a member of an enum.
    if type(value) in (bool, str) or (type(value) is float and math.isfinite(value)):
        kept: Value = value
        return kept
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(str(plain(each)) for each in value)})"
    if hasattr(value, "data_ptr"):
        return type(value).__name__
    return _ADDRESS.sub("", str(getattr(value, "__qualname__", value)))


def config_points(configs: Iterable[Any]) -> dict[Point, Any]:
    """In their order, each once."""
    points: dict[Point, Any] = {}
    for config in configs:
        points.setdefault(_config_point(config.pre_hook, *config.all_kwargs().items()), config)
    return points


@lru_cache(maxsize=1 << 14)
def _config_point(pre_hook: object, *knobs: tuple[str, Any]) -> Point:
    hook = [("pre_hook", getattr(pre_hook, "func", pre_hook))] if pre_hook else []
    return point_of({name: plain(value) for name, value in (*knobs, *hook)})


def problem_of(arguments: Mapping[str, Any], key: Iterable[str]) -> Point:
    """The key's values, and each tensor's dtype."""
    values = {name: plain(arguments[name]) for name in key if name in arguments}
    for name, value in arguments.items():
        typed = [value] if hasattr(value, "dtype") else tensors_in(value)
        if dtypes := [str(each.dtype).removeprefix("torch.") for each in typed]:
            values[f"{name}.dtype"] = " ".join(dtypes)
    return point_of(values)


def bucket_of(problem: Point, sizes: Collection[str]) -> Point:
    """Each of `sizes` rises to the next of 1, 2, 3, 4, 6, 8, 12..., and keeps its alignment."""
    return tuple(
        (name, f"{_ceiling(int(value))} {_alignment(int(value))}")
        if name in sizes and is_size(value)
        else (name, value)
        for name, value in problem
    )


def variant_of(problem: Point, sizes: Collection[str]) -> Point:
    """What Triton compiles for, as far as the key shows it."""
    return tuple(
        (name, _alignment(int(value)) if name in sizes and is_size(value) else value)
        for name, value in problem
    )


def ragged_edges(problem: Point, config: Point) -> frozenset[tuple[str, str]]:
    """Each size with each knob that does not divide it. A missing mask shows only at these."""
    return frozenset(
        (name, knob)
        for name, size in problem
        if is_size(size)
        for knob, step in config
        if is_size(step) and not knob.startswith("num_") and int(size) % int(step)
    )


def _ceiling(size: int) -> int:
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _alignment(size: int) -> str:
    return "one" if size == 1 else "ragged" if size % ALIGNMENT else "aligned"
