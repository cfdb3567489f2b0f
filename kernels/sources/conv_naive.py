"""A convolution written as its definition reads, with 64-bit indices throughout."""

import triton
import triton.language as tl


@triton.jit
def _unravel(
    index: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return index // columns // rows, index // columns % rows, index % columns


@triton.jit
def _offset(
    outer: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor,
    channels: tl.tensor, rows: tl.tensor, columns: tl.tensor, last: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if last:
        offset = ((outer * rows + row) * columns + column) * channels + channel
    else:
        offset = ((outer * channels + channel) * rows + row) * columns + column
    return offset


@triton.jit
def naive_conv(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, bias: tl.tensor,
    size: tl.tensor, terms: tl.tensor, groups: tl.tensor, channels: tl.tensor, filters: tl.tensor,
    x_h: tl.tensor, x_w: tl.tensor, y_h: tl.tensor, y_w: tl.tensor,
    taps_h: tl.tensor, taps_w: tl.tensor, stride_h: tl.tensor, stride_w: tl.tensor,
    pad_h: tl.tensor, pad_w: tl.tensor, gap_h: tl.tensor, gap_w: tl.tensor,
    written: tl.constexpr, last: tl.constexpr, block: tl.constexpr, block_terms: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are elements of the result, and its columns are terms of their sums.

    `channels` and `filters` are those of one group. Pixel (p, q) of y meets pixel (h, v) of x
    through tap (r, s).
    """
    all_channels, all_filters = groups * channels, groups * filters
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    if written == "y":
        plane, p, q = _unravel(at, y_h, y_w)
        image, group, k = _unravel(plane, groups, filters)
        c_at = _offset(image, group * filters + k, p, q, all_filters, y_h, y_w, last)
    elif written == "x":
        plane, h, v = _unravel(at, x_h, x_w)
        image, group, i = _unravel(plane, groups, channels)
        c_at = _offset(image, group * channels + i, h, v, all_channels, x_h, x_w, last)
    else:
        plane, r, s = _unravel(at, taps_h, taps_w)
        group, k, i = _unravel(plane, filters, channels)
        c_at = _offset(group * filters + k, i, r, s, channels, taps_h, taps_w, last)

    sums = tl.zeros((block, block_terms), tl.float32)
    for first in range(0, terms, block_terms):
        term = first + tl.arange(0, block_terms)[None, :].to(tl.int64)
        if written == "y":
            i, r, s = _unravel(term, taps_h, taps_w)
        elif written == "x":
            k, r, s = _unravel(term, taps_h, taps_w)
        else:
            image, p, q = _unravel(term, y_h, y_w)
        if written == "x":
            p, q = (h + pad_h - r * gap_h) // stride_h, (v + pad_w - s * gap_w) // stride_w
            meets = (p * stride_h - pad_h + r * gap_h == h) & (p >= 0) & (p < y_h)
            meets &= (q * stride_w - pad_w + s * gap_w == v) & (q >= 0) & (q < y_w)
        else:
            h, v = p * stride_h - pad_h + r * gap_h, q * stride_w - pad_w + s * gap_w
            meets = (h >= 0) & (h < x_h) & (v >= 0) & (v < x_w)
        meets &= (at < size) & (term < terms)
        x_at = _offset(image, group * channels + i, h, v, all_channels, x_h, x_w, last)
        w_at = _offset(group * filters + k, i, r, s, channels, taps_h, taps_w, last)
        y_at = _offset(image, group * filters + k, p, q, all_filters, y_h, y_w, last)
        one = tl.load(a + (y_at if written == "x" else x_at), meets, 0.0)
        other = tl.load(b + (y_at if written == "w" else w_at), meets, 0.0)
        sums += one.to(tl.float32) * other.to(tl.float32)

    total = tl.sum(sums, 1, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + group * filters + k).to(tl.float32)
    tl.store(c + c_at, total.to(c.dtype.element_ty), at < size)
