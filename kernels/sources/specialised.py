"""Hopper's fastest GEMM: persistent, with one warp that copies and warp groups that multiply.

It is written in Gluon, Triton's lower layer, because Triton cannot split a block into roles here.

A warp group multiplies 64 or 128 lines of the *leading* operand by a tile of the *trailing* one.
A leads, unless the kernel is `swapped`. The trailing tile has one or two *parts*, each a power of
two wide, so that tiles come in enough sizes to fill the last wave.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilecast.kernels.sources.tiles import finished, let_next_start, locate, scatter

# Triton renamed these after 3.6.
_copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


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


@gluon.constexpr_function
def _plan(*fields: Any) -> Plan:
    return Plan(*map(gl.constexpr, fields))


@gluon.constexpr_function
def _prefetch_maps(count: int) -> str:
    """Gluon has no word for it. Each descriptor is seven parameters, and they come first."""
    one = (
        "mov.b64 map, specialised_gemm_param_{}; cvta.param.u64 map, map; prefetch.tensormap [map];"
    )
    return "{ .reg .b64 map; " + " ".join([one.format(7 * at) for at in range(count)]) + " } // $0"


@gluon.jit
def specialised_gemm(
    leading: tma.tensor_descriptor, trailing: tma.tensor_descriptor, rest: tma.tensor_descriptor, c_pieces: tma.tensor_descriptor, c: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, batch: gl.tensor, splits: gl.tensor, alpha: gl.tensor, beta: gl.tensor,
    block_m: gl.constexpr, block_n: gl.constexpr, block_k: gl.constexpr, group_m: gl.constexpr,
    stages: gl.constexpr, groups: gl.constexpr, sharing: gl.constexpr, swapped: gl.constexpr,
    leading_along_k: gl.constexpr, trailing_along_k: gl.constexpr, reads_c: gl.constexpr,
    promotes: gl.constexpr, pieces: gl.constexpr,
    registers: gl.constexpr, is_split: gl.constexpr, scale_a: gl.tensor, scale_b: gl.tensor, bias: gl.tensor,
) -> None:  # fmt: skip
    plan: gl.constexpr = _plan(
        block_m, block_n, block_k, group_m, stages, groups, sharing, swapped, is_split,
        leading_along_k, trailing_along_k, reads_c, promotes, pieces,
        leading.block_shape[1 if leading_along_k else 2],
        trailing.block_shape[1 if trailing_along_k else 2],
    )  # fmt: skip
    maps: gl.constexpr = 2 + (rest is not None) + (c_pieces is not None)
    gl.inline_asm_elementwise(_prefetch_maps(maps), "=r", [], gl.int32, False, 1)
    if is_split:
        let_next_start()
    job = Job(c_pieces, c, m, n, k, batch, splits, alpha, beta, scale_a, scale_b, bias)
    ring = Ring(
        _buffers(leading, stages * sharing),
        _buffers(trailing, stages),
        _buffers(rest, stages) if rest is not None else None,
        _barriers(stages, 1),
        _barriers(stages, sharing),
        _barriers(groups, 1) if sharing < groups else None,
        _buffers(c_pieces, groups * pieces) if pieces else None,
    )
    hopper.fence_async_shared()
    if groups == 1:
        gl.warp_specialize([
            (_multiply, (plan, job, ring, 0)),
            (_copy, (plan, job, ring, leading, trailing, rest)),
        ], [1], [40])  # fmt: skip
    elif groups == 2:
        gl.warp_specialize([
            (_multiply, (plan, job, ring, 0)),
            (_multiply, (plan, job, ring, 1)),
            (_copy, (plan, job, ring, leading, trailing, rest)),
        ], [4, 1], [registers, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_multiply, (plan, job, ring, 0)),
            (_multiply, (plan, job, ring, 1)),
            (_multiply, (plan, job, ring, 2)),
            (_copy, (plan, job, ring, leading, trailing, rest)),
        ], [4, 4, 1], [registers, registers, 32])  # fmt: skip


@gluon.jit
def _buffers(tiles: tma.tensor_descriptor, count: gl.constexpr) -> Any:
    shape: gl.constexpr = [count, 1, tiles.block_shape[1], tiles.block_shape[2]]
    return gl.allocate_shared_memory(tiles.dtype, shape, tiles.layout)


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), arrivals)
    return barriers


@gluon.jit
def _tiles(plan: gl.constexpr, job: Job) -> Any:
    return (gl.cdiv(job.m, plan.block_m) * gl.cdiv(job.n, plan.block_n) * job.batch).to(gl.int32)


@gluon.jit
def _split(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    return task // _tiles(plan, job) if plan.is_split else gl.to_tensor(0)


@gluon.jit
def _place(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    """A task is one split of one tile. The lines are the leading and the trailing operand's."""
    split = _split(plan, job, task)
    entry, row, column = locate(
        task - split * _tiles(plan, job), job.m.to(gl.int32), job.n.to(gl.int32),
        plan.block_m, plan.block_n, plan.group_m,
    )  # fmt: skip
    if plan.swapped:
        row, column = column, row
    return split, entry, row, column


