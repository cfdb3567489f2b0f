import numpy as np
from numpy.typing import NDArray

from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import Gemm
from tilecast.predictor.solution import Solution

INSTRUCTIONS: str

class Table:
    def __init__(
        self,
        columns: NDArray[np.float32],
        device: NDArray[np.float32],
        rules: NDArray[np.int64],
        limits: tuple[int, int, int],
        analytical_uncertainty: float,
        corrections: tuple[bytes, ...],
        parts: tuple[
            type[Solution], tuple[object, ...], tuple[Candidate, ...], str, tuple[int, ...]
        ],
        /,
    ) -> None: ...
    def top(
        self, m: int, n: int, k: int, batch: int, count: int, problem: Gemm, /
    ) -> list[Solution]: ...
    def predict(self, m: int, n: int, k: int, batch: int, row: int, /) -> tuple[float, float]: ...
