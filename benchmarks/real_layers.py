"""Linear layers of published models, to train on. None has the (N, K) of a layer that is scored."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from benchmarks.cublaslt_layers import MORE_UNSEEN, UNSEEN
from tilecast import Gemm

# The hidden size, the intermediate size, and the widths of all query heads and of all key heads.
MODELS = {
    "Llama 2 7B": (4096, 11008, 4096, 4096),
    "Llama 2 13B": (5120, 13824, 5120, 5120),
    "Llama 3 70B": (8192, 28672, 8192, 1024),
    "Llama 3.2 3B": (3072, 8192, 3072, 1024),
    "TinyLlama": (2048, 5632, 2048, 256),
    "Qwen3 0.6B": (1024, 3072, 2048, 1024),
    "Qwen3 1.7B": (2048, 6144, 2048, 1024),
    "Qwen3 8B": (4096, 12288, 4096, 1024),
    "Qwen3 14B": (5120, 17408, 5120, 1024),
    "Qwen3 32B": (5120, 25600, 8192, 1024),
    "Qwen2.5 3B": (2048, 11008, 2048, 256),
    "Qwen2.5 32B": (5120, 27648, 5120, 1024),
    "Gemma 2 27B": (4608, 36864, 4096, 2048),
    "Gemma 3 1B": (1152, 6912, 1024, 256),
    "Gemma 3 4B": (2560, 10240, 2048, 1024),
    "Gemma 3 12B": (3840, 15360, 4096, 2048),
    "Gemma 3 27B": (5376, 21504, 4096, 2048),
    "Phi-4": (5120, 17920, 5120, 1280),
    "Yi 34B": (7168, 20480, 7168, 1024),
    "Codestral 22B": (6144, 16384, 6144, 1024),
    "GPT-2": (768, 3072, 768, 768),
    "OLMoE": (2048, 1024, 2048, 2048),
}
_SCORED = {*UNSEEN.values(), *MORE_UNSEEN}
_MOST_TOKENS, _MOST_FLOPS = 8192, 1.2e12


def is_scored(problem: object) -> bool:
    """Whether it is a GEMM with the weights of a layer that the benchmarks score."""
    return isinstance(problem, Gemm) and (problem.n, problem.k) in _SCORED


def layers() -> list[tuple[int, int]]:
    """Each model's products as (N, K), whole and divided among two and four GPUs."""
    found = set()
    for hidden, inner, queries, keys in MODELS.values():
        for gpus in (1, 2, 4):
            found |= {(n // gpus, hidden) for n in (queries + 2 * keys, inner, 2 * inner)}
            found |= {(hidden, k // gpus) for k in (queries, inner)}
    return sorted(found - _SCORED)


def training_problems(seed: int) -> Iterator[Gemm]:
    """Endless, with the tokens spread evenly over their logarithm. Some come twice."""
    rng, shapes = random.Random(seed), layers()
    while True:
        m, (n, k) = math.exp(rng.uniform(0, math.log(_MOST_TOKENS))), rng.choice(shapes)
        multiple = rng.choice([each for each in (1, 8, 128) if 2 * each <= m] or [1])
        if 2 * m * n * k <= _MOST_FLOPS:
            yield Gemm(round(m / multiple) * multiple, n, k, "bf16")
