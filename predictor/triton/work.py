"""What one launch of a kernel does, whatever its warps and stages. Counts are for one program."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tilecast.predictor.network import Floats
from tilecast.predictor.triton.ir import Operation, Type


@dataclass(eq=False)
class Section:
    """A loop's body without the loops inside it, or the code outside every loop."""

    # How often each sampled program runs it.
    runs: Floats
    loop: Operation | None = None
    # How often a program enters the loop, on average.
    entries: float = 1.0
    # Only an innermost `for` loop is pipelined, unless it names its own stages.
    can_pipeline: bool = False
    stages: int | None = None
    # How many instructions each element costs, summed over the tiles of each size, in one program.
    arithmetic: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    # The same for exponentials, logarithms and the like, which have slower units of their own.
    special: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    accesses: list[Access] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)


class Access(NamedTuple):
    """A load, a store or an atomic update of one tile."""

    operation: Operation
    # "load", "store" or "atomic".
    kind: str
    tile: Type
    times: float
    # The share of the tile that the mask lets through.
    share: float
    # The bytes that lie side by side in memory, those of them that the compiler gives to one
    # thread, and those that one instruction can move, which are fewer if a mask may cut them.
    run_bytes: float
    thread_bytes: float
    vector_bytes: float
    # The share of its elements that are at different addresses.
    distinct: float
    parameter: int | None

    @property
    def tile_bytes(self) -> float:
        return self.tile.size * max(self.tile.bits, 8) / 8

    @property
    def is_bulk(self) -> bool:
        """Whether it goes through a tensor descriptor."""
        return self.operation.name.startswith("descriptor")


class Dot(NamedTuple):
    operation: Operation
    batch: int
    m: int
    n: int
    k: int
    # As `Speeds.matrix_flops_per_cycle` names it.
    dtype: str
    bits: int
    # Three or more for a product that is emulated with narrower ones.
    passes: int
    times: float


class Reduction(NamedTuple):
    """A reduction or a scan."""

    tile: Type
    axis: int
    is_scan: bool
    times: float


class Work(NamedTuple):
    programs: int
    # The first is the code outside every loop.
    sections: list[Section]
    # The bytes that each pointer parameter spans, by its place.
    extents: dict[int, int]
    # False if a loop's length had to be guessed.
    is_known: bool
