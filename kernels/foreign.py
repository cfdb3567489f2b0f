"""A kernel that tilecast knows only from a table of its times."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Family
from tilecast.kernels.gemm import Variant
from tilecast.kernels.tiling import Column, Tiling

Value = int | float | str


@dataclass(frozen=True)
class ForeignFamily(Family):
    knobs: tuple[str, ...]  # type: ignore[misc]
    name = "table"
    on_cpu = False

    @property
    def version(self) -> str:
        return ""

    def space(self, hardware: Hardware, variant: Variant) -> Iterable[tuple[int, ...]]:
        return ()

    def tiling(self, knobs: Mapping[str, Column], hardware: Hardware, variant: Variant) -> Tiling:
        raise InvalidInputError("a kernel that is known only from a table runs no Gemm")


def value_of(given: object) -> Value:
    """One spelling for each value, so that 16, "16" and "16.0" are the same knob setting."""
    text = str(given).strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        return text
    # float() also reads "16_32" and "inf", which are names.
    if "_" in text or not math.isfinite(number):
        return text
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
