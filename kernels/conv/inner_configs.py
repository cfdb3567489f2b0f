"""Our GEMM candidates, as the configs of a convolution that is built around one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.family import Configs, one_by_one, packed
from tilecast.kernels.family import Config
from tilecast.kernels.gemm.catalogue import FAMILIES, candidates_for
from tilecast.kernels.gemm.family import TiledFamily, tiling_of
from tilecast.kernels.gemm.persistent import TritonPersistent
from tilecast.kernels.gemm.problem import Variant
from tilecast.kernels.gemm.specialised import TritonSpecialised
from tilecast.kernels.tiling import Column, Tiling

# Those of the `joint_knobs`.
Values = tuple[Any, ...]
_IDENTITY = attrgetter("family.name", "values")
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


class InnerConfigs:
    """One variant's GEMM candidates. Its whole catalogue takes little longer than one of them.

    A lookup maps many candidates through these dictionaries, which runs no Python for each.
    """

    def __init__(self, hardware: Hardware, variant: Variant) -> None:
        self._hardware, self._variant = hardware, variant
        self._knobs = dict.fromkeys(joint_knobs(gemm_families(hardware.is_cpu)), 0)
        self._values: dict[tuple[str, Values], Values] = {}
        self._tilings: dict[Values, bytes] = {}
        # A config's workspace: so many bytes, and so many split-K partials.
        self.needs: dict[Values, tuple[Column, Column]] = {}
        # Why a config cannot leave its sums in fp32, if it cannot.
        self.fp32_refusals: dict[Values, str] = {}
        self._add(candidates_for(hardware, variant))
        self.most_needs = tuple(map(max, zip(*self.needs.values(), strict=True)))

    def named(self, gemms: Iterable[Candidate]) -> Iterator[Values]:
        """The configs that name these candidates of the catalogue."""
        return map(self._values.__getitem__, map(_IDENTITY, gemms))

    def fp32_refusal(self, gemm: Candidate) -> str | None:
        if _IDENTITY(gemm) not in self._values:
            self._add([gemm])
        return self.fp32_refusals.get(self._values[_IDENTITY(gemm)])

    def tilings(self, configs: Configs) -> list[bytes]:
        """Each config's `Tiling`, `packed`. A stored winner need not be in the catalogue."""
        try:
            return list(map(self._tilings.__getitem__, configs))
        except KeyError:
            gemms = [gemm_named_by(dict(zip(self._knobs, each, strict=True))) for each in configs]
            self._add(gemms)
            return [self._tilings[values] for values in self.named(gemms)]

    def _add(self, gemms: Sequence[Candidate]) -> None:
        tilings = one_by_one(tiling_of(gemms, self._hardware, self._variant))
        for gemm, t in zip(gemms, tilings, strict=True):
            values = tuple((self._knobs | gemm.config | {"gemm": gemm.kernel}).values())
            if refusal := _fp32_refusal(gemm, t, self._hardware):
                self.fp32_refusals[values] = refusal
            self.needs[values] = t.scratch_bytes, t.split_k * (t.split_k > 1)
            self._tilings[values], self._values[_IDENTITY(gemm)] = packed(t), values


inner_configs = lru_cache(maxsize=64)(InnerConfigs)


def _fp32_refusal(gemm: Candidate, tiling: Tiling, hardware: Hardware) -> str | None:
    if isinstance(gemm.family, TritonSpecialised) and tiling.split_k == 1:
        return "its GEMM's sums must stay in fp32, which this kernel does only when split"
    if isinstance(gemm.family, TritonPersistent) and hardware.is_hopper:
        # The persistent kernel stages C's tile in shared memory, at two more bytes an element.
        need = tiling.shared_bytes + 2 * tiling.block_m * tiling.block_n
        if need > hardware.limits.shared_bytes_per_block:
            return "its GEMM's sums must stay in fp32, and then do not fit shared memory"
    return None
