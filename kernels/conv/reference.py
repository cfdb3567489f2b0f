"""The right answer for a convolution, in float64, one filter tap at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.kernels.conv.problem import ROLES, Conv

Array = NDArray[Any] | Any


def conv_reference(problem: Conv, a: Array, b: Array) -> Array:
    """From the two tensors that its direction reads. All are shaped as they are stored."""
    *read, written = ROLES[problem.direction]
    stored = {name: np.asarray(x, np.float64) for name, x in zip(read, (a, b), strict=True)}
    result = stored[written] = np.zeros(problem.shapes[written])
    # Views, with the channels last.
    x, w, y = (
        stored[n] if problem.layout == "NHWC" else np.moveaxis(stored[n], 1, -1) for n in "xwy"
    )
    # A transposed convolution is a plain one with its images' parts exchanged.
    wide, narrow, target = (
        (y, x, {"x": "y", "y": "x"}.get(written)) if problem.transposed else (x, y, written)
    )
    filters, channels = len(w) // problem.groups, w.shape[-1]
    for tap, covered, produced in _windows(problem, wide.shape[1:-1], narrow.shape[1:-1]):
        image, output = wide[:, *covered], narrow[:, *produced]
        patches = _by_group(image, channels)
        sums = _by_group(output, filters)
        weights = w[:, *tap].reshape(problem.groups, filters, channels)
        if target == "y":
            output += (patches @ weights.swapaxes(1, 2)).swapaxes(0, 1).reshape(output.shape)
        elif target == "x":
            image += (sums @ weights).swapaxes(0, 1).reshape(image.shape)
        else:
            w[:, *tap] = (sums.swapaxes(1, 2) @ patches).reshape(len(w), channels)
    return result


def _by_group(images: Array, channels: int) -> Array:
    """[group, pixel, channel]."""
    return images.reshape(-1, images.shape[-1] // channels, channels).swapaxes(0, 1)


def _windows(
    problem: Conv, wide: tuple[int, ...], narrow: tuple[int, ...]
) -> Iterator[tuple[Any, list[slice], list[slice]]]:
    """Each tap that meets the image, with the pixels that it meets and those that it adds to."""
    for tap in itertools.product(*map(range, problem.filter)):
        covered, produced = [], []
        for at, gap, pad, step, inputs, outputs in zip(
            tap, problem.dilation, problem.padding, problem.stride, wide, narrow, strict=True
        ):
            offset = at * gap - pad
            first, end = max(-(offset // step), 0), min((inputs - 1 - offset) // step + 1, outputs)
            covered.append(slice(first * step + offset, (end - 1) * step + offset + 1, step))
            produced.append(slice(first, end))
        if all(each.start < each.stop for each in produced):
            yield tap, covered, produced
