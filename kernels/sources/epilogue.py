"""The epilogue that every GEMM kernel applies to its accumulators."""

import triton
import triton.language as tl


@triton.jit
def scaled(
    total: tl.tensor, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    m: tl.tensor, n: tl.tensor, alpha: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor,
    bias: tl.tensor, adds_bias: tl.tensor, scaling: tl.constexpr = "row",
) -> tl.tensor:  # fmt: skip
    """Applies alpha, the scales and the bias. `rows` and `columns` broadcast to the tile.

    With split-K, `adds_bias` is true for only one split. Scales by block are left to the main loop.
    """
    total *= alpha
    if scaling == "tensor":
        total *= tl.load(scale_a) * tl.load(scale_b)
    elif scaling == "row" and scale_a is not None:
        total *= tl.load(scale_a + entry * m + rows, mask=rows < m, other=0.0)
        total *= tl.load(scale_b + entry * n + columns, mask=columns < n, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=(columns < n) & adds_bias, other=0.0).to(tl.float32)
    return total


@triton.jit
def activated(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Applies an elementwise activation, or None. It needs whole sums, so never a split's."""
    if activation == "relu":
        # Unlike `maximum`, this keeps a NaN.
        x = tl.where(x < 0, 0.0, x)
    elif activation == "gelu":
        tail = _normal_tail(tl.abs(x))
        x *= tl.where(x < 0, tail, 1 - tail)
    elif activation == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u. The constants include log2(e).
        x = x / (1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
    elif activation == "silu":
        x = x / (1 + tl.exp2(-1.4426950408889634 * x))
    return x


@triton.jit
def _normal_tail(t: tl.tensor) -> tl.tensor:
    """The chance that a standard normal variable exceeds `t`, which is 0 or more, within 1e-7.

    The polynomial is a minimax fit to its logarithm, and keeps falling however large `t` is.
    `tl.erf` takes three times the instructions, which can outlast the product itself.
    """
    high = 7.17892218e-3 + t * (
        -2.43349394e-4 + t * (-1.34431612e-4 + t * (2.68181702e-5 - 1.64323365e-6 * t))
    )
    return tl.exp2(-1 + t * (-1.15110648 + t * (-0.459192038 + t * (-5.25603816e-2 + t * high))))


@triton.jit
def completed(
    total: tl.tensor, activation: tl.constexpr, residual: tl.tensor, at: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """The end of a split-K reduction: the activation, and then the residual if there is one."""
    total = activated(total, activation)
    if residual is not None:
        total += tl.load(residual + at, mask=at < size).to(tl.float32)
    return total
