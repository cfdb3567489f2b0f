"""How far apart two configs of any kernel are, or two of its problems."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tilecast.kernels.foreign import Value

# A config or a problem, as names with values. It is hashable, and sorted by name.
Point = tuple[tuple[str, Value], ...]
Array = NDArray[np.float64]

# Triton compiles another kernel for a size that is a multiple of this.
ALIGNMENT = 16
# A knob that reaches this may be the side of a tile.
_LEAST_TILE = 16
# What any change of a knob counts for, beside the share of its range that it crosses.
_ANY_CHANGE = 0.25
# Between problems, in octaves of one size.
_OTHER_LABEL, _OTHER_ALIGNMENT = 2.5, 1.0


def point_of(values: Mapping[str, Value]) -> Point:
    return tuple(sorted(values.items()))


def is_size(value: object) -> bool:
    return type(value) is int and value > 0


class ConfigSpace:
    """Distances are sums over the knobs, so that configs that differ in one are near."""

    def __init__(self, configs: Sequence[Point]) -> None:
        rows = [dict(config) for config in configs]
        magnitudes, labels, tile = [], [], []
        warps = np.zeros(len(rows))
        for name in sorted({name for row in rows for name in row}):
            values = [row.get(name) for row in rows]
            codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
            if len(codes) == 1:
                continue
            labels.append(np.array([codes[value] for value in values]))
            if not all(isinstance(value, int | float) for value in codes):
                magnitudes += [np.equal(labels[-1], code) / 2 for code in codes.values()]
                continue
            numbers = np.array(values, float)
            octaves = np.log2(numbers) if numbers.min() > 0 else np.arcsinh(numbers)
            magnitudes.append(_spread(octaves))
            if name == "num_warps":
                warps = octaves
            elif numbers.max() >= _LEAST_TILE:
                tile.append(octaves)
        if tile:
            # Each warp's share of the tile decides its registers, whichever knobs set it.
            magnitudes.append(_spread(np.sum(tile, axis=0) - warps))
        self._magnitudes = np.array(magnitudes, float).reshape(-1, len(rows))
        self._labels = np.array(labels).reshape(-1, len(rows))

    def distances(self, place: int) -> Array:
        """From one config to all."""
        crossed = np.abs(self._magnitudes - self._magnitudes[:, place, None]).sum(axis=0)
        changed = (self._labels != self._labels[:, place, None]).sum(axis=0)
        distances: Array = crossed + _ANY_CHANGE * changed
        return distances


def _spread(values: Array) -> Array:
    return values / (np.ptp(values) or 1)


def problem_distance(one: Point, other: Point) -> float:
    """In octaves. It is Euclidean, which keeps a covariance made from it valid."""
    ours, theirs, squares = dict(one), dict(other), 0.0
    for name in ours.keys() | theirs.keys():
        x, y = ours.get(name), theirs.get(name)
        if isinstance(x, int) and isinstance(y, int) and is_size(x) and is_size(y):
            squares += math.log2(x / y) ** 2
            squares += _OTHER_ALIGNMENT**2 * (bool(x % ALIGNMENT) != bool(y % ALIGNMENT))
        elif x != y:
            squares += _OTHER_LABEL**2
    return math.sqrt(squares)
