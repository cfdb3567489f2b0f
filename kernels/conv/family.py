"""The base class of tilecast's convolution families, and the passes that describe their cost."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.choice import Choice, features_of
from tilecast.kernels.conv.problem import DIRECTIONS, SHORT_DIRECTIONS, Conv
from tilecast.kernels.family import Config, Family, TritonFamily
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.tiling import Column, Row, Tiling

# The order in which families are visited, which also settles ties.
ALGORITHMS = ("implicit_gemm", "gemm", "winograd", "fft", "direct", "naive", "torch")
# Given a family, a GEMM and a count, returns its choices around the fastest GEMM kernels.
BestGemms = Callable[[Family, Gemm, int], Iterable[Choice]]
# Configs, each as its knob values in the order of the family's `knobs`.
Configs = Iterable[tuple[Any, ...]]


class Product(NamedTuple):
    """A launch that works like a tiled GEMM, so that the GEMM model predicts its time."""

    gemm: Gemm
    # How many times it is made, such as once for each chunk of the batch.
    repeats: int = 1
    # Whether it writes fp32 for a later pass to add up, whatever the GEMM's dtype.
    writes_fp32: bool = False
    # Whether its split-K partials are added up in parallel, and not one after another.
    sums_at_once: bool = False
    # The share of each operand's bytes that is distinct. It is below 1 where patches overlap.
    a_distinct: float = 1.0
    b_distinct: float = 1.0
    # Padded channels make each step cost this many times more.
    padding: float = 1.0


class Stream(NamedTuple):
    """A launch that uses no tensor cores: a copy, a transform or a direct sum."""

    # Distinct bytes that it reads and writes.
    moved_bytes: Column
    # Bytes that its compute units load and store, with repeats, in all.
    accessed_bytes: Column
    # Plain arithmetic, index arithmetic included.
    flops: Column = 0.0
    # How many blocks share the work. With 0, enough for every compute unit.
    blocks: Column = 0
    # The bytes that one thread's access moves.
    access_bytes: Column = 16
    # Round trips to memory that each block waits for, one after another.
    serial_steps: Column = 1
    # How many times it is made, such as once for each chunk of the batch.
    repeats: Column = 1
    # How many launches each time takes. A library's call may be several.
    launches: Column = 1
    # Contiguous bytes in one row of a block's tile. Short runs waste part of each cache line.
    run_bytes: Column = math.inf


class Offer(NamedTuple):
    """Choices that make the same passes on a layer. Without a product, there is only one.

    Passes are in plain numbers, since numpy is slow on so few. With none, there is no cost model.
    """

    choices: Sequence[Choice]
    streams: Sequence[Stream] = ()
    product: Product | None = None


def packed(numbers: Sequence[Column]) -> bytes:
    """One config's numbers in float32. A lookup gathers these far faster than tuples or arrays."""
    return struct.pack(f"{len(numbers)}f", *numbers)


def one_by_one(tiling: Tiling) -> list[Tiling]:
    """Splits columns into a `Tiling` of plain numbers for each config."""
    return list(map(Tiling._make, np.array(tiling, float).T.tolist()))


class ConvFamily(Family):
    """One algorithm in one direction. `ROLES` says which tensors its `a`, `b` and `c` are."""

    operation = "conv"
    algorithm: str
    directions: tuple[str, ...] = DIRECTIONS
    vendors: tuple[str, ...] = ("nvidia", "amd")
    on_cpu = False

    def __init__(self, direction: str) -> None:
        self.direction = direction
        place = "cpu" if self.on_cpu else "conv"
        self.name = f"{place}_{self.algorithm}_{SHORT_DIRECTIONS[direction]}"

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        """Returns why none of its configs can run the problem, or None. Subclasses extend it."""
        if problem.direction != self.direction:
            return f"computes only {self.direction}"
        if hardware.vendor not in self.vendors:
            return f"does not run on {hardware.name}"
        return None if problem.is_plain else "takes neither 3-D nor transposed convolutions"

    def is_long_shot(self, problem: Conv, hardware: Hardware) -> bool:
        """Whether other algorithms are far faster on such layers, so that a lookup may skip it."""
        return False

    def offers(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> list[Offer]:
        """Returns what is worth offering for a problem that is not refused. All of it can run.

        A family with a product overrides this and `described`, and others `space` and `streams`.
        """
        return self.described(self.space(problem, hardware, best_gemms), problem, hardware)

    def described(self, configs: Configs, problem: Conv, hardware: Hardware) -> list[Offer]:
        """Returns any configs that can run, in the same order, with their passes."""
        return [Offer(_alone(self, e), self.streams(e, problem, hardware)) for e in configs]

    def space(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> Configs:
        return [()]

    def streams(self, config: Row, problem: Conv, hardware: Hardware) -> list[Stream]:
        return []

    def why_not(self, config: Config, problem: Conv, hardware: Hardware) -> str | None:
        """Returns `refusal`. Subclasses add what depends on the config, such as workspace."""
        return self.refusal(problem, hardware)


@lru_cache(maxsize=4096)
def _alone(family: Family, config: Row) -> Sequence[Choice]:
    return (Choice(candidate := Candidate(family, config), features_of(candidate)),)


class TritonConvFamily(ConvFamily, TritonFamily):
    """A convolution family whose kernels are written in Triton."""

    known_to_build = True
