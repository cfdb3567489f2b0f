"""`backend="tilecast"` against Inductor's own modes, on Hugging Face architectures. Needs a GPU.

python -m benchmarks.compile_speed OUT.jsonl [--workloads decode,...] [--compilers default,...]
                                             [--limit-s 120] [--dry-run]

Each compiler has a process of its own, with empty caches. They compile one at a time, and are then
timed in turns. All run in CUDA graphs, queued behind a pause so that the host's time stays out. The
compile time is that of the first three steps, which end with the graph captured. Each workload's
rows are appended as it ends, and the summary is of the whole file. --dry-run uses tiny models on
the CPU, where the times mean nothing.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil

# The backend, Inductor's mode, and tilecast's.
COMPILERS = {
    "default": ("inductor", "reduce-overhead", None),
    "tilecast": ("tilecast", "reduce-overhead", "predict"),
    "max-autotune": ("inductor", "max-autotune", None),
    "tilecast-tuned": ("tilecast", "reduce-overhead", "guided"),
    "tilecast-max-autotune": ("tilecast", "max-autotune", "predict"),
}
RIVALS = ("default", "max-autotune")
FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TILECAST_CACHE", "TILECAST_STORE")
ROUNDS, STEPS, PAUSE_CYCLES = 11, 10, 40_000_000


class Runner:
    """One compiler's copy of one workload, in its own process."""

    def __init__(self, workload, compiler, is_dry):
        import torch

        from benchmarks.compile_models import build

        backend, mode, self.policy = COMPILERS[compiler]
        if self.policy:
            import tilecast.torch

            # On the CPU no gain is ever predicted, and the dry run would rewrite nothing.
            tilecast.torch.configure(self.policy, always=is_dry)
        self.torch, self.trains, self.is_dry = torch, workload == "train", is_dry
        device = "cpu" if is_dry else "cuda"
        self.build = lambda dtype: build(workload, device, dtype, is_dry)
        self.model, self.call = self.build(torch.float32 if is_dry else torch.bfloat16)
        self.compiled = torch.compile(
            self.model, backend=backend, mode=mode, dynamic=False, fullgraph=True
        )
        self.gradient = torch.randn_like(next(iter(self.call.values())), dtype=torch.bfloat16)

    def step(self, run, model, call):
        """Returns the output, or in training the gradients."""
        self.torch.compiler.cudagraph_mark_step_begin()
        with self.torch.set_grad_enabled(self.trains):
            output = run(**call, return_dict=False)[0]
        if not self.trains:
            return [output]
        weights = model.layers.parameters()
        return self.torch.autograd.grad(output, list(weights), self.gradient.to(output))

    def steps(self, count):
        for _ in range(count):
            self.step(self.compiled, self.model, self.call)

    def ready(self):
        if not self.is_dry:
            self.torch.cuda.synchronize()

    def compile_s(self):
        began = time.perf_counter()
        self.steps(3)
        self.ready()
        return time.perf_counter() - began

    def step_us(self):
        cuda = self.torch.cuda
        if self.is_dry:
            return self.compile_s() * 1e6 / 3
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        cuda._sleep(PAUSE_CYCLES)
        self.steps(2)
        start.record()
        self.steps(STEPS)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / STEPS

    def details(self):
        """The error against float64, what ran on what, and the kernels that took longest."""
        torch = self.torch
        from torch._dynamo.utils import counters

        def flat(*arguments):
            return torch.cat([each.double().flatten() for each in self.step(*arguments)])

        got = flat(self.compiled, self.model, self.call)
        model, call = self.build(torch.float64)
        exact = flat(model, model, call)
        found = {"error": ((got - exact).norm() / exact.norm()).item()}
        found["graphs_skipped"] = counters["inductor"]["cudagraph_skips"]
        if self.policy:
            import tilecast.torch

            found["report"] = str(tilecast.torch.report()).splitlines()
        return found

    def kernels(self):
        with self.torch.profiler.profile() as profile:
            self.steps(1)
            self.ready()
        events = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
        return [(x.key[:70], x.count, round(x.self_device_time_total, 1)) for x in events[:20]]


