"""Applying networks that correct analytical times, with the same bits on every machine.

`_correction.h` repeats this, which is why every sum has a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilecast.predictor import selection
from tilecast.predictor.network import FAR, NEAR, Floats, Network, trust_at
from tilecast.predictor.selection import Rows

# The C core is compiled for these.
MOST_NETWORKS, _MOST_MEMBERS, _MOST_WIDTH = 4, 8, 128
_LANES = 8
# A unit that can never move a log2 correction by this much is left out. Training leaves many.
_NEGLIGIBLE = 1e-5

_ONE = np.float32(1)
_LOG_TERMS = np.array([1.4209, -0.5773, 0.1564], np.float32)
_EXP_TERMS = np.array([0.69304, 0.24143, 0.05204, 0.01349], np.float32)


def rough_log2(values: Floats) -> Floats:
    """log2 to within 0.002, with the same bits on every machine, unlike a library's."""
    bits = np.asarray(values, np.float32).view(np.int32)
    f = ((bits & 0x7FFFFF) | 0x3F800000).view(np.float32) - _ONE
    a, b, c = _LOG_TERMS
    return ((bits >> 23) - 127).astype(np.float32) + f * (a + f * (b + f * c))


def rough_exp2(exponents: Floats) -> Floats:
    """exp2 to within one part in 100,000, with the same bits on every machine. It is 1 at 0."""
    clipped = np.clip(exponents, -30, 30)
    whole = np.floor(clipped)
    f, (a, b, c, d) = clipped - whole, _EXP_TERMS
    return np.ldexp(_ONE + f * (a + f * (b + f * (c + f * d))), whole.astype(np.int32))


def suits_core(network: Network) -> bool:
    """Whether it has two hidden layers and few outputs, and is small enough for the C core."""
    widths, members = network.widths, network.members
    has_outputs = widths[3:] == (1,) or (widths[3:] == (2,) and members == 1)
    return has_outputs and max(widths) <= _MOST_WIDTH and members <= _MOST_MEMBERS


class Inputs(NamedTuple):
    """What a kind of network takes. The features are in the order of these first three fields."""

    # The places, among the network's inputs, of the features that a problem's candidates share,
    # of those that depend on both the problem and the candidate, and of those that are `static`.
    shared: Sequence[int]
    own: Sequence[int]
    fixed: Sequence[int]
    # For each input, how many octaves one unit outside the training range counts as.
    reach: Floats
    # The static features that only raise the uncertainty outside that range.
    knobs: Sequence[int] = ()


class Corrections:
    """Networks of two hidden layers, whose corrections add up.

    `static` has a row of features for each candidate. What they add to the first layer is worked
    out once. `uncertainty` is that of the analytical model alone.
    """

    def __init__(
        self, networks: Sequence[Network], inputs: Inputs, uncertainty: float, static: Floats = None
    ) -> None:
        static = np.empty((1, 0), np.float32) if static is None else static
        self.networks, self._varying = networks, (*inputs.shared, *inputs.own) if networks else ()
        self._shared, self._uncertainty = len(inputs.shared), np.float32(uncertainty)
        self._each = [_Correction(each, inputs, static, self._uncertainty) for each in networks]
        core, packed = selection.core, tuple(each.packed() for each in self._each)
        self.compiled = core.Corrections(uncertainty, packed) if core else None
        self.apply = self.compiled.apply if self.compiled else self._apply

    @classmethod
    def trimmed(
        cls, networks: Sequence[Network], inputs: Inputs, uncertainty: float, static: Floats = None
    ) -> Corrections:
        """The same, without the own features and the units that have no effect."""
        own = [at for at in inputs.own if any(each.weights[0][:, at].any() for each in networks)]
        return cls(list(map(_trimmed, networks)), inputs._replace(own=own), uncertainty, static)

    def inputs(self, times: Floats, features: Floats) -> list[Floats]:
        """The rows that `apply` takes, given the features in the networks' order."""
        return [times, *(features[place] for place in self._varying)]

    def exponents(self, shared: Floats, own: Floats, rows: Rows) -> tuple[Floats, Floats]:
        """The rows' log2 corrections and their uncertainties. `own` has a row for each."""
        found = np.zeros(len(rows), np.float32), np.full(len(rows), self._uncertainty)
        for correction in self._each if len(rows) else ():
            found = correction.added(rows, shared, own, *found)
        return found

    def guesses(self, shared: Floats, own: Floats, rows: Rows) -> Floats:
        """The rows' log2 corrections by the first member of each ensemble alone."""
        every = (each.outputs(rows, shared, own) for each in self._each)
        return sum(
            (trust * outputs[0] for trust, outputs in every), np.zeros(len(rows), np.float32)
        )

    def _apply(self, inputs: Floats, rows: Rows | None, finalists: int = 0, /) -> Floats:
        """The corrected times and their uncertainties, as an array's two rows.

        `inputs` has what the method of that name lists. `rows` are places in `static`, if any.
        With `finalists`, just so many are corrected, by their `guesses`, and the rest are infinite.
        """
        inputs = np.atleast_2d(inputs)
        shared, own = inputs[1 : 1 + self._shared, :1].ravel(), inputs[1 + self._shared :].T
        rows = np.zeros(inputs.shape[1], np.int64) if rows is None else rows
        exponents, deviations = self.exponents(shared, own, rows)
        found = np.array([inputs[0] * rough_exp2(exponents), deviations])
        if finalists and len(rows):
            guesses = inputs[0] * rough_exp2(self.guesses(shared, own, rows))
            found[:, np.argsort(guesses, kind="stable")[finalists:]] = np.inf
        return found


