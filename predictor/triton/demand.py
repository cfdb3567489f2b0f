"""What one config asks of each part of a GPU."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tilecast.hardware_models.hardware import Hardware, Speeds
from tilecast.predictor.network import Floats
from tilecast.predictor.triton.dataflow import (
    factors,
    is_loaded,
    load_turns,
    origin,
    product_layouts,
)
from tilecast.predictor.triton.ir import Module
from tilecast.predictor.triton.lowering import (
    Options,
    instructions,
    is_prefetched,
    stages_of,
    uses_warp_groups,
    warp_tile,
)
from tilecast.predictor.triton.resources import resources_of
from tilecast.predictor.triton.shared_memory import converted_by, staged_factors
from tilecast.predictor.triton.work import Access, Dot, Reduction, Section, Work

# Memory moves in sectors, and the first cache looks up one line at a time.
_SECTOR, _LINE = 32, 128
# Shared memory serves this many words at once, if each lies in another bank.
_BANKS = 32


class Demand(NamedTuple):
    """The first fields describe the launch, and the rest one program. Each may be an array."""

    programs: Floats
    warps: Floats
    stages: Floats
    resident: Floats
    shared_bytes: Floats
    most_registers: Floats
    wanted_registers: Floats
    loop_registers: Floats
    # The bytes that the launch reads and writes at least once. Then those that it reads again: in
    # other programs, and in a later pass of the same program. Of those, the ones that it marks to
    # be evicted first are counted apart.
    read_bytes: Floats
    written_bytes: Floats
    repeated_bytes: Floats
    revisited_bytes: Floats
    evicted_bytes: Floats
    # How short the rows of those first reads and writes are, from 0 to 1 for half a line or less.
    narrowness: Floats
    # The longest program's work over the average one's.
    imbalance: Floats
    # A program's trips through all its loops.
    trips: Floats
    # A compute unit's cycles in products by warp groups, and by single warps.
    group_cycles: Floats = 0.0
    warp_cycles: Floats = 0.0
    group_dots: Floats = 0.0
    warp_dots: Floats = 0.0
    # For one thread.
    instructions: Floats = 0.0
    special: Floats = 0.0
    shuffles: Floats = 0.0
    memory_instructions: Floats = 0.0
    barriers: Floats = 0.0
    shared_traffic: Floats = 0.0
    loaded_bytes: Floats = 0.0
    stored_bytes: Floats = 0.0
    atomic_bytes: Floats = 0.0
    # Those of the sectors that its instructions write only a part of.
    partial_bytes: Floats = 0.0
    prefetched_bytes: Floats = 0.0
    lines: Floats = 0.0
    # How many times it waits for memory with nothing else to do, and with a pipeline to hide it.
    waits: Floats = 0.0
    hidden_waits: Floats = 0.0
    # The share of its work that a pipeline's loads must wait for, since their buffer is in use.
    blocking: Floats = 0.0


def demand_of(module: Module, work: Work, options: Options, hardware: Hardware) -> Demand:
    resources, total = resources_of(module, work, options, hardware), defaultdict[str, float](float)
    lengths: Floats = 0.0
    for section in work.sections:
        tally = _Tally(module, section, options, hardware).counts
        for name, count in tally.items():
            total[name] += count
        weight = tally["instructions"] + tally["group_cycles"] + tally["warp_cycles"] + 1
        lengths = lengths + weight * section.runs / section.runs.mean()
        if tally["hidden_waits"]:
            total["blocking"] += weight / (stages_of(section, options) - 1)
    total["blocking"] /= float(lengths.mean())
    return Demand(
        work.programs,
        options.warps,
        max(stages_of(each, options) for each in work.sections),
        resources.resident,
        resources.shared_bytes,
        resources.most_registers,
        resources.wanted_registers,
        resources.loop_registers,
        *_traffic(work),
        imbalance=float(lengths.max() / lengths.mean()),
        trips=sum(float(each.runs.mean()) for each in work.sections[1:]),
        **total,
    )


def _moved_bytes(access: Access) -> float:
    """Returns the bytes of the sectors that one program touches, in all of the access's runs."""
    waste = math.ceil(access.run_bytes / _SECTOR) * _SECTOR / access.run_bytes
    return access.times * access.tile_bytes * access.share * access.distinct * waste


