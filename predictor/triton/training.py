"""Fitting a `KernelCorrection` to the times of many kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.calibration import (
    Examples,
    Recipe,
    calibrated,
    contender_weights,
    fit_network,
)
from tilecast.predictor.network import Floats
from tilecast.predictor.triton.correction import UNTRAINED_DEVIATION, KernelCorrection, features
from tilecast.predictor.triton.cost import Constants, cost_of
from tilecast.predictor.triton.demand import Demand

# It must hold for kernels that it never saw, so it is small and strongly decayed.
RECIPE = Recipe(hidden=(32, 16), members=3, most_steps=1600, decay=0.05, offset_share=0.9)
# The cost of moving a constant by a factor of e from its default, against the mean loss.
_STIFFNESS, _REACH, _STEPS = 5e-3, 2.0, 12
# Times within about this share of each other are taken as alike, which makes the loss smooth.
_SOFTNESS = 0.05
# The logarithm of the most that one pick can lose, so that no one config decides a fit.
_WORST_SLOWDOWN = 1.0
# How many standard errors the network's gain over held-out kernels must exceed to count as real.
_SIGNIFICANCE = 2.0
_FOLDS, _LN_2 = 4, math.log(2)


class Timings(NamedTuple):
    """A row for each timed config of each call."""

    demands: Floats
    times_us: Floats
    # Numbers that tell the calls apart, and the kernels.
    calls: NDArray[np.int64]
    kernels: NDArray[np.int64]


def fit_correction(timings: Timings, hardware: Hardware) -> KernelCorrection:
    """The network is scaled to the share of it that helps on kernels that it has not seen."""
    demand, measured = Demand(*timings.demands.T), np.log(timings.times_us)
    weights, calls = _weights(timings), timings.calls
    constants = fit_constants(timings, hardware)
    cost = cost_of(demand, hardware, constants)
    targets = (measured - np.log(cost.total_us)) / _LN_2
    examples = Examples(features(demand, cost, hardware), targets, weights, calls)
    octaves, spread = np.zeros((2, len(targets)))
    kernels = np.unique(timings.kernels, return_inverse=True)[1]
    folds = kernels % _FOLDS
    for held in (folds == fold for fold in np.unique(folds)):
        network = fit_network(examples.where(~held), RECIPE, seed=0)
        octaves[held], spread[held] = network.predict(examples.features[held])

    score = _Losses(timings)

    def losses(share: float) -> Floats:
        return score(np.log(cost.total_us) + _LN_2 * share * octaves)

    share = min(np.linspace(0, 1, 11).tolist(), key=lambda share: losses(share).sum())
    gains = losses(0) - losses(share)
    if gains.mean() <= _SIGNIFICANCE * gains.std(ddof=1) / math.sqrt(len(gains)):
        share = 0.0
    predicted = measured - _LN_2 * (targets - share * octaves)
    uncertainty = calibrated(predicted, measured, share**2 * spread, calls, UNTRAINED_DEVIATION)
    # A few kernels say little about how wrong it can be on the next.
    doubt = UNTRAINED_DEVIATION / uncertainty.order_share
    uncertainty = uncertainty.widened(doubt**2 / len(gains))
    network = fit_network(examples, RECIPE, seed=0).scaled(share)._replace(uncertainty=uncertainty)
    return KernelCorrection(hardware=hardware.name, constants=constants, networks=(network,))


def fit_constants(timings: Timings, hardware: Hardware) -> Constants:
    from scipy.optimize import minimize

    demand, defaults = Demand(*timings.demands.T.copy()), np.array(Constants())
    losses = _Losses(timings)

    def loss(factors: Floats) -> float:
        cost = cost_of(demand, hardware, Constants(*(defaults * np.exp(factors))))
        return float(losses(np.log(cost.total_us)).mean() + _STIFFNESS * factors @ factors)

    start, bounds = np.zeros(len(defaults)), [(-_REACH, _REACH)] * len(defaults)
    factors = minimize(loss, start, bounds=bounds, options={"maxiter": _STEPS}).x
    return Constants(*(float(f"{each:.3g}") for each in defaults * np.exp(factors)))


class _Losses:
    """Scores predictions by what their picks lose, plus their error among the fast configs.

    The error alone would overlook a slow config that is predicted to be the fastest.
    """

    def __init__(self, timings: Timings) -> None:
        self._calls, self._kernels = (np.unique(x, return_inverse=True)[1] for x in timings[2:])
        self._measured, self._weights = np.log(timings.times_us), _weights(timings)
        self._slowdowns = np.minimum(self._behind(self._measured), _WORST_SLOWDOWN)

    def __call__(self, predicted: Floats) -> Floats:
        """Returns each kernel's loss, given the logarithms of the times."""
        chances = np.exp(-self._behind(predicted) / _SOFTNESS)
        lost = self._means(self._slowdowns, chances)
        missed = predicted - self._measured
        missed -= RECIPE.offset_share * self._means(missed, self._weights)
        return np.bincount(self._kernels, self._weights * (lost + np.hypot(missed, _SOFTNESS)))

    def _behind(self, values: Floats) -> Floats:
        least = np.full(self._calls.max() + 1, np.inf)
        np.minimum.at(least, self._calls, values)
        return values - least[self._calls]

    def _means(self, values: Floats, weights: Floats) -> Floats:
        calls = self._calls
        return (np.bincount(calls, weights * values) / np.bincount(calls, weights))[calls]


def _weights(timings: Timings) -> Floats:
    """Each kernel counts alike, as does each of its calls. Within a call, fast configs count."""
    calls, kernels = (np.unique(each, return_inverse=True)[1] for each in timings[2:])
    best = np.full(calls.max() + 1, np.inf)
    np.minimum.at(best, calls, timings.times_us)
    weights = contender_weights(np.log(timings.times_us / best[calls]))
    weights = weights / np.bincount(calls, weights)[calls]
    return weights / np.bincount(kernels, weights)[kernels]
