"""The parts `layers` and `tuned` of `benchmarks.torch_eager`: single products against PyTorch's.

Each is called as a program would warm it up, and then timed in a CUDA graph over enough copies of
the weights to miss L2, in turns with PyTorch's operator.
"""

import csv
import itertools
import statistics
import time
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.cublaslt_layers import MORE_UNSEEN, UNSEEN
from benchmarks.cublaslt_speed import race

LAYERS = list(UNSEEN.values())
# The vocabularies of GPT-2 and BERT, and two layers whose inputs are odd.
UNALIGNED = [(50257, 768), (30522, 1024), (1000, 2047), (4097, 4097)]
DTYPES = {"fp8": torch.float8_e4m3fn, "tf32": torch.float32, "fp32": torch.float32}


class Case(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    def calls(self, is_tiny):
        """PyTorch's call and ours, and the operand that both take."""
        import tilecast.torch as tt

        kind, device = self.kind, "cpu" if is_tiny else "cuda"
        m, n, k = (size % 16 + 16 if is_tiny else size for size in self[1:])
        torch.backends.cuda.matmul.fp32_precision = "tf32" if kind == "tf32" else "ieee"

        dtype = DTYPES.get(kind, torch.float32 if is_tiny else torch.bfloat16)

        def noise(*shape):
            return torch.randn(shape, device=device).to(dtype)

        if kind == "input gradient":
            dy = noise(m, n)
            return partial(torch.matmul, dy), partial(tt.matmul, dy), noise(n, k)
        x = noise(m, k)
        if kind == "weight gradient":
            return (lambda dy: dy.T @ x), (lambda dy: tt.matmul(dy.T, x)), noise(m, n)
        if kind != "fp8":
            return partial(functional.linear, x), partial(tt.linear, x), noise(n, k)
        scales = [torch.rand(shape, device=device) + 0.5 for shape in ((m, 1), (1, n))]
        theirs = (
            tt.scaled_matmul if is_tiny else partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        )
        return (
            lambda w: theirs(x, w.T, *scales),
            lambda w: tt.scaled_matmul(x, w.T, *scales),
            noise(n, k),
        )


def cases():
    plan = {
        "decode": ((1, 12, 56), LAYERS[::2]),
        "prefill": ((328, 1800, 7000), LAYERS[1::2]),
        "more decode": ((1, 12, 56), MORE_UNSEEN),
        "more prefill": ((328, 1800, 7000), MORE_UNSEEN),
        "unaligned": ((8, 2048), UNALIGNED),
        "input gradient": ((4096,), LAYERS[::4]),
        "weight gradient": ((4096, 3001), LAYERS[::4]),
        "fp8": ((16, 512, 4096), LAYERS[:3]),
        "tf32": ((32, 2048), LAYERS[9:11]),
        "fp32": ((32, 2048), LAYERS[9:11]),
    }
    for kind, (tokens, layers) in plan.items():
        yield from (Case(kind, m, *layer) for m in tokens for layer in layers)


def measure(case, is_tiny):
    import tilecast.torch as tt

    theirs, ours, weight = case.calls(is_tiny)
    before = {row.problem: row.calls for row in tt.report().rows}
    theirs(weight)
    began = time.perf_counter()
    ours(weight)
    first_ms = 1e3 * (time.perf_counter() - began)
    tt.wait(), ours(weight)
    # A CPU has no graphs, so a trial of the script compares the results and times nothing.
    if is_tiny:
        torch.testing.assert_close(ours(weight), theirs(weight))
    us = {"pytorch": 1, "ours": 1} if is_tiny else race({"pytorch": theirs, "ours": ours}, weight)
    row = next(each for each in tt.report().rows if each.calls > before.get(each.problem, 0))
    return case._asdict() | {
        "pytorch_us": round(us["pytorch"], 2),
        "speed": round(us["pytorch"] / us["ours"], 4),
        "first_call_ms": round(first_ms, 1),
        "captured_ours": row.on_kernel > 2,
        "expected_gain": row.gain and round(row.gain, 4),
        "pick": row.kernel or row.reason,
    }


def _of_set(rows, is_more):
    return [row for row in rows if row["kind"].startswith("more") == is_more]


def summarise(label, rows):
    speeds = [row["speed"] for row in rows]
    print(
        f"{label}, {len(rows)} shapes, {sum(row['captured_ours'] for row in rows)} on our picks: "
        f"{statistics.geometric_mean(speeds):.3f} ({min(speeds):.2f} to {max(speeds):.2f}); "
        f"slowest first call {max(row['first_call_ms'] for row in rows):.0f} ms"
    )


def untimed(is_tiny, output):
    import tilecast.torch as tt

    rows = []
    with open(output, "w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        for kind, of_kind in itertools.groupby(cases(), lambda case: case.kind):
            # Each kind stands for another model, and so has a limit of binaries to itself.
            tt.configure()
            for case in of_kind:
                row = measure(case, is_tiny)
                table.writerows([row.values()] if rows else [row, row.values()])
                rows.append(row)
            summarise(kind, [row for row in rows if row["kind"] == kind])
            if kind.endswith("prefill"):
                summarise(f"bf16, {kind} with its decode", _of_set(rows, kind.startswith("more")))


def tuned(is_tiny, limit_s):
    """Takes the bf16 shapes in a scattered order, so that any time limit leaves a fair sample."""
    import tilecast.torch as tt

    chosen, rows = [case for case in cases() if case.kind.endswith(("decode", "prefill"))], []
    deadline = time.monotonic() + limit_s
    for place in range(len(chosen)):
        case = chosen[19 * place % len(chosen)]
        _, ours, weight = case.calls(is_tiny)
        tt.tune(ours, weight)
        rows.append(measure(case, is_tiny))
        print(*rows[-1].values())
        if time.monotonic() > deadline:
            break
    for is_more, label in enumerate(("tuned bf16", "tuned bf16, more")):
        if of_set := _of_set(rows, is_more):
            summarise(label, of_set)
