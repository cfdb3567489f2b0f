"""The convolution candidates that tilecast offers on a device."""

from __future__ import annotations

from collections.abc import Iterable

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.cpu import CpuIm2col, CpuNaive
from tilecast.kernels.conv.family import BestGemms, ConvFamily
from tilecast.kernels.conv.im2col import Im2col
from tilecast.kernels.conv.problem import Conv

_KINDS: tuple[type[ConvFamily], ...] = (Im2col, CpuIm2col, CpuNaive)
# In the order of `ALGORITHMS`.
CONV_FAMILIES = tuple(kind(direction) for kind in _KINDS for direction in kind.directions)


def conv_families(hardware: Hardware) -> list[ConvFamily]:
    return [family for family in CONV_FAMILIES if hardware.vendor in family.vendors]


def conv_candidates(
    families: Iterable[ConvFamily], problem: Conv, hardware: Hardware, best_gemms: BestGemms
) -> list[Candidate]:
    """Those that apply. A family with none is left out."""
    return [
        Candidate(family, tuple(values))
        for family in families
        if not family.refusal(problem, hardware)
        for values in family.space(problem, hardware, best_gemms)
    ]


def vendor_convs() -> dict[str, Candidate]:
    """The vendor's library, by direction."""
    return {}
