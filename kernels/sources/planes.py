"""The pass that finishes a split sum, for kernels that let it start early."""

import triton
import triton.language as tl

from tilecast.kernels.sources.tiles import wait_for_previous


@triton.jit
def sum_planes(
    partials: tl.tensor, c: tl.tensor, size: tl.tensor, beta: tl.tensor,
    splits: tl.constexpr, reads_c: tl.constexpr, block: tl.constexpr, on_hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Unrolled, so that all planes are in flight at once. The order is fixed."""
    at = tl.program_id(0) * block + tl.arange(0, block)
    if on_hopper:
        wait_for_previous()
    total = tl.load(partials + at, mask=at < size)
    for split in tl.static_range(1, splits):
        total += tl.load(partials + split * size + at, mask=at < size)
    if reads_c:
        total += beta * tl.load(c + at, mask=at < size).to(tl.float32)
    tl.store(c + at, total.to(c.dtype.element_ty), mask=at < size)
