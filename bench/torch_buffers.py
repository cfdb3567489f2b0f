"""Buffers as PyTorch tensors, for the families that ask."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilecast.kernels.family import Buffers, Call


def bind_tensors(bind: Callable[[Buffers], Call], buffers: Buffers) -> Call:
    arrays = {n: x for n, x in buffers._asdict().items() if n != "stream" and x is not None}
    tensors = buffers._replace(**{name: _tensor(array) for name, array in arrays.items()})
    if isinstance(buffers.c, np.ndarray):
        return bind(tensors)
    stream = torch.cuda.ExternalStream(buffers.stream, tensors.c.device)
    with torch.cuda.stream(stream):
        call = bind(tensors)

    def launch() -> None:
        with torch.cuda.stream(stream):
            call()

    return launch


def _tensor(buffer: Any) -> Any:
    """Neither numpy's protocols nor CUDA's have bf16 or fp8, so those cross as integers."""
    is_foreign = buffer.dtype.name.startswith(("bfloat16", "float8"))
    plain = buffer.view(np.dtype(f"i{buffer.dtype.itemsize}")) if is_foreign else buffer
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.as_tensor(plain, device=None if isinstance(plain, np.ndarray) else "cuda")
    return tensor.view(getattr(torch, buffer.dtype.name)) if is_foreign else tensor
