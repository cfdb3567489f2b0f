"""Our GEMM candidates, as the configs of a convolution that is built around one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.choice import Choice, features_of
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


class InnerChoices:
    """A family's choices for one variant of its GEMM."""

    def __init__(self, family: Family, hardware: Hardware, variant: Variant) -> None:
        self._family, self._hardware, self._variant = family, hardware, variant
        self._known: dict[tuple[str, Row], Choice] = {}
        # The whole catalogue takes little longer than one candidate.
        self._add(candidates_for(hardware, variant))

    def around(self, gemms: Sequence[Candidate]) -> list[Choice]:
        """The choice for each GEMM. A stored winner, or a model's, need not be in the catalogue."""
        try:
            return [self._known[each.family.name, each.values] for each in gemms]
        except KeyError:
            self._add(gemms)
            return self.around(gemms)

    def _add(self, gemms: Sequence[Candidate]) -> None:
        t = tiling_of(gemms, self._hardware, self._variant)
        sizes = (t.shared_bytes, t.scratch_bytes, t.split_k * (t.split_k > 1))
        rows = zip(
            gemms,
            map(bytes, np.array(t, np.float32).T.copy()),
            np.array(sizes, np.int64).T.tolist(),
            _fp32_refusals(gemms, t, self._hardware),
            strict=True,
        )
        for gemm, tiling, (shared, scratch, partials), refusal in rows:
            values = _joint_values(self._family, gemm.family)((*gemm.values, gemm.kernel, 0))
            own = Candidate(self._family, values)
            choice = Choice(own, features_of(own), tiling, shared, scratch, partials, refusal)
            self._known[gemm.kernel, gemm.values] = choice


inner_choices = lru_cache(maxsize=64)(InnerChoices)


@cache
def _joint_values(family: Family, gemm: Family) -> Callable[[tuple[Any, ...]], Any]:
    """What picks the family's values from a GEMM's, which its name and a 0 must follow."""
    names = [*gemm.knobs, "gemm"]
    return itemgetter(*(names.index(knob) if knob in names else -1 for knob in family.knobs))


def _fp32_refusals(
    gemms: Sequence[Candidate], t: Tiling, hardware: Hardware
) -> Iterator[str | None]:
    # The persistent kernel stages C's tile in shared memory, at two more bytes an element.
    overflows = t.shared_bytes + 2 * t.block_m * t.block_n > hardware.limits.shared_bytes_per_block
    for gemm, splits, overflow in zip(gemms, t.split_k.tolist(), overflows.tolist(), strict=True):
        if splits == 1 and isinstance(gemm.family, TritonSpecialised):
            yield "its GEMM's sums must stay in fp32, which this kernel does only when split"
        elif overflow and isinstance(gemm.family, TritonPersistent) and hardware.is_hopper:
            yield "its GEMM's sums must stay in fp32, and then do not fit shared memory"
        else:
            yield None
