"""Kernel families, and candidates: a kernel with its knob values."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.applicability import hardware_conditions, problem_conditions
from tilecast.kernels.gemm import Gemm, Variant, variant_of, with_dtype
from tilecast.kernels.tiling import Column, Tiling


@dataclass(frozen=True)
class Family(ABC):
    """One kernel, and all that depends on which kernel it is."""

    name: ClassVar[str]
    knobs: ClassVar[tuple[str, ...]]
    on_cpu: ClassVar[bool]
    # Offered after all others, and timed only when none of them works.
    last_resort: ClassVar[bool] = False

    @property
    @abstractmethod
    def version(self) -> str:
        """Changes whenever a stored time of this family stops holding."""

    @abstractmethod
    def space(self, hardware: Hardware, variant: Variant) -> Iterable[tuple[int, ...]]:
        """The knob values worth offering, in the order of `knobs`."""

    @abstractmethod
    def tiling(self, knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Tiling:
        """Describes many configurations at once, given an array for each knob."""

    def workspace_bytes(self, config: Mapping[str, int], problem: Gemm) -> int:
        return 0


@dataclass(frozen=True, slots=True, repr=False)
class Candidate:
    family: Family
    # Whole numbers in tilecast's own families. A table's kernel may have text too.
    values: tuple[Any, ...]

    @property
    def kernel(self) -> str:
        return self.family.name

    @property
    def config(self) -> dict[str, Any]:
        return dict(zip(self.family.knobs, self.values, strict=True))

    @property
    def id(self) -> str:
        """Spelt out, so that it means the same in every release and on every device."""
        knobs = ",".join(f"{knob}={value}" for knob, value in self.config.items())
        return f"{self.kernel}:{knobs}" if knobs else self.kernel

    def __repr__(self) -> str:
        return f"<Candidate {self.id}>"

    def why_not(self, problem: Gemm, hardware: Hardware) -> str | None:
        """The reason that it cannot run the problem on the hardware, or None if it can.

        One that can may still not be offered: each dtype and alignment has its own space.
        """
        if self.family.on_cpu != hardware.is_cpu:
            return f"runs only on a {'CPU' if self.family.on_cpu else 'GPU'}"
        problem = with_dtype(problem, hardware.default_dtype)
        tiling = tiling_of([self], hardware, variant_of(problem))
        conditions = hardware_conditions(tiling, hardware) + problem_conditions(tiling, problem)
        return "; ".join(filter(None, (condition.reason(0) for condition in conditions))) or None

    def workspace_bytes(self, problem: Gemm) -> int:
        """The scratch memory that it needs on the device, known without compiling."""
        return self.family.workspace_bytes(self.config, problem)


def tiling_of(candidates: Sequence[Candidate], hardware: Hardware, variant: Variant) -> Tiling:
    parts = []
    for family, run in itertools.groupby(candidates, key=lambda candidate: candidate.family):
        values = np.array([candidate.values for candidate in run], dtype=np.int64)
        knobs = dict(zip(family.knobs, values.T, strict=True))
        parts.append(family.tiling(knobs, hardware, variant).spread(len(values)))
    return Tiling.join(parts)
