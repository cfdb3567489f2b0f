"""Our GEMM candidates, as the configs of a convolution that is built around one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.family import Configs, one_by_one
from tilecast.kernels.family import Config
from tilecast.kernels.gemm.catalogue import FAMILIES, candidates_for
from tilecast.kernels.gemm.family import TiledFamily, tiling_of
from tilecast.kernels.gemm.persistent import TritonPersistent
from tilecast.kernels.gemm.problem import Variant
from tilecast.kernels.gemm.specialised import TritonSpecialised
from tilecast.kernels.tiling import Column, Tiling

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


class InnerConfig(NamedTuple):
    # Of the `joint_knobs`.
    values: tuple[Any, ...]
    tiling: Tiling
    # Its workspace: so many bytes, and so many split-K partials.
    scratch_bytes: Column
    partials: Column
    # Why it cannot leave its sums in fp32, if it cannot.
    fp32_refusal: str | None


class InnerConfigs:
    """One variant's GEMM candidates. Its whole catalogue takes little longer than one of them."""

    def __init__(self, hardware: Hardware, variant: Variant) -> None:
        self._hardware, self._variant = hardware, variant
        self._knobs = dict.fromkeys(joint_knobs(gemm_families(hardware.is_cpu)), 0)
        self._known: dict[tuple[str, tuple[Any, ...]], InnerConfig] = {}
        self._tilings: dict[tuple[Any, ...], Tiling] = {}
        self._add(candidates_for(hardware, variant))

    def of(self, gemm: Candidate) -> InnerConfig:
        return self._known.get((gemm.family.name, gemm.values)) or self._add([gemm])[0]

    def tilings(self, configs: Configs) -> list[Tiling]:
        return [self._tilings.get(values) or self._unlisted(values) for values in configs]

    def _unlisted(self, values: tuple[Any, ...]) -> Tiling:
        return self.of(gemm_named_by(dict(zip(self._knobs, values, strict=True)))).tiling

    def _add(self, gemms: Sequence[Candidate]) -> list[InnerConfig]:
        added, tilings = [], one_by_one(tiling_of(gemms, self._hardware, self._variant))
        for gemm, t in zip(gemms, tilings, strict=True):
            values = tuple((self._knobs | gemm.config | {"gemm": gemm.kernel}).values())
            refusal = _fp32_refusal(gemm, t, self._hardware)
            inner = InnerConfig(values, t, t.scratch_bytes, t.split_k * (t.split_k > 1), refusal)
            self._known[gemm.kernel, gemm.values], self._tilings[values] = inner, t
            added.append(inner)
        return added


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
