"""The analytical model of a convolution, as the sum of each candidate's passes.

A `Product` pass is costed by the GEMM model, and a `Stream` pass by its memory traffic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.choice import Choice, features_of
from tilecast.kernels.conv.family import ConvFamily, Offer, Product, Stream
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.dtypes import DTYPES
from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm
from tilecast.kernels.tiling import PARTIAL_SUM_BYTES, Column, Tiling
from tilecast.predictor.analytical import gemm as analytical
from tilecast.predictor.network import Floats
from tilecast.predictor.program import Program


class ConvConstants(NamedTuple):
    """Fitted to an H100's times, and used on every device."""

    # The cost of each later launch as a share of the first's, since it is queued while that runs.
    later_launch_share: float = 0.83
    # The shares of peak DRAM bandwidth and vector FLOPs that a pass without tensor cores reaches.
    dram_share: float = 1.0
    vector_share: float = 0.28
    # The least number of load cycles that one warp's access takes, however narrow it is.
    access_cycles: float = 1.5
    # The blocks that a compute unit needs to saturate memory, and those that it can hold at once.
    saturating_blocks: float = 4.0
    resident_blocks: float = 7.8
    # The cost of starting each contiguous run, as extra bytes loaded and extra bytes from DRAM.
    run_load_bytes: float = 24.0
    run_dram_bytes: float = 16.0
    # How many DRAM latencies each serial step of a block waits for.
    step_latency: float = 1.6
    # A reduction that reads many split-K partials at once waits as long as for this many in turn.
    most_serial_splits: float = 4.4


CONSTANTS = ConvConstants()
_SCHEDULE = ("occupancy", "waves", "tile_fill", "wave_fill")
_STEP_COSTS = ("math_cycles", "stall_cycles", "a_load_cycles", "b_load_cycles")


class ConvTerms(NamedTuple):
    """Microseconds, summed over a candidate's passes.

    From `compute` to `latency` they overlap. `transforms` is the whole of the passes that copy or
    transform data for a product.
    """

    launch: Column
    compute: Column
    loads: Column
    l2: Column
    dram: Column
    latency: Column
    epilogue: Column
    split_k_sum: Column
    transforms: Column


class ConvCost(NamedTuple):
    """An entry for each candidate. A time of 0 means that it has no model."""

    total_us: Column
    terms: ConvTerms
    # The occupancy, waves and fills of each candidate's longest pass.
    schedule: dict[str, Column]

    @classmethod
    def of(cls, table: Any) -> ConvCost:
        """From the rows that `ROWS` names."""
        terms, schedule = table[1 : -len(_SCHEDULE)], table[-len(_SCHEDULE) :]
        return cls(table[0], ConvTerms(*terms), dict(zip(_SCHEDULE, schedule, strict=True)))


ROWS = ("total_us", *ConvTerms._fields, *_SCHEDULE)
_NO_MODEL = np.zeros((len(ROWS), 1), np.float32)
_Rows = dict[str, Column]


def conv_cost(problem: Conv, candidates: Sequence[Candidate], hardware: Hardware) -> ConvCost:
    """Each candidate's predicted time, with the terms behind it."""
    return ConvCost.of(costs_on(hardware).table(offers_of(candidates, problem, hardware)))


def offers_of(candidates: Iterable[Candidate], problem: Conv, hardware: Hardware) -> list[Offer]:
    """The candidates in the same order, with their passes."""
    offers: list[Offer] = []
    for family, run in itertools.groupby(candidates, lambda each: each.family):
        if isinstance(family, ConvFamily):
            offers += family.described([each.values for each in run], problem, hardware)
        else:
            offers += [Offer([Choice(each, features_of(each))]) for each in run]
    return offers


