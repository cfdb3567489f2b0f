"""Fitting one network for GEMMs that ranks as well as an ensemble, for the shipped models.

A network that is fitted to measured times learns their noise. This one learns the answers of an
ensemble of larger networks, on many made-up problems, which cost nothing to label.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilecast import Gemm, Hardware, load_hardware
from tilecast.hardware_models.descriptions import described_names
from tilecast.predictor.calibration import Examples, Fit, Recipe, contender_weights, fit_network
from tilecast.predictor.measurements import Measurements, by_variant, fingerprint
from tilecast.predictor.network import Floats, Network
from tilecast.predictor.residual.gemm import GemmCostTable
from tilecast.predictor.residual.gemm_features import SHORTLIST
from tilecast.predictor.residual.model import ANALYTICAL, ResidualModel
from tilecast.predictor.residual.shipped import LENDERS
from tilecast.predictor.residual.training import ResidualTraining

# How the ensemble and the one network differ from what `tilecast train` fits.
ENSEMBLE = {"hidden": (64, 32)}
IMITATION = {"hidden": (32, 24), "members": 1, "most_steps": 120_000, "decay": 1e-4}
# The ensemble has taken out the noise in each problem's level, so more of that level is learnt.
IMITATION |= {"offset_share": 0.5}
# So many problems are labelled. A made-up one has sizes within so many octaves of a measured one's.
_PROBLEMS, _OCTAVES = 16_000, 0.7
# So many candidates beyond the shortlist are learnt too, for when filters leave only those.
_OTHERS = 4
# Weights fall this much faster behind the best than in training, since the labels have no noise.
_FOCUS = 5
# Keeps the fit of the second output from leaning on a unit that seldom fires.
_RIDGE = 1e-4

# A measured problem, its variant's table on each GPU, and the rows of the families that it timed.
Source = tuple[Gemm, Sequence[GemmCostTable], Floats]


def fit_distilled(measurements: Measurements, hardware: Hardware) -> Fit[ResidualModel]:
    """As `ResidualModel.fit`, so held-out problems set the uncertainty of the one network."""
    fitter = partial(imitation, sources_of(measurements, hardware))
    return ResidualTraining(ANALYTICAL, hardware, 0, (), (), fitter).run(measurements)


def sources_of(measurements: Measurements, hardware: Hardware) -> dict[int, Source]:
    """By the problems' fingerprints."""
    sources, described = {}, map(load_hardware, described_names())
    borrowers = [each for each in described if LENDERS.get(each.architecture) == hardware.name]
    for variant, (candidates, problems) in by_variant(measurements.times).items():
        tables = [GemmCostTable(candidates, each, variant) for each in (hardware, *borrowers)]
        kernels = np.array([each.kernel for each in candidates])
        for problem in problems:
            timed = np.isin(kernels, list({each.kernel for each in measurements.times[problem]}))
            sources[fingerprint(problem)] = (problem, tables, timed)
    return sources


def imitation(sources: dict[int, Source], examples: Examples, recipe: Recipe, seed: int) -> Network:
    """Its first output is an ensemble's mean, and its second the members' standard deviation."""
    ensemble = fit_network(examples, recipe._replace(**ENSEMBLE), seed)
    known = [sources[each] for each in ensemble.problems.tolist()]
    parts = zip(*_examples(ensemble, known, random.Random(seed)), strict=True)
    features, mean, spread, weights, problems = map(np.concatenate, parts)
    labelled = Examples(features, mean, weights, problems)
    network = fit_network(labelled, recipe._replace(**IMITATION), seed)

    hidden = features
    for layer, bias in zip(network.weights[:-1], network.biases[:-1], strict=True):
        hidden = np.maximum(hidden @ layer[0] + bias[0], 0)
    hidden = np.column_stack([hidden, np.ones(len(hidden))])
    weighted = hidden.T * weights / weights.sum()
    ridge = _RIDGE * np.eye(len(weighted))
    deviation = np.linalg.solve(weighted @ hidden + ridge, weighted @ np.sqrt(spread))
    last = np.dstack([network.weights[-1], deviation[None, :-1]]).astype(np.float32)
    last_bias = np.column_stack([network.biases[-1], deviation[-1:]]).astype(np.float32)
    return ensemble._replace(
        weights=(*network.weights[:-1], last), biases=(*network.biases[:-1], last_bias)
    )


def _examples(
    ensemble: Network, sources: Sequence[Source], rng: random.Random
) -> Iterator[tuple[Floats, ...]]:
    """For each problem's leading candidates: features, mean, spread, weights and its number."""
    for number in range(_PROBLEMS):
        measured, tables, timed = sources[number % len(sources)]
        # The model must also hold on the GPUs that borrow it.
        table = rng.choice([tables[0], rng.choice(tables)])
        problem = measured if number < len(sources) else _near(measured, rng)
        cost = table.cost(problem)
        assert cost
        rows = np.flatnonzero(table.applies(problem) & (timed | (rng.random() < 0.5)))
        if not len(rows):
            continue
        ordered = table.in_analytical_order(problem, cost, rows)
        others = ordered[SHORTLIST:].tolist()
        rows = np.array([*ordered[:SHORTLIST], *rng.sample(others, min(_OTHERS, len(others)))])
        features = np.clip(table.features(problem, cost, rows), ensemble.low, ensemble.high)
        mean, spread = ensemble.predict(features)
        times = np.log(cost.total_us[rows] * np.exp2(mean))
        weights = contender_weights(_FOCUS * (times - times.min()))
        yield features, mean, spread, weights, np.full(len(rows), number)


def _near(problem: Gemm, rng: random.Random) -> Gemm:
    """A problem of the same variant, whose sizes are multiples of the same powers of two."""

    def moved(size: int) -> int:
        step = min(size & -size, 256)
        return step * max(round(size * 2 ** rng.uniform(-_OCTAVES, _OCTAVES) / step), 1)

    while True:
        made = replace(problem, m=moved(problem.m), n=moved(problem.n), k=moved(problem.k))
        if made.variant == problem.variant:
            return made
