"""The stages that GEMM kernels share: finding, loading and storing tiles, and PDL."""

import triton
import triton.language as tl

from tilecast.kernels.sources.epilogue import activated, scaled


@triton.jit
def locate(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor,
    block_m: tl.constexpr, block_n: tl.constexpr, group_m: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns a tile's batch entry, first row and first column.

    This is the tile swizzle: consecutive tiles walk down `group_m` rows before they move right, so
    that blocks that run together share operands in L2.
    """
    tiles_m, tiles_n = tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    entry, place = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    first_row = place // (group_m * tiles_n) * group_m
    group_rows = tl.minimum(tiles_m - first_row, group_m)
    within = place % (group_m * tiles_n)
    return entry, (first_row + within % group_rows) * block_m, within // group_rows * block_n


@triton.jit
def gather(
    operand: tl.tensor, entry: tl.tensor, lines: tl.tensor, depths: tl.tensor,
    size: tl.tensor, k: tl.tensor, along_k: tl.constexpr, is_sliced: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Loads a masked tile. `lines` are rows of A or columns of B, out of `size` in all.

    With `is_sliced`, the tile has three axes, and the first is the slices of K.
    """
    offsets = lines * k + depths if along_k else depths * size + lines
    if is_sliced:
        # Triton spreads a load's threads over the axes in order of contiguity. From 3.7 it breaks
        # the tie against the slices, and the buffer then has bank conflicts that cost 30% of the
        # speed. So the slices claim a contiguity of 2, too little for a load to be vectorised on.
        run = depths if along_k else lines
        slices: tl.constexpr = min(2, depths.shape[0])
        offsets = tl.max_contiguous(offsets, [slices, run.shape[1], run.shape[2]])
    inside = (lines < size) & (depths < k)
    return tl.load(operand + entry * size * k + offsets, mask=inside, other=0.0)


@triton.jit
def fetch(
    operand: tl.tensor, entry: tl.tensor, line: tl.tensor, depth: tl.tensor,
    size: tl.tensor, k: tl.tensor,
    side: tl.constexpr, block_k: tl.constexpr, along_k: tl.constexpr, copied: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a `side` by `block_k` tile. With `copied`, the operand is a TMA descriptor."""
    if not copied:
        lines, depths = line + tl.arange(0, side)[:, None], depth + tl.arange(0, block_k)[None, :]
        tile = gather(operand, entry, lines, depths, size, k, along_k)
    elif along_k:
        tile = operand.load([entry, line, depth]).reshape(side, block_k)
    else:
        tile = operand.load([entry, depth, line]).reshape(block_k, side).T
    return tile


@triton.jit
def fresh_sums(rows: tl.constexpr, columns: tl.constexpr, on_hopper: tl.constexpr) -> tl.tensor:
    """Returns zeroed accumulators. On Hopper, ptxas would serialise WGMMAs if it saw the zeros."""
    sums = tl.zeros((rows, columns), tl.float32)
    if on_hopper:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def finished(
    total: tl.tensor, c: tl.tensor, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    m: tl.tensor, n: tl.tensor, alpha: tl.tensor, beta: tl.tensor, reads_c: tl.constexpr,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, adds_bias: tl.tensor,
    scaling: tl.constexpr = "row", activation: tl.constexpr = None, residual: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Returns the values to store: the whole epilogue's, with beta times the old C, in C's type."""
    total = scaled(total, entry, rows, columns, m, n, alpha,
                   scale_a, scale_b, bias, adds_bias, scaling)  # fmt: skip
    if reads_c:
        old = tl.load(c + (entry * m + rows) * n + columns, mask=(rows < m) & (columns < n))
        total += beta * old.to(tl.float32)
    total = activated(total, activation)
    if residual is not None:
        added = tl.load(residual + (entry * m + rows) * n + columns, (rows < m) & (columns < n))
        total += added.to(tl.float32)
    return total.to(c.dtype.element_ty)


@triton.jit
def scatter(
    values: tl.tensor, c: tl.tensor, plane: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    m: tl.tensor, n: tl.tensor,
) -> None:  # fmt: skip
    """Stores a masked tile in matrix number `plane` of `c`: a batch entry, or a split-K partial."""
    tl.store(c + (plane * m + rows) * n + columns, values, mask=(rows < m) & (columns < n))


@triton.jit
def let_next_start() -> None:
    """Programmatic dependent launch (PDL), on Hopper: lets the next kernel start early."""
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def wait_for_previous() -> None:
    """The other half of PDL: waits until the previous kernel's results are visible."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
