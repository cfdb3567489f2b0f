"""Two kernels that tilecast has no analytical model of. `sweep_other` times them."""

import itertools
import math

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["lanes", "seq_q", "seq_k", "causal", "heads_first"])
def attend(
    q, k, v, out, lanes, seq_q, seq_k, causal, heads_first, scale,
    head_dim: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr,
):  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(seq_q, block_m)
    lane = tl.where(heads_first != 0, program % lanes, program // blocks)
    # The last rows go first, because under a causal mask they have the most work.
    block = blocks - 1 - tl.where(heads_first != 0, program // lanes, program % blocks)
    rows, along = block * block_m + tl.arange(0, block_m), tl.arange(0, head_dim)[None, :]
    at_rows, row_exists = (lane * seq_q + rows)[:, None] * head_dim + along, rows[:, None] < seq_q
    queries = tl.load(q + at_rows, row_exists, 0.0)
    last_seen = tl.where(causal != 0, tl.minimum(rows + seq_k - seq_q, seq_k - 1), seq_k - 1)
    largest = tl.full((block_m,), -1e30, tl.float32)
    total, sums = tl.zeros((block_m,), tl.float32), tl.zeros((block_m, head_dim), tl.float32)
    for start in range(0, tl.max(last_seen, 0) + 1, block_n):
        columns = start + tl.arange(0, block_n)
        at_columns = (lane * seq_k + columns)[:, None] * head_dim + along
        keys = tl.load(k + at_columns, columns[:, None] < seq_k, 0.0)
        values = tl.load(v + at_columns, columns[:, None] < seq_k, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(columns[None, :] <= last_seen[:, None], scores, -1e30)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
        largest = raised
    tl.store(out + at_rows, sums / total[:, None], row_exists)


@triton.jit(do_not_specialize=["rows"])
def normalise(
    x, weight, out, rows, width,
    block: tl.constexpr, block_rows: tl.constexpr, eviction: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    squares = tl.zeros((block_rows, block), tl.float32)
    for start in range(0, width, block):
        column = start + tl.arange(0, block)[None, :]
        inside = (row < rows) & (column < width)
        part = tl.load(x + row * width + column, inside, 0.0, eviction_policy=eviction)
        squares += part.to(tl.float32) * part.to(tl.float32)
    scale = tl.rsqrt(tl.sum(squares, 1) / width + 1e-6)[:, None]
    for start in range(0, width, block):
        column = start + tl.arange(0, block)[None, :]
        inside = (row < rows) & (column < width)
        part = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
        gain = tl.load(weight + column, column < width, 0.0).to(tl.float32)
        tl.store(out + row * width + column, part * scale * gain, inside)


def _draw(rng, least, most, step=1):
    return max(round(least * (most / least) ** rng.random() / step), 1) * step


def _product(**options):
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


class Attention:
    """A bf16 forward pass with an online softmax."""

    configs = tuple(
        config
        for config in _product(
            block_m=(16, 32, 64, 128),
            block_n=(32, 64, 128),
            num_warps=(2, 4, 8),
            num_stages=(1, 2, 3),
            order=("rows", "heads"),
        )
        if config["num_warps"] != (8 if config["block_m"] < 64 else 2)
    )
    # One small problem for each set of binaries.
    variants = _product(
        batch=[1], heads=[1], seq_q=[8], seq_k=[8], head_dim=(64, 128, 256), mask=["none"]
    )

    @staticmethod
    def draw(rng):
        while True:
            batch, heads = _draw(rng, 1, 32), rng.choice((4, 8, 12, 16, 32, 40))
            seq_k = _draw(rng, 64, 8192, rng.choice((1, 64, 128)))
            seq_q = seq_k if rng.random() < 0.6 else _draw(rng, 1, seq_k)
            head_dim, mask = rng.choice((64, 64, 128, 128, 256)), rng.choice(("none", "causal"))
            if 2e7 < batch * heads * max(seq_q, 64) * seq_k * head_dim < 1.5e10:
                names = ("batch", "heads", "seq_q", "seq_k", "head_dim", "mask")
                return dict(zip(names, (batch, heads, seq_q, seq_k, head_dim, mask), strict=True))

    def __init__(self, device, dtype, batch, heads, seq_q, seq_k, head_dim, mask):
        self.q, self.k, self.v, self.out = (
            torch.randn(batch * heads, length, head_dim, device=device, dtype=dtype)
            for length in (seq_q, seq_k, seq_k, seq_q)
        )
        self.causal = mask == "causal"

    def expected(self):
        seen = torch.ones(self.q.shape[1], self.k.shape[1], dtype=torch.bool, device=self.q.device)
        seen = seen.tril(self.k.shape[1] - self.q.shape[1]) if self.causal else seen
        scores = self.q.float() @ self.k.float().mT / math.sqrt(self.q.shape[2])
        return scores.masked_fill_(~seen, -math.inf).softmax(-1) @ self.v.float()

    def launch(self, order, **knobs):
        lanes, seq_q, head_dim = self.q.shape
        sizes = (lanes, seq_q, self.k.shape[1], int(self.causal), int(order == "heads"))
        scale = math.log2(math.e) / math.sqrt(head_dim)
        grid = (lanes * triton.cdiv(seq_q, knobs["block_m"]),)
        attend[grid](self.q, self.k, self.v, self.out, *sizes, scale, head_dim, **knobs)


class RmsNorm:
    configs = tuple(
        config
        for config in _product(
            block=(128, 512, 1024, 2048, 4096, 8192),
            block_rows=(1, 2, 4, 16),
            num_warps=(1, 4, 8, 16),
            eviction=("evict_first", "evict_last"),
        )
        if 4 <= config["block"] * config["block_rows"] / (32 * config["num_warps"]) <= 64
    )
    variants = _product(rows=[8], width=[64], precision=("half", "single"))

    @staticmethod
    def draw(rng):
        while True:
            rows, width = _draw(rng, 1, 131072), _draw(rng, 64, 32768, rng.choice((16, 128)))
            if 2e4 < rows * width < 1e8:
                return {"rows": rows, "width": width, "precision": rng.choice(("half", "single"))}

    def __init__(self, device, dtype, rows, width, precision):
        dtype = dtype if precision == "half" else torch.float32
        self.x, self.out = (torch.randn(rows, width, device=device, dtype=dtype) for _ in "xo")
        self.weight = torch.randn(width, device=device, dtype=dtype)

    def expected(self):
        return torch.rms_norm(self.x.float(), self.weight.shape, self.weight.float(), 1e-6)

    def launch(self, **knobs):
        grid = (triton.cdiv(len(self.x), knobs["block_rows"]),)
        normalise[grid](self.x, self.weight, self.out, *self.x.shape, **knobs)


KERNELS = {"attention": Attention, "rms_norm": RmsNorm}
