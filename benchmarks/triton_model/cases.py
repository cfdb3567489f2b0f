"""Timed launches, with what the model reads of each config: from libraries, and from data/."""

import csv
import gzip
import math
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton

from benchmarks import other_kernels
from benchmarks.triton_model import table
from tilecast import Gemm, load_hardware
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.kernels.grouped.launches import most_tile_rows
from tilecast.kernels.grouped.problem import GroupedGemm
from tilecast.kernels.grouped.routed import TritonGrouped
from tilecast.predictor.triton.launch import LaunchReader

DATA = Path(__file__).parents[2] / "data"
TABLE = DATA / "triton_h100.jsonl.gz"
H100 = load_hardware("h100")
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "i32": torch.int32}


class Case(NamedTuple):
    """One call of a kernel. The lists have an entry for each config."""

    # A library, or for one of this project's kernels, the kernel. One is left out at a time.
    group: str
    kernel: str
    label: str
    knobs: list
    # None for a config that the model cannot read.
    demands: list
    # Infinite for a config that failed.
    times_us: list
    # Those of the compiler's `shared_bytes`, `registers` and `spills` that were recorded.
    compiled: list


def library_cases(path):
    for launch in table.read(path):
        reader = LaunchReader(table.function_of(launch), H100)
        arguments, configs = table.Arguments(launch, "meta"), launch["configs"]
        yield Case(
            launch["library"],
            launch["kernel"],
            f"{launch['operator']} {launch['sizes']}",
            [each["knobs"] for each in configs],
            [_demand(reader, arguments.of(each), each["grid"]) for each in configs],
            [statistics.median(each.get("times_us", [math.inf])) for each in configs],
            [{n: c[n] for n in ("shared_bytes", "registers", "spills") if n in c} for c in configs],
        )


def _demand(reader, arguments, grid):
    try:
        return reader.demand(arguments, grid)
    except triton.CompilationError:
        return None


def own_cases(count):
    """Yields `count` problems of each of four kernels."""
    for name, kernel in other_kernels.KERNELS.items():
        rows = _problems(name, count, list(kernel.configs[0]), lambda row: True)
        yield from (_case(name, *each, _other_launches(name, each[0])) for each in rows)
    family = TritonTiled()
    for each in _problems("live", count, family.knobs, _is_plain_gemm):
        sizes = {name: each[0][name] for name in ("m", "n", "k", "dtype", "layout", "batch")}
        yield _case("gemm", *each, _family_launches(family, Gemm(**sizes)))
    family = TritonGrouped()
    for each in _problems("grouped", count, family.knobs, _is_plain_routing):
        names = ("tokens", "n", "k", "experts", "top_k", "dtype", "product")
        problem = GroupedGemm(**{name: each[0][name] for name in names})
        yield _case("grouped", *each, _family_launches(family, problem))


def _is_plain_gemm(row):
    """A split of K is two kernels. And Triton knows only of a multiple of 16, or of nothing."""
    sides = (row["n"], row["k"], row["m"] if row["layout"][0] == "T" else 1)
    return row["split_k"] == 1 and all(side % 16 == 0 or side % 2 for side in sides)


def _is_plain_routing(row):
    is_uniform = row["skew"] == "0.0" and not row["counts"]
    is_whole = row["local_experts"] == row["experts"] and row["kernel"] == "triton_grouped"
    return is_uniform and is_whole and row["dtype"] == "bf16"


def _problems(name, count, knobs, keep):
    """Returns evenly spaced problems of a table, each with its configs and their times."""
    found = defaultdict(list)
    with gzip.open(DATA / f"{name}_h100.csv.gz", "rt") as file:
        for text in csv.DictReader(file):
            row = {column: int(cell) if cell.isdigit() else cell for column, cell in text.items()}
            if keep(row):
                sizes = list(row.items())[: list(row).index(next(iter(knobs)))]
                timed = {knob: row[knob] for knob in knobs}, float(row["time_us"] or math.inf)
                found[tuple(sizes)].append(timed)
    every = [(dict(sizes), timed) for sizes, timed in found.items() if len(timed) > 5]
    return every[:: max(len(every) // count, 1)][:count]


def _case(name, sizes, timed, launch):
    readers, demands = {}, []
    for knobs, _ in timed:
        function, arguments, grid = launch(knobs)
        reader = readers.get(function) or readers.setdefault(function, LaunchReader(function, H100))
        demands.append(_demand(reader, arguments, grid))
    knobs, times_us = map(list, zip(*timed, strict=True))
    return Case(name, name, str(sizes), knobs, demands, times_us, [{}] * len(timed))


def _other_launches(name, sizes):
    case = other_kernels.KERNELS[name]("meta", torch.bfloat16, **sizes)

    def launch(knobs):
        seen = []

        def run(function, *args, grid, warmup, **keywords):
            seen.extend(
                (function, dict(zip(function.arg_names, args, strict=False)) | keywords, grid)
            )

        with mock.patch.object(triton.JITFunction, "run", run):
            case.launch(**knobs)
        return seen

    return launch


def _family_launches(family, problem):
    @cache
    def tensor(name, kind):
        shape = problem.operands[name].shape if name in problem.operands else (1,)
        return torch.empty(shape, dtype=_TYPES[kind[1:]], device="meta")

    routing = cache(lambda height: _routing(problem, height))

    def launch(knobs):
        kernel, grid, values, _ = family.launches(knobs, problem, H100)[-1]
        arguments = dict(kernel.constants, num_warps=kernel.num_warps, num_stages=kernel.num_stages)
        for (name, kind, _), value in zip(kernel.parameters, values, strict=True):
            arguments[name] = tensor(value, kind) if kind.startswith("*") else value
        if "owners" in arguments:
            arguments |= routing(knobs["block_m"])
        plain = tuple(each.name for each in kernel.parameters if each.multiple_of == 1)
        return _function(kernel.module, kernel.function, plain), arguments, grid

    return launch


@cache
def _function(module, name, plain):
    """Returns the kernel, set to be specialised as tilecast compiles it."""
    source = getattr(table.load(f"tilecast.kernels.sources.{module}"), name)
    return triton.jit(source.fn, do_not_specialize=plain)


def _routing(problem, height):
    """Returns the sorted pairs of a uniform routing. The table does not keep the timed one."""
    draws = np.random.default_rng(0).random((problem.tokens, problem.experts))
    experts = draws.argsort(axis=1)[:, : problem.top_k].ravel()
    tiles = most_tile_rows(problem, height)
    order, owners, used = np.full(tiles * height, problem.pairs), np.zeros(tiles), 0
    for expert in np.unique(experts):
        pairs = np.flatnonzero(experts == expert)
        order[used * height :][: len(pairs)] = pairs
        owners[used:], used = expert, used + -(-len(pairs) // height)
    tables = {"order": order, "owners": owners, "used": [used * height]}
    return {name: torch.tensor(each, dtype=torch.int32) for name, each in tables.items()}
