"""Tunes a Triton matmul by changing its decorator. With no GPU, Triton's interpreter runs it."""

import os

import torch

# Triton reads this as it is imported.
ON_GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if ON_GPU else "1")

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import tilecast  # noqa: E402

CONFIGS = [
    triton.Config({"BM": rows, "BN": columns, "BK": depth}, num_warps=warps, num_stages=3)
    for rows in (16, 64, 128)
    for columns in (32, 64, 128)
    for depth in (32, 64)
    for warps in (4, 8)
]


# This was @triton.autotune(CONFIGS, key=["M", "N", "K"]).
@tilecast.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        at = start + tl.arange(0, BK)
        x = tl.load(a + rows * K + at[None, :], (rows < M) & (at[None, :] < K), 0.0)
        y = tl.load(b + at[:, None] * N + columns, (at[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(x, y, total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def grid(meta):
    return triton.cdiv(meta["M"], meta["BM"]), triton.cdiv(meta["N"], meta["BN"])


device, side = ("cuda", 2048) if ON_GPU else ("cpu", 64)
b = torch.randn(side, side, device=device, dtype=torch.float16)
for m in (side - 1, side - 2, 16):
    a = torch.randn(m, side, device=device, dtype=torch.float16)
    c = torch.empty_like(a)
    matmul[grid](a, b, c, m, side, side)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=1e-1)
    print(f"M={m}: {matmul.best_config}")
print(f"How each size was answered: {dict(matmul.sources)}. Run it again to see the store answer.")
