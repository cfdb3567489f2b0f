"""PyTorch's matrix products, on the kernel that tilecast picks for each shape."""

from importlib.util import find_spec

from tilecast.hardware_models.errors import UnavailableError

if find_spec("torch") is None:
    raise UnavailableError("tilecast.torch needs PyTorch, which is not installed; install torch")

from tilecast.torch.functions import bmm, linear, matmul, scaled_matmul
from tilecast.torch.layers import Linear, swap_linear
from tilecast.torch.planner import configure, tune_queued, usage
from tilecast.torch.recording import tune

__all__ = [
    "Linear",
    "bmm",
    "configure",
    "linear",
    "matmul",
    "scaled_matmul",
    "swap_linear",
    "tune",
    "tune_queued",
    "usage",
]