@gluon.jit
def _steps(plan: gl.constexpr, job: Job, task: gl.tensor) -> Any:
    steps = gl.cdiv(job.k.to(gl.int32), plan.block_k)
    share = gl.cdiv(steps, job.splits)
    first = _split(plan, job, task) * share
    return first, gl.minimum(first + share, steps)


@gluon.jit
def _advance(plan: gl.constexpr, stage: gl.tensor, lap: gl.tensor) -> Any:
    wraps = stage == plan.stages - 1
    return gl.where(wraps, 0, stage + 1), lap ^ wraps.to(gl.int32)


@gluon.jit
def _copy(
    plan: gl.constexpr,
    job: Job,
    ring: Ring,
    leading: tma.tensor_descriptor,
    trailing: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
) -> None:
    side: gl.constexpr = plan.block_m + plan.block_n
    step_bytes: gl.constexpr = side * plan.block_k * leading.dtype.primitive_bitwidth // 8
    stage, lap = gl.to_tensor(0), gl.to_tensor(1)
    for task in range(gl.program_id(0), _tiles(plan, job) * job.splits, gl.num_programs(0)):
        _, entry, line, other = _place(plan, job, task)
        first, last = _steps(plan, job, task)
        for step in range(first, last):
            depth, filled = step * plan.block_k, ring.filled.index(stage)
            mbarrier.wait(ring.emptied.index(stage), lap)
            mbarrier.expect(filled, step_bytes)
            for group in gl.static_range(plan.sharing):
                at = _corner(entry, line + group * plan.lines, depth, plan.leading_along_k)
                _copy_in(leading, at, filled, ring.leading.index(stage * plan.sharing + group))
            at = _corner(entry, other, depth, plan.trailing_along_k)
            _copy_in(trailing, at, filled, ring.trailing.index(stage))
            if rest is not None:
                at = _corner(entry, other + plan.width, depth, plan.trailing_along_k)
                _copy_in(rest, at, filled, ring.rest.index(stage))
            stage, lap = _advance(plan, stage, lap)


@gluon.jit
def _corner(entry: gl.tensor, line: gl.tensor, depth: gl.tensor, along_k: gl.constexpr) -> Any:
    return (entry, line, depth) if along_k else (entry, depth, line)


@gluon.jit
def _matrix(buffer: gl.shared_memory_descriptor, as_stored: gl.constexpr) -> Any:
    flat = buffer.reshape([buffer.shape[1], buffer.shape[2]])
    return flat if as_stored else flat.permute((1, 0))


@gluon.jit
def _zeros(plan: gl.constexpr, buffers: gl.shared_memory_descriptor) -> Any:
    """The sums for one part."""
    width: gl.constexpr = buffers.shape[2 if plan.trailing_along_k else 3]
    shape: gl.constexpr = [16, width, 256 // buffers.dtype.primitive_bitwidth]
    return gl.zeros(
        [plan.lines, width], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], shape)
    )