class _Correction:
    def __init__(self, network: Network, inputs: Inputs, static: Floats, deviation: Floats) -> None:
        varying, fixed = [*inputs.shared, *inputs.own], list(inputs.fixed)
        self._low, self._high = network.low[varying], network.high[varying]
        self._reach = inputs.reach[list(inputs.shared)]
        self._variances = np.array(network.uncertainty[:2], np.float32)
        (first, second, third), (first_bias, second_bias, third_bias) = network[:2]
        self._first = _padded(first[:, varying], 2)
        self._second, self._second_bias = _padded(second, 1, 2), _padded(second_bias, 1)
        # These have a row for each member or, where there is one, for each of its outputs.
        self._third = _padded(np.concatenate(third.swapaxes(1, 2)), 1)
        self._third_bias = third_bias.reshape(-1, 1)

        inside = np.clip(static, network.low[fixed], network.high[fixed])
        outside = np.abs(static - inside)
        self._distance = (outside * inputs.reach[fixed]).max(initial=0)
        knob_distance = outside[:, [each in inputs.knobs for each in fixed]].max(1, initial=0)
        self._least_deviations = deviation * np.minimum(knob_distance / np.float32(FAR - NEAR), 1)
        self._starts = _padded(_static_sums(first_bias, inside, first[:, fixed]), 2)

    def outputs(self, rows: Rows, shared: Floats, own: Floats) -> tuple[Floats, Floats]:
        """The share of the correction that counts, and each output for each row."""
        split, low, high = len(shared), self._low, self._high
        inside = np.clip(shared, low[:split], high[:split])
        trust = trust_at((np.abs(shared - inside) * self._reach).max(initial=self._distance))

        common = _affine(np.zeros((), np.float32), inside[None], self._first[:, :split])
        own = np.clip(own, low[split:], high[split:])
        hidden = _affine(self._starts[:, rows] + common, own, self._first[:, split:])
        hidden = _affine(self._second_bias[:, None], np.maximum(hidden, 0), self._second)
        products = np.maximum(hidden, 0) * self._third[:, None]
        folded = np.cumsum(products.reshape(*products.shape[:2], -1, _LANES), axis=2)[:, :, -1]
        while folded.shape[-1] > 1:
            folded = folded[..., ::2] + folded[..., 1::2]
        return trust, self._third_bias + folded[..., 0]

    def added(
        self, rows: Rows, shared: Floats, own: Floats, exponents: Floats, deviations: Floats
    ) -> tuple[Floats, Floats]:
        """Returns the log2 corrections and the uncertainties, with this network's added in."""
        trust, outputs = self.outputs(rows, shared, own)
        outputs, deviation = np.split(outputs, [len(self._first)])
        members = np.float32(len(outputs))
        mean = np.cumsum(outputs, axis=0)[-1] / members
        spread = np.cumsum(np.square(outputs - mean), axis=0)[-1] / members
        spread = np.square(deviation[0]) if len(deviation) else spread
        learnt = np.sqrt(self._variances[0] + self._variances[1] * spread)
        learnt = np.maximum(learnt, self._least_deviations[rows])
        return exponents + trust * mean, deviations + trust * (learnt - deviations)

    def packed(self) -> tuple[object, ...]:
        """Its numbers, in the order of the `Correction` struct of `_correction.h`."""
        shared = len(self._reach)
        arrays = (
            *(self._low, self._high, self._reach, self._least_deviations, self._starts),
            *(self._first, self._second, self._second_bias, self._third, self._third_bias),
        )
        return (
            (shared, len(self._low) - shared, *self._second.shape[1:]),
            len(self._third) > len(self._first),
            *(*self._starts.shape[:2], self._distance, NEAR, FAR, *self._variances),
            tuple(np.ascontiguousarray(each, np.float32) for each in arrays),
        )


def _trimmed(network: Network) -> Network:
    """The network without its idle units. Each member keeps as many as the one that needs most."""
    (first, second, third), (first_bias, second_bias, third_bias) = network[:2]
    ends = np.maximum(first * network.low[:, None], first * network.high[:, None])
    most_first = np.maximum(ends.sum(1, dtype=float) + first_bias, 0)
    most_second = np.maximum((most_first[..., None] * second.clip(0)).sum(1) + second_bias, 0)
    gains = np.abs(third).max(2)
    effects = (most_first * (np.abs(second) * gains[:, None]).sum(2), most_second * gains)
    one, two = (
        np.argsort(each < _NEGLIGIBLE, kind="stable")[:, : (each >= _NEGLIGIBLE).sum(1).max() or 1]
        for each in effects
    )
    take = np.take_along_axis
    second = take(take(second, one[..., None], 1), two[:, None], 2)
    return network._replace(
        weights=(take(first, one[:, None], 2), second, take(third, two[..., None], 1)),
        biases=(take(first_bias, one, 1), take(second_bias, two, 1), third_bias),
    )


def _padded(array: Floats, *axes: int) -> Floats:
    """The array in float32, with zeros that make each of these axes two or more whole vectors."""
    shape = list(array.shape)
    for axis in axes:
        shape[axis] = max(-(-shape[axis] // _LANES), 2) * _LANES
    padded = np.zeros(shape, np.float32)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _static_sums(biases: Floats, static: Floats, weights: Floats) -> Floats:
    """`_affine`, computed with the candidates innermost, which numpy does much faster."""
    total = np.repeat(biases[..., None], len(static), axis=-1)
    for place, column in enumerate(np.ascontiguousarray(static.T)):
        total += weights[:, place, :, None] * column
    return np.ascontiguousarray(total.swapaxes(1, 2))


def _affine(start: Floats, inputs: Floats, weights: Floats) -> Floats:
    """`start + inputs @ weights` for each member, summed in the order of the inputs."""
    for place in range(inputs.shape[-1]):
        start = start + inputs[..., place, None] * weights[:, None, place]
    return start
