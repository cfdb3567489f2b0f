"""Reads small kernels, and prints what it found. Triton's front end cannot run beside the
interpreter, so the tests run this in a process of its own."""

import json
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from tilecast import load_hardware
from tilecast.predictor.triton.forecast import forecasts
from tilecast.predictor.triton.launch import LaunchReader

H100, MI300X = load_hardware("h100"), load_hardware("mi300x")


class Tensor:
    """As much of a tensor as the model uses, so that these readings need no PyTorch."""

    is_meta = False

    def __init__(self, dtype, *shape, numbers=None):
        self.dtype, self.shape, self._numbers = dtype, shape, numbers

    def data_ptr(self):
        return 0

    def element_size(self):
        return self.dtype.primitive_bitwidth // 8

    def stride(self):
        return tuple(int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape)))

    def as_strided(self, shape, strides):
        return SimpleNamespace(cpu=lambda: SimpleNamespace(numpy=lambda: np.array(self._numbers)))


@triton.jit
def matmul(a, b, c, m, n, k, high: tl.constexpr, wide: tl.constexpr, deep: tl.constexpr):
    rows = tl.program_id(0) * high + tl.arange(0, high)[:, None]
    columns = tl.program_id(1) * wide + tl.arange(0, wide)[None, :]
    a += rows * k + tl.arange(0, deep)[None, :]
    b += columns * k + tl.arange(0, deep)[:, None]
    total = tl.zeros((high, wide), tl.float32)
    for _ in range(0, k, deep):
        total = tl.dot(tl.load(a, rows < m), tl.load(b), total)
        a += deep
        b += deep
    tl.store(c + rows * n + columns, total, rows < m)


@triton.jit
def sums(x, out, lengths, step, live, how: tl.constexpr):
    row, total = tl.program_id(0), tl.zeros((64,), tl.float32)
    if row >= live:
        return
    if how == "while":
        at = 0
        while at < 640:
            total += tl.load(x + at + tl.arange(0, 64))
            at += 64
    else:
        end = tl.load(lengths + row) if how == "loaded" else (row + 1) * 64
        for at in range(0, end, 64):
            total += tl.load(x + (at + tl.arange(0, 64)) * step)
    tl.store(out + row, tl.sum(total))


@triton.jit
def shaped(a, b, c, n, how: tl.constexpr):
    """Multiplies tiles of 64 by 64, in ways that the compiler treats differently."""
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(n):
        first, second = tl.load(a + trip * 4096 + at), tl.load(b + trip * 4096 + at)
        if how == "computed factor":
            first = tl.exp(first.to(tl.float32)).to(first.dtype)
        if how != "in a branch" or trip != 3:
            total = tl.dot(first, second, total)
    tl.store(c + at, total)


@triton.jit
def streams(x, y, n, how: tl.constexpr):
    rows = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    at = rows * 256 + tl.arange(0, 256)[None, :]
    tile = tl.load(x + at, at < n)
    if how == "sum of each row":
        tile += tl.sum(tile, 1, keep_dims=True)
    elif how == "sum of each column":
        tile += tl.sum(tile, 0, keep_dims=True)
    elif how == "two loads":
        tile += tl.load(x + n + at)
    tl.store(y + at, tile, at < n)
    if how == "load after a store":
        tl.store(y + n + at, tl.load(x + n + at))


@triton.jit(noinline=True)
def clear(pointer):
    tl.store(pointer, 0.0)


@triton.jit
def writes(a, b, c, table, pair, n, how: tl.constexpr):
    x = tl.load(a)
    if how == "store":
        tl.store(b, x)
    elif how == "atomic":
        tl.atomic_add(c, x)
    elif how == "branch":
        target = b
        if n > 3:
            target = c
        tl.store(target, x)
    elif how == "swapped in a loop":
        one, other = b, c
        for _ in range(n):
            tl.store(one, x)
            one, other = other, one
    elif how == "swapped in a while":
        one, other = b, c
        while n > 0:
            one, other, n = other, one, n - 1
        tl.store(one, x)
    elif how == "descriptor":
        tl.make_tensor_descriptor(b, [64, 64], [64, 1], [8, 8]).store(
            [0, 0], tl.full((8, 8), x, x.dtype)
        )
    elif how == "tuple":
        tl.store(pair[1], x)
    elif how == "call":
        clear(c)
    elif how == "offset between pointers":
        tl.store(b + (c.to(tl.int64) - b.to(tl.int64)) // 4, x)
    elif how == "loaded pointer":
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), x)
    elif how == "read through a loaded pointer":
        tl.store(b, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))
    elif how == "assembly that stores":
        code: tl.constexpr = "st.global.f32 [$1], $2; mov.b32 $0, $2;"
        tl.store(
            b, tl.inline_asm_elementwise(code, "=r,l,r", [tl.load(table), x], x.dtype, True, 1)
        )
    elif how == "assembly that computes":
        tl.store(
            b, tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
        )
    elif tl.extra.cuda.num_warps() == 8:
        tl.store(c, x)


