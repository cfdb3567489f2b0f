"""The analytical time of a launch, from what it asks of each part of the GPU."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.predictor.network import Floats
from tilecast.predictor.triton.demand import Demand


class Constants(NamedTuple):
    """What no hardware description says. Times are in cycles."""

    # The shares of the peak rates that are reached.
    group_share: float = 0.85
    warp_share: float = 0.6
    dram_share: float = 0.88
    l2_share: float = 0.7
    shared_share: float = 1.0
    # How long a warp takes for each of these, if no other warp fills its gaps.
    instruction: float = 2.0
    shuffle: float = 12.0
    barrier: float = 30.0
    group_dot: float = 60.0
    warp_dot: float = 60.0
    # Issue slots for each load or store, and a compute unit's cycles for each cache line.
    memory_instruction: float = 4.0
    line: float = 1.0
    # A wait for DRAM, and for the L2 cache, in units of their described latencies.
    wait: float = 1.4
    hit_wait: float = 2.5
    # How much of `Demand.blocking` really holds loads up.
    blocking: float = 0.8
    # Starting one program, and each of its warps.
    start: float = 300.0
    dispatch: float = 60.0
    warp_dispatch: float = 4.0
    # What a spilled register costs: instructions, trips to the L2 cache, and a warp's waiting.
    spill: float = 3.0
    spill_traffic: float = 4.0
    spill_wait: float = 30.0
    # The share of a loop's excess registers that are spilled on each trip.
    loop_spill: float = 0.6
    register_doubt: float = 0.06
    # Far beyond the limit, the assembler gives up and spills nearly everything.
    collapse: float = 1.0
    # The cost of a byte, against one that is loaded.
    atomic: float = 3.0
    partial: float = 2.0
    # What DRAM loses on the narrowest rows.
    narrow: float = 0.15
    # The share of the bytes shared with other programs that miss, when the cache is overrun.
    miss: float = 0.1
    # The shares of the cache that can hold data for another read, and data not yet written back.
    cache_share: float = 0.7
    dirty_share: float = 0.2
    # The orders of the norms that combine limits. A higher one means that they overlap better: in
    # one program, among a compute unit's parts, among its programs, and with DRAM.
    overlap: float = 5.0
    unit_overlap: float = 4.0
    program_overlap: float = 2.3
    dram_overlap: float = 4.0
    # How much of a last, partly filled wave's idle time is lost.
    tail: float = 0.7


class Cost(NamedTuple):
    """A launch's time, and how long it would take if each limit were the only one."""

    total_us: Floats
    matrix_us: Floats
    issue_us: Floats
    shared_us: Floats
    cache_us: Floats
    dram_us: Floats
    dispatch_us: Floats
    # The time of the programs that run in turn, if each had a compute unit to itself.
    serial_us: Floats
    waiting_us: Floats
    spill_us: Floats


