"""The convolution candidates that tilecast offers on a device."""

from __future__ import annotations

from collections.abc import Iterable

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.cpu import CpuIm2col, CpuNaive
from tilecast.kernels.conv.direct import Direct
from tilecast.kernels.conv.family import BestGemms, Configs, ConvFamily
from tilecast.kernels.conv.fft import Fft
from tilecast.kernels.conv.im2col import Im2col
from tilecast.kernels.conv.implicit_gemm import ImplicitGemm
from tilecast.kernels.conv.naive import Naive
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.conv.winograd import Winograd

# In the order of `ALGORITHMS`.
_KINDS: tuple[type[ConvFamily], ...] = (
    *(ImplicitGemm, Im2col, Winograd, Fft, Direct, Naive),
    *(CpuIm2col, CpuNaive),
)
FAMILIES = tuple(kind(direction) for kind in _KINDS for direction in kind.directions)


def conv_offers(
    families: Iterable[ConvFamily], problem: Conv, hardware: Hardware, best_gemms: BestGemms
) -> list[tuple[ConvFamily, Configs]]:
    """Returns the families that offer configs for the problem, each with those configs."""
    return [
        (family, configs)
        for family in families
        if not family.refusal(problem, hardware)
        and (configs := list(family.space(problem, hardware, best_gemms)))
    ]