@triton.jit
def copy_tiles(source, target):
    target.store([0, 0], source.load([0, 0]))


WAYS = (
    *("store", "atomic", "branch", "swapped in a loop", "swapped in a while", "descriptor"),
    *("tuple", "call", "offset between pointers", "loaded pointer"),
    *("read through a loaded pointer", "assembly that stores", "assembly that computes"),
)


def written():
    floats, reader = Tensor(tl.float32, 64, 64), LaunchReader(writes, H100)
    given = {"a": floats, "b": floats, "c": floats, "table": Tensor(tl.int64, 1), "n": 5}
    given["pair"] = (floats, floats)
    found = {how: reader.written(given | {"how": how}) for how in WAYS}
    for warps in (4, 8):
        found[f"{warps} warps"] = reader.written(given | {"how": "warps", "num_warps": warps})
    tiles = TensorDescriptor(floats, [64, 64], [64, 1], [8, 8])
    found["host descriptor"] = LaunchReader(copy_tiles, H100).written(
        {"source": tiles, "target": tiles}
    )
    return {how: None if names is None else sorted(names) for how, names in found.items()}


def product(hardware=H100, m=4096, k=4096, tile=(128, 128, 64), **options):
    a, b, c = (Tensor(tl.float16, *shape) for shape in ((m, k), (4096, k), (m, 4096)))
    for each in (a, b, c):
        each.ptr_range = lambda: 1 << 26
    arguments = dict(zip(matmul.arg_names, (a, b, c, m, 4096, k, *tile), strict=True)) | options
    grid = (triton.cdiv(m, tile[0]), 4096 // tile[1])
    demand = LaunchReader(matmul, hardware).demand(arguments, grid)
    return demand._asdict() | forecasts([demand], hardware)[0]._asdict()


def summed(how, step=1, live=8, may_read=True):
    lengths, x = Tensor(tl.int32, 8, numbers=[64] * 7 + [64 * 9]), Tensor(tl.float32, 1 << 20)
    arguments = {"x": x, "out": x, "lengths": lengths, "step": step, "live": live, "how": how}
    return LaunchReader(sums, H100, may_read).demand(arguments, (8,))._asdict()


def streamed(how, n=1 << 24):
    x = Tensor(tl.float16, 1 << 25)
    demand = LaunchReader(streams, H100).demand({"x": x, "y": x, "n": n, "how": how}, (8192,))
    return demand._asdict() | forecasts([demand], H100)[0]._asdict()


def compiled_shared_bytes(function, **constants):
    """The kernel takes three tensors, and then sizes."""
    names = [name for name in function.arg_names if name not in constants]
    signature = {name: "*fp16" if at < 3 else "i32" for at, name in enumerate(names)}
    signature |= dict.fromkeys(constants, "constexpr")
    hints = {(at,): [["tt.divisibility", 16]] for at in range(len(names))}
    source = ASTSource(function, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).metadata.shared


def both_shared_bytes(how):
    arguments = dict.fromkeys("abc", Tensor(tl.float16, 16, 64, 64)) | {"n": 16, "how": how}
    estimate = LaunchReader(shaped, H100).demand(arguments, (1,)).shared_bytes
    return estimate, compiled_shared_bytes(shaped, how=how)


def main():
    found = {
        "written": written(),
        "product": product(),
        "low product": product(m=32),
        "odd product": product(k=4095),
        "tiny tiles": product(tile=(16, 16, 16)),
        "long pipeline": product(num_stages=9),
        "one warp": product(num_warps=1),
        "amd product": product(MI300X),
        "amd long pipeline": product(MI300X, num_stages=4),
        "rising": summed("rising"),
        "guarded": summed("rising", live=2),
        "strided": summed("rising", step=32),
        "while": summed("while"),
        "loaded": summed("loaded"),
        "unread": summed("loaded", may_read=False),
        "compiled": compiled_shared_bytes(matmul, high=128, wide=128, deep=64),
        "shared": {how: both_shared_bytes(how) for how in ("computed factor", "in a branch")},
        "too many sums": product(tile=(128, 256, 64)),
        "spread sums": product(tile=(128, 256, 64), num_warps=8),
        "ragged copy": streamed("copy", n=(1 << 24) - 1),
    }
    ways = ("copy", "two loads", "load after a store", "sum of each row", "sum of each column")
    found |= {how: streamed(how) for how in ways}
    print(json.dumps(found, default=float))


if __name__ == "__main__":
    main()