def _traffic(work: Work) -> tuple[int, int, int, int, int, float]:
    """Returns the fields of a `Demand` that count the launch's bytes."""
    asked: dict[tuple[int | None, bool], Counter[Section]] = defaultdict(Counter)
    rows: dict[tuple[int | None, bool], float] = {}
    for section in work.sections:
        for access in section.accesses:
            moved = round(_moved_bytes(access) * work.programs)
            asked[key := (access.parameter, access.kind == "load")][section] += moved
            rows[key] = max(rows.get(key, _LINE / 2), access.run_bytes)
    marked = {
        access.parameter
        for section in work.sections
        for access in section.accesses
        if "evict_first" in access.operation.text
    }
    read = written = shared = revisited = evicted = 0
    narrow = 0.0
    for (parameter, is_load), counts in asked.items():
        total, one_pass = counts.total(), max(counts.values())
        once = total if parameter is None else min(total, work.extents.get(parameter, total))
        read, written = read + once * is_load, written + once * (not is_load)
        narrow += once * _LINE / 2 / rows[parameter, is_load]
        again = (total - once) * is_load
        # If one pass reads each byte about once, the others are the same program's.
        if one_pass >= 1.5 * once:
            shared += again
        elif parameter in marked:
            evicted += again
        else:
            revisited += again
    return read, written, shared, revisited, evicted, narrow / (read + written or 1)