def cost_of(d: Demand, hardware: Hardware, c: Constants = Constants()) -> Cost:  # noqa: B008
    limits, speeds = hardware.limits, hardware.speeds
    assert speeds
    units, simds, mhz = limits.compute_units, limits.simds_per_cu, speeds.clock_mhz
    spills = _excess(d.wanted_registers, d, c)
    spills = spills + _excess(d.loop_registers, d, c) * d.trips * c.loop_spill
    spilled = spills * c.spill
    slots = d.instructions + d.shuffles * 2 + d.memory_instructions * c.memory_instruction + spilled
    # A SIMD takes this many cycles for a warp's instruction. Special functions take eight times it.
    issue_cycles = max(2 * limits.warp_size * simds / speeds.vector_flops_per_cycle, 1)
    thread = np.maximum(slots, 8 * d.special) * issue_cycles

    # A compute unit's cycles for one program, in each of its parts.
    matrix = (
        d.group_cycles / c.group_share + d.warp_cycles / c.warp_share
    ) / speeds.sustained_share
    issue = thread * d.warps / simds
    spill_bytes = spilled * d.warps * limits.warp_size
    shared = (d.shared_traffic + spill_bytes) / (c.shared_share * speeds.shared_bytes_per_cycle)
    shared = shared + d.lines * c.line
    moved = (
        d.loaded_bytes + d.stored_bytes + d.atomic_bytes * c.atomic + d.partial_bytes * c.partial
    )
    moved = moved + spills * 4 * d.warps * limits.warp_size * c.spill_traffic
    port = moved / speeds.load_bytes_per_cycle
    dispatch = c.dispatch + c.warp_dispatch * d.warps

    # One program by itself: its own work, which a pipeline overlaps with its loads, and its waits.
    # A tile arrives with its last line, so a few misses count for more than their share.
    missing = np.sqrt(np.minimum(d.read_bytes / (d.loaded_bytes * d.programs + 1), 1))
    hit_ns, miss_ns = c.hit_wait * speeds.l2_latency_ns, c.wait * speeds.dram_latency_ns
    latency = (hit_ns + missing * (miss_ns - hit_ns)) * mhz / 1e3
    ahead = d.prefetched_bytes / speeds.load_bytes_per_cycle
    busy = _norm(c.overlap, matrix * np.maximum(simds / d.warps, 1), shared)
    busy = busy + np.maximum(issue, thread * c.instruction) + d.shuffles * c.shuffle
    busy = busy + d.barriers * c.barrier * np.sqrt(d.warps / 4)
    busy = busy + d.group_dots * c.group_dot + d.warp_dots * c.warp_dot + spills * c.spill_wait
    waiting = d.waits * latency + c.start
    fetching = ahead + d.hidden_waits * latency + busy * d.blocking * c.blocking
    alone = _norm(c.overlap, busy, fetching) + waiting + port - ahead

    # The fullest compute unit's programs, and how many of them run in turn.
    each = d.programs / units
    each = np.maximum(each + c.tail * (np.ceil(each) - each), 1)
    waves = each / d.resident
    waves = np.maximum(waves + c.tail * (np.ceil(waves - 1e-6) - waves), d.imbalance)
    cache = np.maximum(
        port * each, moved * d.programs * mhz / (c.l2_share * speeds.l2_gb_per_s * 1e3)
    )
    dram = _dram_bytes(d, hardware, c) * mhz / (c.dram_share * speeds.dram_gb_per_s * 1e3)
    dram = dram * (1 + c.narrow * d.narrowness)
    parts = (matrix * each, issue * each, shared * each, cache, dram, dispatch * each)
    units_busy = _norm(c.unit_overlap, matrix * each, issue * each, shared * each, cache)
    computing = _norm(c.program_overlap, units_busy, dispatch * each, alone * waves)
    total = _norm(c.dram_overlap, computing, dram)
    spilling = spills * c.spill_wait * waves
    rest = (*parts, alone * waves, waiting * waves, spilling)
    return Cost(speeds.launch_us + total / mhz, *(cycles / mhz for cycles in rest))


def _excess(wanted: Floats, d: Demand, c: Constants) -> Floats:
    """The estimate of registers is rough, so one near the limit may spill too."""
    doubt = c.register_doubt * d.most_registers
    excess = np.logaddexp(0, (wanted - d.most_registers) / doubt) * doubt
    return excess * (1 + c.collapse * np.square(excess / d.most_registers))


def _dram_bytes(d: Demand, hardware: Hardware, c: Constants) -> Floats:
    """Bytes that are read again miss if the programs that run together overflow the cache."""
    limits = hardware.limits
    room = limits.l2_bytes + limits.llc_bytes
    together = np.minimum(d.resident * limits.compute_units / np.maximum(d.programs, 1), 1)
    crowding = np.square((d.read_bytes + d.written_bytes) * together / (c.cache_share * room))
    missed = (d.revisited_bytes + c.miss * d.repeated_bytes) * crowding / (1 + crowding)
    missed = missed + d.evicted_bytes * d.read_bytes / (d.read_bytes + c.cache_share * room)
    # The last writes are still in the cache when the kernel ends.
    return d.read_bytes + missed + np.maximum(d.written_bytes - c.dirty_share * room, 0)


def _norm(order: float, *parts: Floats) -> Floats:
    return sum(np.power(part, order) for part in parts) ** (1 / order)
