"""What the roles of the warp-specialised GEMM share: the plan, the tasks and the stages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilecast.kernels.sources.tiles import locate


@dataclass(frozen=True)
class Plan:
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    stages: int
    groups: int
    # The groups that share a tile. With fewer than all, the groups take tiles in turn.
    sharing: int
    swapped: bool
    is_split: bool
    leading_along_k: bool
    trailing_along_k: bool
    reads_c: bool
    # Whether each step's sum is added in full precision, as fp8 needs.
    promotes: bool
    # Pieces of C that each group may have on their way out. With 0, it stores from registers.
    pieces: int
    # Of the leading operand, for one group, and of the trailing one's first part.
    lines: int
    width: int


class Job(NamedTuple):
    c_pieces: Any
    c: Any
    m: Any
    n: Any
    k: Any
    batch: Any
    splits: Any
    alpha: Any
    beta: Any
    scale_a: Any
    scale_b: Any
    bias: Any


class Ring(NamedTuple):
    """The stages in shared memory, and the barriers that pass them between the roles."""

    leading: Any
    trailing: Any
    rest: Any
    filled: Any
    emptied: Any
    turns: Any
    outbox: Any


@gluon.jit
def count_tiles(plan: gl.constexpr, job: Job) -> Any:
    return (gl.cdiv(job.m, plan.block_m) * gl.cdiv(job.n, plan.block_n) * job.batch).to(gl.int32)


@gluon.jit
def _split(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    return task // count_tiles(plan, job) if plan.is_split else gl.to_tensor(0)


@gluon.jit
def place_of(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    """A task is one split of one tile. The lines are the leading and the trailing operand's."""
    split = _split(plan, job, task)
    entry, row, column = locate(
        task - split * count_tiles(plan, job), job.m.to(gl.int32), job.n.to(gl.int32),
        plan.block_m, plan.block_n, plan.group_m,
    )  # fmt: skip
    if plan.swapped:
        row, column = column, row
    return split, entry, row, column


@gluon.jit
def steps_of(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    steps = gl.cdiv(job.k.to(gl.int32), plan.block_k)
    share = gl.cdiv(steps, job.splits)
    first = _split(plan, job, task) * share
    return first, gl.minimum(first + share, steps)


@gluon.jit
def advance(plan: gl.constexpr, stage: gl.tensor, lap: gl.tensor) -> Any:
    wraps = stage == plan.stages - 1
    return gl.where(wraps, 0, stage + 1), lap ^ wraps.to(gl.int32)