class _Tally:
    """Sums one section's share of the fields of a `Demand`."""

    def __init__(
        self, module: Module, section: Section, options: Options, hardware: Hardware
    ) -> None:
        self._module = module
        self._section, self._options, self._hardware = section, options, hardware
        self._threads = threads = options.warps * hardware.limits.warp_size
        self.counts = counts = defaultdict[str, float](float)
        for name, tiles in (("instructions", section.arithmetic), ("special", section.special)):
            counts[name] = sum(count * max(size / threads, 1) for size, count in tiles.items())
        for access in section.accesses:
            self._access(access)
        for dot in section.dots:
            assert hardware.speeds
            self._dot(dot, hardware.speeds)
        for reduction in section.reductions:
            self._reduction(reduction)
        self._waits()

    def _access(self, access: Access) -> None:
        counts, moved = self.counts, _moved_bytes(access)
        # If a thread's neighbouring elements take several instructions, each touches every sector.
        held = min(access.thread_bytes, access.tile_bytes / self._threads)
        passes = max(held / access.vector_bytes, 1)
        kind = {"load": "loaded", "store": "stored"}.get(access.kind, "atomic")
        counts[kind + "_bytes"] += moved
        counts["partial_bytes"] += moved * passes * (access.kind != "load" and passes > 1)
        counts["memory_instructions"] += access.times * instructions(access, self._threads)
        if not access.is_bulk:
            span = min(
                access.run_bytes, max(held, access.tile.bits / 8) * self._hardware.limits.warp_size
            )
            counts["lines"] += passes * moved / min(max(span, _SECTOR), _LINE)
        if is_prefetched(access, self._section, self._options):
            counts["prefetched_bytes"] += moved
            # The pipeline issues copies beyond the loop's end, which are masked off.
            idle = self._section.entries * (stages_of(self._section, self._options) - 1)
            counts["memory_instructions"] += idle * instructions(access, self._threads)
            counts["shared_traffic"] += idle * access.tile_bytes
        # A product's sums are spread over threads otherwise than memory wants them.
        elif converted_by(self._module, access):
            counts["shared_traffic"] += 2 * access.times * access.tile_bytes
            counts["barriers"] += 2 * access.times

    def _waits(self) -> None:
        section, options = self._section, self._options
        loads = [each for each in section.accesses if each.kind == "load"]
        ahead = [each for each in loads if is_prefetched(each, section, options)]
        # Loads that do not depend on each other are in flight together.
        rounds: dict[int, float] = defaultdict(float)
        for load in (each for each in loads if each not in ahead):
            turn = load_turns(self._module)[load.operation]
            rounds[turn] = max(rounds[turn], load.times)
        self.counts["waits"] = sum(rounds.values())
        if ahead:
            runs = max(each.times for each in ahead)
            self.counts["waits"] += section.entries
            self.counts["hidden_waits"] = runs / (stages_of(section, options) - 1)
            self.counts["barriers"] += runs

    def _dot(self, dot: Dot, speeds: Speeds) -> None:
        counts, warps, width = self.counts, self._options.warps, dot.bits / 8
        rate, times = speeds.matrix_flops_per_cycle(dot.dtype), dot.times * dot.passes
        a, _ = factors(dot.operation)
        rows, columns = warp_tile(dot, self._section, self._options, self._hardware)
        area, read = warps * rows * columns, warps * (rows + columns)
        if is_grouped := uses_warp_groups(dot, self._options, self._hardware):
            read = area / self._hardware.limits.warp_group_rows + is_loaded(a) * warps * rows
        flops = 2 * max(area, dot.batch * dot.m * dot.n) * dot.k * times
        if rate:
            counts["group_cycles" if is_grouped else "warp_cycles"] += flops / rate
        else:
            counts["instructions"] += (
                2 * dot.batch * dot.m * dot.n * dot.k * times / self._threads / 2
            )
        counts["group_dots" if is_grouped else "warp_dots"] += times
        # A factor that is computed is first written there. Loads are counted by their lines.
        staged = staged_factors(self._module, self._section, dot.operation)
        computed = sum(origin(each).type.size for each in staged if not is_loaded(each))
        counts["shared_traffic"] += (read * dot.k + computed) * width * times
        if computed or stages_of(self._section, self._options) < 2:
            counts["barriers"] += dot.times

    def _reduction(self, reduction: Reduction) -> None:
        """Threads lie along the last axis first, so other axes are reduced across warps sooner."""
        tile, lanes = reduction.tile, self._hardware.limits.warp_size
        length, inner = tile.shape[reduction.axis], math.prod(tile.shape[reduction.axis + 1 :])
        has_dots = bool(product_layouts(self._module))
        alike = (each for each in self._section.accesses if each.tile.shape == tile.shape)
        neighbours = max((8 * each.thread_bytes / each.tile.bits for each in alike), default=4)
        each = min(max(tile.size / self._threads, 1), neighbours)
        inside, through = max(inner / each, 1), max(inner * length / each, 1)
        in_warp = max(min(through, lanes) / min(inside, lanes), 1)
        warps = max(min(through, self._threads) / min(inside, self._threads) / in_warp, 1)
        if has_dots and len(tile.shape) > 1 and inner == 1:
            in_warp, warps = 4, max(self._options.warps * 16 * length / tile.size, 1)
        results = max(tile.size / length * in_warp * warps / self._threads, 1)
        steps = math.log2(in_warp * warps) * (2 if reduction.is_scan else 1)
        self.counts["shuffles"] += reduction.times * results * steps
        if warps == 1:
            return
        self.counts["barriers"] += reduction.times * 2
        # Warps swap their sums through shared memory, where those of one column lie together. So
        # neighbouring threads are far apart there, and meet in the same banks.
        apart = 1 if has_dots or inner == 1 or reduction.is_scan else min(each * warps, _BANKS)
        words = reduction.times * 2 * results * self._threads * max(apart / in_warp, 1)
        self.counts["shared_traffic"] += 4 * words