@gluon.jit
def _multiply(plan: gl.constexpr, job: Job, ring: Ring, group: gl.constexpr) -> None:
    takes_turns: gl.constexpr = plan.sharing < plan.groups
    member: gl.constexpr = 0 if takes_turns else group
    stage, lap, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for task in range(gl.program_id(0), _tiles(plan, job) * job.splits, gl.num_programs(0)):
        first, last = _steps(plan, job, task)
        if not takes_turns or turn % 2 == group:
            split, entry, line, other = _place(plan, job, task)
            corner = (split, entry, line + member * plan.lines, other)
            if takes_turns:
                # A barrier tells only odd laps from even ones, so a group must not run ahead.
                mbarrier.wait(ring.turns.index(group), (turn // 2 + 1 - group) & 1)
            sums = _sums(plan, ring, stage, lap, last - first, member, 1 - group)
            if plan.pieces:
                tma.store_wait(0)
            _store(plan, job, ring, group, corner, sums[0], 0)
            if ring.rest is not None:
                _store(plan, job, ring, group, corner, sums[1], plan.width)
        stage += last - first
        stage, lap, turn = stage % plan.stages, (lap + stage // plan.stages) & 1, turn + 1
    if plan.pieces:
        tma.store_wait(0)


@gluon.jit
def _sums(
    plan: gl.constexpr, ring: Ring, stage: gl.tensor, lap: gl.tensor, steps: gl.tensor,
    member: gl.constexpr, next_group: gl.constexpr,
) -> Any:  # fmt: skip
    """The main loop. One step's multiplies are in flight while the next one's are issued."""
    sums = (_zeros(plan, ring.trailing),)
    if ring.rest is not None:
        sums = (sums[0], _zeros(plan, ring.rest))
    if plan.promotes:
        for step in range(steps):
            flying = _issue(plan, ring, stage, lap, member, sums, False)
            _pass_turn(ring, next_group, step == steps - 1)
            landed = _landed(flying, 0)
            mbarrier.arrive(ring.emptied.index(stage))
            if ring.rest is None:
                sums = (sums[0] + landed[0],)
            else:
                sums = (sums[0] + landed[0], sums[1] + landed[1])
            stage, lap = _advance(plan, stage, lap)
    else:
        before = stage
        for step in range(steps):
            sums = _landed(_issue(plan, ring, stage, lap, member, sums, step > 0), len(sums))
            mbarrier.arrive(ring.emptied.index(before), pred=step > 0)
            before = stage
            stage, lap = _advance(plan, stage, lap)
        _pass_turn(ring, next_group, True)
        sums = _landed(sums, 0)
        mbarrier.arrive(ring.emptied.index(before))
    return sums


@gluon.jit
def _pass_turn(ring: Ring, next_group: gl.constexpr, now: gl.tensor) -> None:
    if ring.turns is not None:
        mbarrier.arrive(ring.turns.index(next_group), pred=now)


@gluon.jit
def _issue(
    plan: gl.constexpr,
    ring: Ring,
    stage: gl.tensor,
    lap: gl.tensor,
    member: gl.constexpr,
    sums: gl.tuple,
    adds: gl.tensor,
) -> Any:
    mbarrier.wait(ring.filled.index(stage), lap)
    x = _matrix(ring.leading.index(stage * plan.sharing + member), plan.leading_along_k)
    flying = (_product(plan, x, ring.trailing.index(stage), sums[0], adds),)
    if ring.rest is not None:
        flying = (flying[0], _product(plan, x, ring.rest.index(stage), sums[1], adds))
    return flying


@gluon.jit
def _product(
    plan: gl.constexpr,
    x: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    total: gl.tensor,
    adds: gl.tensor,
) -> Any:
    y = _matrix(buffer, not plan.trailing_along_k)
    return hopper.warpgroup_mma(x, y, total, use_acc=adds, is_async=True)


@gluon.jit
def _landed(flying: gl.tuple, but_for: gl.constexpr) -> Any:
    landed = hopper.warpgroup_mma_wait(but_for, flying)
    return (landed,) if len(flying) == 1 else landed


@gluon.jit
def _store(
    plan: gl.constexpr, job: Job, ring: Ring, group: gl.constexpr,
    corner: gl.tuple, total: gl.tensor, offset: gl.constexpr,
) -> None:  # fmt: skip
    """Halves the tile until it is one piece wide."""
    lines: gl.constexpr = total.shape[0]
    width: gl.constexpr = total.shape[1]
    piece: gl.constexpr = job.c_pieces.block_shape[1 if plan.swapped else 2] if plan.pieces else 32
    if width > piece:
        left, right = total.reshape([lines, 2, width // 2]).permute(0, 2, 1).split()
        _store(plan, job, ring, group, corner, left, offset)
        _store(plan, job, ring, group, corner, right, offset + width // 2)
    else:
        split, entry, line, other = corner
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
        total = gl.convert_layout(total, layout, assert_trivial=True)
        rows = line + gl.arange(0, lines, gl.SliceLayout(1, layout))[:, None]
        columns = other + offset + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
        at = (entry, line, other + offset)
        if plan.swapped:
            rows, columns, at = columns, rows, (entry, other + offset, line)
        values = finished(total, job.c, entry, rows, columns, job.m, job.n, job.alpha, job.beta,
                          plan.reads_c, job.scale_a, job.scale_b, job.bias, split == 0)  # fmt: skip
        if plan.pieces:
            buffer = ring.outbox.index(group * plan.pieces + offset // piece % plan.pieces)
            tma.store_wait(plan.pieces - 1)
            _barrier()
            _matrix(buffer, not plan.swapped).store(values)
            hopper.fence_async_shared()
            _barrier()
            _copy_out(job.c_pieces, at, buffer)
        else:
            scatter(values, job.c, split * job.batch + entry, rows, columns, job.m, job.n)
