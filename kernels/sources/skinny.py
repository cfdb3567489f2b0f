"""A GEMM for few rows, as in decoding, where most of the time goes on reading B once.

It computes the transposed tile, because a tensor core instruction can have fewer columns than rows.
The warps take slices of K, so that narrow tiles fill the GPU with no second pass.
"""

import triton
import triton.language as tl

from tilecast.kernels.sources.tiles import finished, gather, let_next_start, scatter


@triton.jit
def skinny_gemm(
    a: tl.tensor, b: tl.tensor, c: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, batch: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr, slices: tl.constexpr,
    a_transposed: tl.constexpr, b_transposed: tl.constexpr, precision: tl.constexpr,
    reads_c: tl.constexpr, signals: tl.constexpr,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor,
    scaling: tl.constexpr, activation: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tiles of every batch entry, splits of K). With split-K, c holds the partials."""
    if signals:
        let_next_start()
    tile, split = tl.program_id(0), tl.program_id(1)
    tiles_m, tiles_n = tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    entry = tile // tiles_m // tiles_n
    rows = tile % tiles_m * block_m + tl.arange(0, block_m)[None, :]
    columns = tile // tiles_m % tiles_n * block_n + tl.arange(0, block_n)[:, None]
    starts = tl.arange(0, slices)[:, None, None] * (block_k // slices)
    within = tl.arange(0, block_k // slices)

    steps = tl.cdiv(k, block_k)
    share = tl.cdiv(steps, tl.num_programs(1))
    sums = tl.zeros((slices, block_n, block_m), tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, steps)):
        depths = step * block_k + starts
        y = gather(b, entry, columns[None], depths + within[None, None, :], n, k, b_transposed,
                   is_sliced=True)  # fmt: skip
        x = gather(a, entry, rows[None], depths + within[None, :, None], m, k, not a_transposed,
                   is_sliced=True)  # fmt: skip
        sums = tl.dot(y, x, sums, precision)

    values = finished(tl.sum(sums, 0), c, entry, rows, columns, m, n, alpha, beta, reads_c,
                      scale_a, scale_b, bias, split == 0, scaling, activation)  # fmt: skip
    scatter(values, c, split * batch + entry, rows, columns, m, n)
