"""PyTorch's time for a 16-bit product on Hopper whose rows are not multiples of 16 bytes.

cuBLASLt has only older kernels for those, which load 2 or 4 bytes at a time, and its model does
not cover them. The constants are fitted to data/pytorch_unaligned_h100.csv.
"""

from __future__ import annotations

import math

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.gemm.problem import Gemm

# The standard deviation of ln(measured / predicted) on that table.
UNCERTAINTY = 0.15
_ALIGNED_ELEMENTS = 8
_LEAST_DEPTH, _LEAST_SIDE = 256, 1024
_START_US = 6.3
# The shares that they reach of the tensor cores' peak rate, and of the memory's.
_ODD_ROWS, _EVEN_ROWS, _VECTOR = (0.122, 0.333), (0.246, 0.599), (1.0, 0.719)


def aligned_twin(problem: Gemm) -> Gemm | None:
    """The problem with its sizes rounded up, or None if the table has nothing like it."""
    is_aligned = math.gcd(*problem.leading_dimensions) % _ALIGNED_ELEMENTS == 0
    if is_aligned or problem.dtype not in ("fp16", "bf16"):
        return None
    if problem.batch > 1 or problem.k < _LEAST_DEPTH or max(problem.m, problem.n) < _LEAST_SIDE:
        return None
    m, n, k = (size + -size % _ALIGNED_ELEMENTS for size in (problem.m, problem.n, problem.k))
    return problem.resized(m=m, n=n, k=k)


def unaligned_us(problem: Gemm, hardware: Hardware) -> float:
    speeds = hardware.speeds
    assert speeds
    math_share, memory_share = (
        _ODD_ROWS if math.gcd(*problem.leading_dimensions) % 2 else _EVEN_ROWS
    )
    if 1 in (problem.m, problem.n):
        math_share, memory_share = _VECTOR
    per_cycle = speeds.matrix_flops_per_cycle(problem.a_type) * hardware.limits.compute_units
    math_us = problem.flops / (math_share * per_cycle * speeds.clock_mhz)
    memory_us = problem.moved_bytes / (memory_share * 1e3 * speeds.dram_gb_per_s)
    return _START_US + math.hypot(math_us, memory_us)
