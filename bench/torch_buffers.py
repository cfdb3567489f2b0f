"""Buffers as PyTorch tensors, for the families that ask."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from tilecast.kernels.family import Buffers, Call, Family
from tilecast.kernels.gemm import Gemm


def bind_tensors(family: Family, kernel: Any, problem: Gemm, buffers: Buffers) -> Call:
    a, b, c, workspace = map(_tensor, buffers[:4])
    tensors = Buffers(a, b, c, workspace, buffers.stream)
    if isinstance(buffers.c, np.ndarray):
        return family.bind(kernel, problem, tensors)
    stream = torch.cuda.ExternalStream(buffers.stream, c.device)
    with torch.cuda.stream(stream):
        call = family.bind(kernel, problem, tensors)

    def launch() -> None:
        with torch.cuda.stream(stream):
            call()

    return launch


def _tensor(buffer: Any) -> Any:
    """Neither numpy's protocols nor CUDA's have bf16, so it crosses as int16."""
    is_bf16 = buffer.dtype.name == "bfloat16"
    plain = buffer.view(np.dtype(np.int16)) if is_bf16 else buffer
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.as_tensor(plain, device=None if isinstance(plain, np.ndarray) else "cuda")
    return tensor.view(torch.bfloat16) if is_bf16 else tensor