def serve(pipe, folder, *arguments):
    os.environ.update({name: os.path.join(folder, name) for name in FOLDERS})
    runner = Runner(*arguments)
    while method := pipe.recv():
        pipe.send(getattr(runner, method)())


class Worker:
    def __init__(self, folder, *arguments):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=serve, args=(theirs, folder, *arguments))
        self.process.start()
        theirs.close()

    def ask(self, method, limit_s):
        """Returns None if the process has failed or is too slow, and then ends it."""
        with suppress(EOFError, OSError):
            self.pipe.send(method)
            if self.pipe.poll(limit_s):
                return self.pipe.recv()
            self.end()
        return None

    def end(self):
        if self.process.is_alive():
            own = psutil.Process(self.process.pid)
            for each in [*own.children(recursive=True), own]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.join()


def measure(workload, workers, limit_s):
    rows = {name: {"workload": workload, "compiler": name} for name in workers}
    for name, worker in workers.items():
        rows[name]["compile_s"] = worker.ask("compile_s", limit_s)
        print(json.dumps(rows[name]), flush=True)
    times = {name: [] for name in workers if rows[name]["compile_s"]}
    for turn in range(ROUNDS):
        for name in list(times)[:: 1 if turn % 2 else -1]:
            times[name] += filter(None, [workers[name].ask("step_us", 20)])
    for name, each in times.items():
        rows[name] |= {"us": statistics.median(each), "times_us": each} if each else {}
        rows[name] |= workers[name].ask("details", 30) or {}
        if name in ("default", "tilecast"):
            rows[name]["kernels"] = workers[name].ask("kernels", 20)
    for worker in workers.values():
        worker.end()
    return list(rows.values())


def summarise(rows):
    from tabulate import tabulate

    latest = {(row["workload"], row["compiler"]): row for row in rows}
    table, speeds = [], {}
    for (workload, compiler), row in latest.items():
        rivals = [latest.get((workload, name), {}) for name in RIVALS]
        timed = [each["us"] for each in rivals if "us" in each]
        speed = min(timed) / row["us"] if timed and "us" in row else None
        longest = rivals[1].get("compile_s")
        share = row["compile_s"] / longest if longest and row["compile_s"] else None
        figures = (row.get("us"), speed, row["compile_s"], share, row.get("error"))
        table.append([workload, compiler, *figures, len(timed), row.get("graphs_skipped")])
        if speed and compiler not in RIVALS:
            speeds.setdefault(compiler, []).append(speed)
    heads = ("us", "over the best rival", "compile s", "of max-autotune's", "error", "rivals")
    print(tabulate(table, ["workload", "compiler", *heads, "graphs skipped"], floatfmt=".4g"))
    for compiler, each in speeds.items():
        mean = statistics.geometric_mean(each)
        print(f"{compiler}: mean {mean:.3f}, least {min(each):.3f}, over {len(each)} workloads")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--workloads", default="decode,prefill,encoder,train")
    parser.add_argument("--compilers", default="default,tilecast,max-autotune")
    parser.add_argument("--limit-s", type=float, default=120, help="for each compile")
    parser.add_argument("--dry-run", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as top, ExitStack() as ending:
        # All start together, so that their imports overlap and time nothing.
        teams = {
            workload: {
                name: Worker(f"{top}/{workload}-{name}", workload, name, given.dry_run)
                for name in given.compilers.split(",")
            }
            for workload in filter(None, given.workloads.split(","))
        }
        for worker in (each for team in teams.values() for each in team.values()):
            ending.callback(worker.end)
            worker.ask("ready", given.limit_s)
        for workload, workers in teams.items():
            rows = measure(workload, workers, given.limit_s)
            with open(given.out, "a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    with open(given.out) as file:
        summarise(map(json.loads, file))


if __name__ == "__main__":
    main()
