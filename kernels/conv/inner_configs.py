"""Our GEMM candidates, as the configs of a convolution that is built around one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.family import Choice, one_by_one, packed
from tilecast.kernels.family import Config, Family
from tilecast.kernels.gemm.catalogue import FAMILIES, candidates_for
from tilecast.kernels.gemm.family import TiledFamily, tiling_of
from tilecast.kernels.gemm.persistent import TritonPersistent
from tilecast.kernels.gemm.problem import Variant
from tilecast.kernels.gemm.specialised import TritonSpecialised
from tilecast.kernels.tiling import Row, Tiling

_BY_NAME = {each.name: each for each in FAMILIES}


def gemm_families(on_cpu: bool) -> dict[str, TiledFamily]:
    return {each.name: each for each in FAMILIES if each.on_cpu == on_cpu}


def joint_knobs(families: Mapping[str, TiledFamily]) -> Mapping[str, Sequence[Any]]:
    """Returns the knobs of all the GEMM families together, and `gemm`, which names one of them.

    A knob that the named family lacks is 0. The defaults are those of the first family.
    """
    first, *_ = families.values()
    legal: dict[str, list[Any]] = {"gemm": list(families)}
    for family in families.values():
        for knob, values in family.knobs.items():
            legal.setdefault(knob, [] if knob in first.knobs else [0]).extend([*values, 0])
    return MappingProxyType({knob: tuple(dict.fromkeys(each)) for knob, each in legal.items()})


def gemm_named_by(config: Config) -> Candidate:
    family = _BY_NAME[config["gemm"]]
    return Candidate(family, tuple(int(config[knob]) for knob in family.knobs))


class InnerChoice(Choice):
    """A choice with what decides whether its GEMM suits the staged matrices."""

    __slots__ = ("fp32_refusal", "partials", "scratch_bytes")

    def __init__(self, family: Family, gemm: Candidate, t: Tiling, hardware: Hardware) -> None:
        config = dict.fromkeys(family.knobs, 0) | gemm.config | {"gemm": gemm.kernel}
        super().__init__(Candidate(family, tuple(config.values())), packed(t), int(t.shared_bytes))
        # Its workspace: so many bytes, and so many split-K partials.
        self.scratch_bytes = int(t.scratch_bytes)
        self.partials = int(t.split_k) if t.split_k > 1 else 0
        # Why it cannot leave its sums in fp32, if it cannot.
        self.fp32_refusal = _fp32_refusal(gemm, t, hardware)


class InnerChoices:
    """A family's choices for one variant of its GEMM."""

    def __init__(self, family: Family, hardware: Hardware, variant: Variant) -> None:
        self._family, self._hardware, self._variant = family, hardware, variant
        self._known: dict[tuple[str, Row], InnerChoice] = {}
        # The whole catalogue takes little longer than one candidate.
        self._add(candidates_for(hardware, variant))

    def around(self, gemms: Sequence[Candidate]) -> list[InnerChoice]:
        """The choice for each GEMM. A stored winner, or a model's, need not be in the catalogue."""
        try:
            return [self._known[each.family.name, each.values] for each in gemms]
        except KeyError:
            self._add(gemms)
            return self.around(gemms)

    def _add(self, gemms: Sequence[Candidate]) -> None:
        tilings = one_by_one(tiling_of(gemms, self._hardware, self._variant))
        for gemm, tiling in zip(gemms, tilings, strict=True):
            choice = InnerChoice(self._family, gemm, tiling, self._hardware)
            self._known[gemm.family.name, gemm.values] = choice


inner_choices = lru_cache(maxsize=64)(InnerChoices)


def _fp32_refusal(gemm: Candidate, tiling: Tiling, hardware: Hardware) -> str | None:
    if isinstance(gemm.family, TritonSpecialised) and tiling.split_k == 1:
        return "its GEMM's sums must stay in fp32, which this kernel does only when split"
    if isinstance(gemm.family, TritonPersistent) and hardware.is_hopper:
        # The persistent kernel stages C's tile in shared memory, at two more bytes an element.
        need = tiling.shared_bytes + 2 * tiling.block_m * tiling.block_n
        if need > hardware.limits.shared_bytes_per_block:
            return "its GEMM's sums must stay in fp32, and then do not fit shared memory"
    return None