class ConvCosts:
    """The model on one device. All the passes of an offer are one recorded program."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._program = hardware, cache(self._recorded)

    def table(self, offers: Sequence[Offer]) -> Floats:
        """The `ROWS`, with a column for each choice."""
        parts = [self._cost(*each) for each in offers] or [_NO_MODEL[:, :0]]
        return np.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    def _cost(
        self, choices: Sequence[Choice], streams: Sequence[Stream], product: Product | None
    ) -> Floats:
        numbers: tuple[Any, ...] = sum(streams, ())
        if product is None:
            program = self._program(len(streams), None) if streams else None
            return program.run(numbers, None, None) if program else _NO_MODEL
        dtype, tilings = product.gemm.a_type, [each.tiling for each in choices]
        numbers += analytical.whole_sizes(product.gemm, DTYPES[dtype].itemsize) + product[1:]
        return self._program(len(streams), dtype).run(numbers, None, None, tilings)

    def _recorded(self, streams: int, dtype: str | None) -> Program:
        """The cost of so many streams, and of a product if there is a `dtype`."""
        hardware, each = self._hardware, len(Stream._fields)
        own = len(analytical.Sizes._fields) + len(Product._fields[1:])

        def model(*given: Column) -> list[Column]:
            rest = given[streams * each :]
            starts = range(0, streams * each, each)
            passes = [_stream(Stream(*given[at : at + each]), hardware) for at in starts]
            if dtype:
                product = _product(rest[:own], Tiling(*rest[own:]), dtype, hardware)
                return _added_up([*map(_as_transform, passes), product], product, hardware)
            return _added_up(passes, reduce(_longer, passes), hardware)

        return Program(
            model, 1, streams * each + own * bool(dtype), len(Tiling._fields) * bool(dtype)
        )


def costs_on(hardware: Hardware) -> ConvCosts:
    assert hardware.speeds, "there is no model without speeds"
    return _costs(hardware, CONSTANTS, analytical.CONSTANTS)


# This is also keyed by the constants, which fitting changes.
@lru_cache(16)
def _costs(hardware: Hardware, *_: object) -> ConvCosts:
    return ConvCosts(hardware)


def _added_up(passes: Sequence[_Rows], main: _Rows, hardware: Hardware) -> list[Column]:
    """The `ROWS` of all the passes with their launches. The schedule is that of the `main` one."""
    assert hardware.speeds
    rows = main | {
        name: sum(each["repeats"] * each[name] for each in passes if name in each)
        for name in ("total_us", "launches", *ConvTerms._fields)
    }
    later = CONSTANTS.later_launch_share * (rows["launches"] - 1)
    for name in ("total_us", "launch"):
        rows[name] = rows[name] + hardware.speeds.launch_us * (1 + later)
    return [rows.get(name, 0) for name in ROWS]


def _as_transform(stream: _Rows) -> _Rows:
    """Beside a product, a stream counts wholly as `transforms`."""
    kept = {name: stream[name] for name in ("total_us", "launches", "repeats")}
    return kept | {"transforms": stream["total_us"]}


def _longer(first: _Rows, second: _Rows) -> _Rows:
    is_second = second["total_us"] > first["total_us"]
    return {name: np.where(is_second, second[name], first[name]) for name in first}


def _product(numbers: Sequence[Column], tiling: Tiling, dtype: str, hardware: Hardware) -> _Rows:
    """A product's cost without its launch. `numbers` are its `Sizes`, and then its last fields."""
    assert hardware.speeds
    *sizes, repeats, writes_fp32, sums_at_once, a_distinct, b_distinct, padding = numbers
    variant, launch_us = Gemm(1, 1, 1, dtype).variant, hardware.speeds.launch_us
    widening = np.where(writes_fp32, PARTIAL_SUM_BYTES / variant.output_itemsize, 1)
    device = analytical.coefficients(Tiling(1, 1, 1).spread(1), hardware, variant).device
    device = device._replace(written_bytes_per_element=widening * device.written_bytes_per_element)
    padded = {name: padding * getattr(tiling, name) for name in _STEP_COSTS}
    tiling = tiling._replace(store_cycles=tiling.store_cycles * widening, **padded)
    serial = np.minimum(
        tiling.split_k, np.where(sums_at_once, CONSTANTS.most_serial_splits, np.inf)
    )
    model = analytical.unrounded_coefficients(tiling, hardware, variant, serial)
    distinct = (a_distinct, b_distinct)
    cost = analytical.cost(model._replace(device=device), analytical.Sizes(*sizes), distinct)
    rows = cost.terms._asdict() | cost.schedule
    rows["dram"] = np.maximum(rows["dram"], rows["llc"])
    rows |= {"launch": rows["launch"] - launch_us, "total_us": cost.total_us - launch_us}
    return rows | {"launches": 1, "repeats": repeats}


def _stream(stream: Stream, hardware: Hardware) -> _Rows:
    """A stream's cost without its launches."""
    speeds, limits, c = hardware.speeds, hardware.limits, CONSTANTS
    assert speeds
    units = limits.compute_units
    blocks = np.where(stream.blocks, stream.blocks, units * c.resident_blocks)
    unit_blocks = np.ceil(blocks / units)
    wave_fill, waves = blocks / (unit_blocks * units), np.ceil(unit_blocks / c.resident_blocks)
    cycle_us = 1 / (speeds.clock_mhz * units * wave_fill)
    widest = np.minimum(stream.access_bytes, VECTOR_BYTES)
    by_access = c.access_cycles / (widest * limits.warp_size)
    busy = np.minimum(blocks / (units * c.saturating_blocks), 1)
    terms = {
        "compute": stream.flops * cycle_us / (speeds.vector_flops_per_cycle * c.vector_share),
        "loads": stream.accessed_bytes
        * (1 + c.run_load_bytes / stream.run_bytes)
        * cycle_us
        * np.maximum(1 / speeds.load_bytes_per_cycle, by_access),
        "dram": stream.moved_bytes
        * (1 + c.run_dram_bytes / stream.run_bytes)
        / (1e3 * speeds.dram_gb_per_s * c.dram_share * np.sqrt(busy)),
        "latency": waves * stream.serial_steps * c.step_latency * speeds.dram_latency_ns / 1e3,
    }
    return terms | {
        "total_us": analytical.soft_maximum(*(np.maximum(us, 1e-9) for us in terms.values())),
        "launches": stream.launches,
        "repeats": stream.repeats,
        "occupancy": np.minimum(unit_blocks, c.resident_blocks),
        "waves": waves,
        "tile_fill": 1.0,
        "wave_fill": wave_fill,
    }
