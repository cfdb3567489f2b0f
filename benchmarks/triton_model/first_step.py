"""Replays the delta rule's first step and its background searches, on the table's times.

    python -m benchmarks.triton_model.first_step [TABLE.jsonl.gz] [--correction FILE.npz]

It prints the CPU time of the model beside that of compiling its picks from an empty cache, and then
how near the searches come to a full one. It needs fla-core, and no GPU.
"""

import argparse
import gc
import math
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import triton_key

from benchmarks.triton_model import table
from benchmarks.triton_model.capture import run_operator
from benchmarks.triton_model.cases import H100, TABLE
from benchmarks.triton_model.operators import BATCHES, delta_rule
from benchmarks.triton_model.stand_in import pretend_h100
from tilecast.integrations.triton.call import DecoratedKernel, KernelCall
from tilecast.integrations.triton.history import History
from tilecast.integrations.triton.kernel_model import CallModel, launch_arguments
from tilecast.integrations.triton.planner import NewKey, Planner
from tilecast.kernels.trial import Status, Trial
from tilecast.predictor.triton import correction
from tilecast.store.entries import Conditions
from tilecast.store.folder import Store

# The first is the step of `benchmarks.takeover`, which does not normalise inside the operator.
SIZES = [
    {"batch": batch, "length": length, "heads": heads, "width": width}
    for heads, width in ((16, 128), (8, 64))
    for batch, length in BATCHES
]
_OPTIONS = SimpleNamespace(gemm=None, budget=None, do_bench=None, check=True)


def new_keys(sizes):
    """Returns the first call of each kernel, with how often the step launches it."""
    keys, launches = {}, Counter()

    def record(tuner, *args, **keywords):
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        call = KernelCall(DecoratedKernel(tuner.fn), tuner.nargs, keywords)
        configs = call.kernel.candidates(tuner.prune_configs(keywords))
        model = CallModel(call, H100, configs)
        points = call.problem(tuner.keys), call.work(tuner.keys, tuner.configs[0])
        keys.setdefault(
            tuner, NewKey(call, *points, configs, "", lambda: [*configs], lambda: model)
        )
        launches[tuner] += 1

    with (
        mock.patch.object(Autotuner, "run", record),
        mock.patch.object(triton.JITFunction, "run", lambda *_, **__: None),
    ):
        run_operator(lambda new, *_: delta_rule(new, **sizes), "meta", None, None)
    return [(key, launches[t]) for t, key in keys.items() if "l2norm" not in key.call.kernel.name]


def planner_of(key):
    history = History(Store(None), (), key.call.kernel.name, Conditions("", 0, "", "", ""))
    return Planner(history, _OPTIONS, SimpleNamespace(is_real=True, hardware=H100))


def first_call_costs(keys):
    model_s = compile_s = 0.0
    for key, _ in keys:
        # Triton hashes the source whoever tunes.
        assert key.call.kernel.version
        started = time.process_time()
        key.model().may_write_anywhere(next(iter(key.configs)))
        pick = planner_of(key).pick(key)
        model_s += (picked := time.process_time()) - started
        # The assembler is another process.
        children_s = sum(os.times()[2:4])
        arguments = launch_arguments(key.call, key.configs[pick])
        table.jit_function(key.call.kernel.fn).run(grid=(1,), warmup=True, **arguments)
        compile_s += time.process_time() - picked + sum(os.times()[2:4]) - children_s
    return model_s, compile_s


def times_of(key, launches, sizes):
    """A kernel that the step launches twice has the same key both times."""
    name = key.call.kernel.name.rpartition(".")[2]
    found = (each for each in launches if each["kernel"] == name and each["sizes"] == sizes)
    rows = next(each for each in found if each["operator"] == "delta_rule")["configs"]
    return {
        candidate: statistics.median(row.get("times_us", [math.inf]))
        for candidate, config in key.configs.items()
        for row in rows
        if row["knobs"] == config.all_kwargs()
    }


def searched(key, times_us):
    """Returns the first pick, and every config that the background search compiles."""
    planner, configs, trials = planner_of(key), [*key.configs], {}
    pick = planner.pick(key)
    strategy = planner.strategy(key, configs, planner.predicted_us(key, configs), (), True)
    while batch := strategy.ask():
        for each in batch.candidates:
            works = math.isfinite(times_us[each])
            outcome = (Status.TIMED, times_us[each]) if works else (Status.RUN_FAILED,)
            trials[each] = Trial(each, *outcome)
        strategy.tell(trials)
    return pick, {pick, *trials}


def replay(sizes, launches):
    totals = Counter()
    for key, count in new_keys(sizes):
        pick, tried = searched(key, times_us := times_of(key, launches, sizes))
        totals.update(first=count * times_us[pick], full=count * min(times_us.values()))
        totals.update(settled=count * min(map(times_us.get, tried)))
        totals.update(compiled=len(tried), offered=len(key.configs))
    print(
        "x".join(map(str, sizes.values())).ljust(16),
        f"first picks {totals['full'] / totals['first']:.3f},",
        f"settled {totals['full'] / totals['settled']:.3f},",
        f"with {totals['compiled']} of {totals['offered']} binaries",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default=TABLE)
    parser.add_argument("--correction", type=Path, default=correction.SHIPPED_FILE)
    options = parser.parse_args()
    correction.SHIPPED_FILE = options.correction
    pretend_h100()
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        keys = new_keys(SIZES[0])
        triton_key()
        # One collection of PyTorch's objects takes as long as a compile, and falls on either side.
        gc.freeze()
        model_s, compile_s = first_call_costs(keys)
        print(f"model {model_s:.2f} s, compiles {compile_s:.2f} s: {model_s / compile_s:.2f}")
        launches = table.read(options.table)
        for sizes in SIZES:
            replay(sizes, launches)


if __name__ == "__main__":
    main()
