"""The configs that are considered for a layer, and the time that is predicted for each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.integrations.servers.files import Config
from tilecast.integrations.servers.precision import Precision
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import Family
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.gemm.tiled import TritonTiled, TritonTiledAmd
from tilecast.kernels.grouped.blocks import can_pack
from tilecast.kernels.grouped.problem import GroupedGemm
from tilecast.kernels.problem import Array
from tilecast.predictor.ranker import CandidateOptions
from tilecast.predictor.residual.grouped import ConfigRanker
from tilecast.predictor.residual.shipped import shipped_model

_SIDES = (16, 32, 64, 128, 256)
_LINE_BYTES, _LARGE_TILE = 128, 128 * 128


def usual_configs(hardware: Hardware, precision: Precision) -> list[Config]:
    """The space that the servers' own scripts search.

    For AMD that has 40,000 configs, and the model has seen no measurement of any. So the space is
    cut to what nine in ten of the servers' published winners have: a step that reads a whole cache
    line of each row, eight waves for a large tile, and one of three settings of the compiler.
    """
    if hardware.vendor == "nvidia":
        axes = (_SIDES, _SIDES[1:], _SIDES[2:], (1, 16, 32, 64), (4, 8), (2, 3, 4, 5))
        return [Config(*each) for each in itertools.product(*axes)]
    least_depth = min(precision.block or [_LINE_BYTES if precision.scaling else _LINE_BYTES // 2])
    depths = [each for each in _SIDES if each >= least_depth]
    tiles = itertools.product(_SIDES, _SIDES, depths, (1, 4, 8, 16, 32), (1, 2, 4, 8))
    return [
        Config(m, n, k, group, waves, 2, side, waves_per_eu, 2 if can_pack(hardware) else 1)
        for m, n, k, group, waves in tiles
        for side, waves_per_eu in ((16, 0), (32, 0), (16, 2))
        # Each wave has an MFMA of its own.
        if side <= min(m, n) and m * n >= waves * side * side
        if waves == 8 or m * n < _LARGE_TILE
    ]


def candidate_of(family: Family, config: Config) -> Candidate:
    knobs = {"split_k": 1} | config.knobs
    return Candidate(family, tuple(knobs[name] for name in family.knobs))


def tiled_family(hardware: Hardware) -> Family:
    """Our kernel that is most like the servers' dense ones."""
    return TritonTiledAmd() if hardware.vendor == "amd" else TritonTiled()


class Space:
    """A list of configs. Arrays of times have an entry for each, which is inf if it is unknown."""

    def __init__(self, configs: Iterable[Config], hardware: Hardware, tma: bool) -> None:
        self.configs, self._hardware = list(dict.fromkeys(configs)), hardware
        self.places = {config: place for place, config in enumerate(self.configs)}
        self.knobs = np.array(self.configs)
        columns = dict(zip(Config._fields, self.knobs.T, strict=True))
        self._ranker = ConfigRanker(
            hardware, {n: columns[n] for n in self.configs[0].knobs}, tma=tma
        )
        self._dense: tuple[Any, dict[Candidate, int]] | None = None

    def predicted_us(self, problem: Gemm | GroupedGemm) -> Array:
        if isinstance(problem, Gemm):
            return self._dense_us(problem)
        return np.asarray(self._ranker.times_us(problem), float)

    def _dense_us(self, problem: Gemm) -> Array:
        hardware = self._hardware
        if self._dense is None:
            # The grouped model knows which block-scaled configs fit, and could not spill.
            sizes = (problem.m, problem.n, problem.k, 1, 1, problem.dtype)
            fits = np.isfinite(self._ranker.times_us(GroupedGemm(*sizes, scaling="block128")))
            family = tiled_family(hardware)
            fitting = np.flatnonzero(fits).tolist()
            places = {candidate_of(family, self.configs[at]): at for at in fitting}
            options = CandidateOptions(list(places))
            self._dense = shipped_model(hardware).ranker(problem.op, hardware, options), places
        ranker, places = self._dense
        times = np.full(len(self.configs), np.inf)
        for candidate, time_us, _ in ranker.predict(problem, places):
            times[places[candidate]] = time_us
        return times
