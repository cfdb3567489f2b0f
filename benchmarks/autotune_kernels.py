"""A matmul and an attention kernel as a user would write them, for `autotune_cost`."""

import itertools
import math
import random

import torch
import triton
import triton.language as tl


@triton.jit
def matmul(
    a, b, c, m, n, k,
    block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr, group_m: tl.constexpr,
):  # fmt: skip
    """C = A @ B.T, with all three contiguous."""
    program, down, across = tl.program_id(0), tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    top, within = program // (group_m * across) * group_m, program % (group_m * across)
    height = tl.minimum(down - top, group_m)
    rows = (top + within % height) * block_m + tl.arange(0, block_m)[:, None]
    columns = within // height * block_n + tl.arange(0, block_n)[None, :]
    depth = tl.arange(0, block_k)
    a += rows % m * k + depth[None, :]
    b += columns % n * k + depth[:, None]
    total = tl.zeros((block_m, block_n), tl.float32)
    for done in range(0, k, block_k):
        x, y = (
            tl.load(a, depth[None, :] < k - done, 0.0),
            tl.load(b, depth[:, None] < k - done, 0.0),
        )
        total = tl.dot(x, y, total)
        a += block_k
        b += block_k
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit(do_not_specialize=["lanes", "causal"])
def attention(
    q, k, v, out, lanes, seq, causal, scale,
    head_dim: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr,
    heads_first: tl.constexpr,
):  # fmt: skip
    """A forward pass with an online softmax."""
    program, blocks = tl.program_id(0), tl.cdiv(seq, block_m)
    lane = program % lanes if heads_first else program // blocks
    # The last rows go first, because under a causal mask they have the most work.
    block = blocks - 1 - (program // lanes if heads_first else program % blocks)
    rows, along = block * block_m + tl.arange(0, block_m), tl.arange(0, head_dim)[None, :]
    at_rows = (lane * seq + rows)[:, None] * head_dim + along
    queries = tl.load(q + at_rows, rows[:, None] < seq, 0.0)
    last_seen = tl.where(causal != 0, tl.minimum(rows, seq - 1), seq - 1)
    largest = tl.full((block_m,), -1e30, tl.float32)
    total, sums = tl.zeros((block_m,), tl.float32), tl.zeros((block_m, head_dim), tl.float32)
    for start in range(0, tl.max(last_seen, 0) + 1, block_n):
        columns = start + tl.arange(0, block_n)
        at_columns = (lane * seq + columns)[:, None] * head_dim + along
        keys = tl.load(k + at_columns, columns[:, None] < seq, 0.0)
        values = tl.load(v + at_columns, columns[:, None] < seq, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(columns[None, :] <= last_seen[:, None], scores, -1e30)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
        largest = raised
    tl.store(out + at_rows, sums / total[:, None], rows[:, None] < seq)


def _configs(keep, **options):
    rows = (dict(zip(options, row, strict=True)) for row in itertools.product(*options.values()))
    return [
        triton.Config(row, num_warps=row.pop("num_warps"), num_stages=row.pop("num_stages"))
        for row in rows
        if keep(**row)
    ]


def _suits_its_warps(block_m, block_n, block_k, num_warps, num_stages, group_m):
    """Four warps for a small tile and eight for a large one, within an H100's shared memory."""
    area, shared_bytes = block_m * block_n, 2 * num_stages * block_k * (block_m + block_n)
    fits = shared_bytes <= 227 * 1024 and area <= 128 * 256 and block_m <= 4 * block_n
    return fits and (area <= 128 * 128 if num_warps == 4 else area >= 128 * 128)


def _draw(rng, least, most, step):
    return max(round(least * (most / least) ** rng.random() / step), 1) * step


class Matmul:
    kernel, key = matmul, ("m", "n", "k")
    configs = _configs(
        _suits_its_warps,
        block_m=(16, 64, 128, 256),
        block_n=(32, 64, 128, 256),
        block_k=(32, 64, 128),
        num_warps=(4, 8),
        num_stages=(3, 4, 5),
        group_m=(8,),
    )
    extra = {"gemm": {role: role for role in (*key, "block_m", "block_n", "block_k", "group_m")}}  # noqa: RUF012
    tiny_shapes = ((32, 48, 32), (80, 32, 64))

    @staticmethod
    def shapes(count):
        rng = random.Random(0)
        return [
            (_draw(rng, 16, 8192, 16), _draw(rng, 512, 8192, 128), _draw(rng, 512, 8192, 128))
            for _ in range(count)
        ]

    def __init__(self, device, dtype, m, n, k):
        self.a, self.b, self.out = (
            torch.randn(shape, device=device, dtype=dtype) for shape in ((m, k), (n, k), (m, n))
        )
        self.arguments = (self.a, self.b, self.out, m, n, k)

    def grid(self, meta):
        return (triton.cdiv(meta["m"], meta["block_m"]) * triton.cdiv(meta["n"], meta["block_n"]),)

    def expected(self):
        return self.a @ self.b.T


class Attention:
    kernel, key = attention, ("lanes", "seq", "causal", "head_dim")
    configs = _configs(
        lambda block_m, num_warps, **_: num_warps != (8 if block_m < 64 else 2),
        block_m=(32, 64, 128),
        block_n=(32, 64, 128),
        num_warps=(2, 4, 8),
        num_stages=(1, 2, 3),
        heads_first=(False, True),
    )
    extra = {}  # noqa: RUF012
    tiny_shapes = ((2, 48, 1, 16), (1, 80, 0, 16))

    @staticmethod
    def shapes(count):
        rng, found = random.Random(0), {}
        while len(found) < count:
            lanes, seq = _draw(rng, 8, 512, 8), _draw(rng, 128, 8192, 64)
            if lanes * seq * seq < 4e8:
                found[lanes, seq, rng.randrange(2), 64] = None
        return list(found)

    def __init__(self, device, dtype, lanes, seq, causal, head_dim):
        *self.inputs, self.out = (
            torch.randn(lanes, seq, head_dim, device=device, dtype=dtype) for _ in range(4)
        )
        self.causal, scale = bool(causal), math.log2(math.e) / math.sqrt(head_dim)
        self.arguments = (*self.inputs, self.out, lanes, seq, causal, scale, head_dim)

    def grid(self, meta):
        return (meta["lanes"] * triton.cdiv(meta["seq"], meta["block_m"]),)

    def expected(self):
        """Of the first lane."""
        q, k, v = (each[:1].float() for each in self.inputs)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if self.causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        return scores.softmax(-1) @ v


CASES = {"matmul": Matmul, "attention": Attention}
