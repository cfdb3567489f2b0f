"""The convolution candidates that tilecast offers on a device."""

from __future__ import annotations

from tilecast.kernels.conv.cpu import CpuIm2col, CpuNaive
from tilecast.kernels.conv.direct import Direct
from tilecast.kernels.conv.family import ConvFamily
from tilecast.kernels.conv.fft import Fft
from tilecast.kernels.conv.im2col import Im2col
from tilecast.kernels.conv.implicit_gemm import ImplicitGemm
from tilecast.kernels.conv.naive import Naive
from tilecast.kernels.conv.winograd import Winograd

# In the order of `ALGORITHMS`.
_KINDS: tuple[type[ConvFamily], ...] = (
    *(ImplicitGemm, Im2col, Winograd, Fft, Direct, Naive),
    *(CpuIm2col, CpuNaive),
)
FAMILIES = tuple(kind(direction) for kind in _KINDS for direction in kind.directions)
