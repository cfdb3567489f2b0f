"""The GEMM kernels that a convolution's candidates are built on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.choice import Choice
from tilecast.kernels.conv.inner_configs import inner_choices
from tilecast.kernels.family import Family
from tilecast.kernels.gemm.problem import Gemm
from tilecast.predictor.ranker import CandidateOptions
from tilecast.predictor.residual.gemm import GemmRanker
from tilecast.predictor.residual.shipped import shipped_model

_CANDIDATE = attrgetter("candidate")


class InnerGemms:
    """Ranks with the shipped model, so that a full search covers the same under any model."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._ranker = GemmRanker(shipped_model(hardware), hardware, CandidateOptions())
        # By family and variant, and then by the `id` of a candidate, which the ranker keeps alive.
        # Working out a variant and hashing candidates would take as long as ranking them.
        self._choices: dict[object, dict[int, Choice]] = defaultdict(dict)

    def best(self, family: Family, gemm: Gemm, count: int) -> Iterable[Choice]:
        """The family's choices around the fastest kernels for a GEMM that has no options."""
        if not self._hardware.speeds:
            gemms = [each for each in self._ranker.unranked(gemm) if not each.family.last_resort]
            return inner_choices(family, self._hardware, gemm.variant).around(gemms[:count])
        # A size's lowest set bit is its alignment, which counts up to eight elements.
        m, n, k = gemm.m | 8 if gemm.layout[0] == "T" else 1, gemm.n | 8, gemm.k | 8
        known = self._choices[family.name, gemm.dtype, gemm.layout, m & -m, n & -n, k & -k]
        best = self._ranker.rank(gemm, count)
        if best and id(best[0].candidate) not in known:
            every = self._ranker.candidates(gemm)
            choices = inner_choices(family, self._hardware, gemm.variant).around(every)
            known |= dict(zip(map(id, every), choices, strict=True))
        return map(known.__getitem__, map(id, map(_CANDIDATE, best)))
