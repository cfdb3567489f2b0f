"""Replays first calls and background searches on the table's times.

    python -m benchmarks.triton_model.replay [TABLE.jsonl.gz] [--correction FILE.npz]

For the delta rule's step, it prints the CPU time of the model beside that of compiling its picks
from an empty cache. Then it prints how near the searches come to a full one: on that step, and on
every launch of each library. It needs the table's libraries, and no GPU.
"""

import argparse
import gc
import json
import math
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import triton_key

from benchmarks.triton_model import table
from benchmarks.triton_model.cases import H100, TABLE
from benchmarks.triton_model.stand_in import pretend_h100
from tilecast.integrations.triton.call import DecoratedKernel, KernelCall
from tilecast.integrations.triton.history import History
from tilecast.integrations.triton.kernel_model import CallModel, launch_arguments
from tilecast.integrations.triton.planner import NewKey, Planner
from tilecast.kernels.trial import Status, Trial
from tilecast.predictor.triton import correction
from tilecast.store.entries import Conditions
from tilecast.store.folder import Store

# The step of `benchmarks.takeover`. Its backward pass launches two of its forward kernels again.
STEP = {"batch": 4, "length": 4096, "heads": 16, "width": 128}
_TWICE = ("recompute_w_u_fwd_kernel", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64")
_OPTIONS = SimpleNamespace(gemm=None, budget=None, do_bench=None, check=True)


def is_in_step(launch):
    """That step does not normalise inside the operator."""
    return launch["operator"] == "delta_rule" and "l2norm" not in launch["kernel"]


def new_key(launch):
    """Returns the launch as a call with a new key, and the time of each of its configs."""
    tuner = getattr(table.load(launch["module"]), launch["kernel"])
    while not isinstance(tuner, Autotuner):
        tuner = tuner.fn
    rows = {json.dumps(each["knobs"]): each for each in launch["configs"]}
    knobs = list(launch["configs"][0]["knobs"])

    def row(given):
        return rows.get(json.dumps({name: table.described(given.get(name)) for name in knobs}))

    given = table.Arguments(launch, "meta").of({"arguments": {}})
    keywords = {"grid": lambda arguments: row(arguments)["grid"], "warmup": False}
    call = KernelCall(DecoratedKernel(tuner.fn), given, keywords)
    configs = call.kernel.candidates(each for each in tuner.configs if row(each.all_kwargs()))
    model = CallModel(call, H100, configs)
    points = call.problem(tuner.keys), call.work(tuner.keys, next(iter(configs.values())))
    samples = {c: row(each.all_kwargs()).get("times_us", [math.inf]) for c, each in configs.items()}
    times_us = {config: statistics.median(each) for config, each in samples.items()}
    return NewKey(call, *points, configs, "", lambda: [*configs], lambda: model), times_us


def planner_of(key):
    history = History(Store(None), (), key.call.kernel.name, Conditions("", 0, "", "", ""))
    return Planner(history, _OPTIONS, SimpleNamespace(is_real=True, hardware=H100))


def first_call_costs(keys):
    model_s = compile_s = 0.0
    for key in keys:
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


def replayed(launch):
    """Returns the times of the first pick and of the search's winner, and what it compiled."""
    key, times_us = new_key(launch)
    planner, configs, trials = planner_of(key), [*key.configs], {}
    pick = planner.pick(key)
    strategy = planner.strategy(key, configs, planner.predicted_us(key, configs), (), True)
    while batch := strategy.ask():
        for each in batch.candidates:
            works = math.isfinite(times_us[each])
            outcome = (Status.TIMED, times_us[each]) if works else (Status.RUN_FAILED,)
            trials[each] = Trial(each, *outcome)
        strategy.tell(trials)
    tried = {pick, *trials}
    settled = min(map(times_us.get, tried))
    times = {"first": times_us[pick], "settled": settled, "full": min(times_us.values())}
    return times | {"compiled": len(tried), "offered": len(configs)}


def show_steps(results):
    steps = defaultdict(Counter)
    for launch, found in results:
        if is_in_step(launch):
            step, count = steps[tuple(launch["sizes"].values())], 1 + (launch["kernel"] in _TWICE)
            step.update(found | {n: count * found[n] for n in ("first", "settled", "full")})
    for sizes, step in steps.items():
        print(
            "x".join(map(str, sizes)).ljust(16),
            f"first picks {step['full'] / step['first']:.3f},",
            f"settled {step['full'] / step['settled']:.3f},",
            f"with {step['compiled']} of {step['offered']} binaries",
        )


def show_libraries(results):
    for library in dict.fromkeys(launch["library"] for launch, _ in results):
        shares, totals = defaultdict(list), Counter()
        for launch, found in (each for each in results if each[0]["library"] == library):
            shares[launch["kernel"]].append(found["full"] / found["settled"])
            totals.update(found)
        settled = statistics.geometric_mean(map(statistics.geometric_mean, shares.values()))
        compiled = totals["compiled"] / totals["offered"]
        print(f"{library:<16} settled {settled:.3f}, with {compiled:.0%} of the configs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default=TABLE)
    parser.add_argument("--correction", type=Path, default=correction.SHIPPED_FILE)
    options = parser.parse_args()
    correction.SHIPPED_FILE = options.correction
    pretend_h100()
    launches = table.read(options.table)
    keys = [new_key(each)[0] for each in launches if is_in_step(each) and each["sizes"] == STEP]
    triton_key()
    # One collection of PyTorch's objects takes as long as a compile, and falls on either side.
    gc.freeze()
    with triton.knobs.cache.scope(), tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        model_s, compile_s = first_call_costs(keys)
    print(f"model {model_s:.2f} s, compiles {compile_s:.2f} s: {model_s / compile_s:.2f}")
    results = [(launch, replayed(launch)) for launch in launches]
    show_steps(results)
    show_libraries(results)


if __name__ == "__main__":
    main()
