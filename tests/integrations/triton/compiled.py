"""Background compiling and copying, with the real compiler. Run it in a process of its own."""

import atexit
import json
import time
from contextlib import suppress

import psutil
import torch
import triton
import triton.language as tl

import tilecast
from tests.integrations.triton import stand_in
from tests.integrations.triton.kernels import blocks, grid
from tilecast.bench.measure.scratch import Scratch
from tilecast.integrations.triton import later, live_call

PAGE = tl.constexpr(1024)


@triton.jit
def page_at(cache, pages, at):
    return cache + tl.load(pages) * PAGE + at


@triton.jit
def read_page(cache, pages, out, n, block: tl.constexpr, erases: tl.constexpr = False):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(page_at(cache, pages, at)))
    if erases:
        tl.store(page_at(cache, pages, at), 0.0)


def workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] if "tilecast.bench.compile.workers" in child.cmdline() else []
    return found


def main():
    stand_in.install("cuda")
    seen, compiled, copied, stopped = {}, [], [], []
    atexit.register(lambda: [worker.resume() for worker in stopped])
    # This runs after Python has joined its threads.
    atexit.register(lambda: print(json.dumps(seen | {"jobs unfinished at exit": unfinished()})))
    triton.knobs.compilation.listener = lambda cache_hit, **_: compiled.append(not cache_hit)
    later._LULL_S = 0

    def unfinished():
        return sum(task.outcome is None for task in later._compiler._tasks.values())

    def scratch(*arguments):
        made = Scratch(*arguments)
        copied[:] = sorted(each.argument for each in made.operands)
        return made

    live_call.Scratch = scratch
    # Only one page of it is ever touched, so it takes no real memory.
    cache = torch.empty(512 << 20, dtype=torch.uint8).view(torch.float32)
    arguments = torch.zeros(1, dtype=torch.int32), torch.zeros(1024), 1024
    tuned = tilecast.autotune(blocks(128, 256, 512), ["n"], mode="background")(read_page)
    tuned[grid](cache, *arguments)
    seen["compiled by the first call"] = sum(compiled)
    deadline, has_killed = time.monotonic() + 120, False
    while not tuned.cache and time.monotonic() < deadline:
        # One that has loaded Triton has a job.
        for worker in () if has_killed else workers():
            if worker.nice() and any("libtriton" in each.path for each in worker.memory_maps()):
                worker.kill()
                has_killed = True
        time.sleep(0.02)
        tuned[grid](cache, *arguments)
    seen["compiled by later calls"] = sum(compiled) - 1
    seen["timed after a worker was killed"] = has_killed and len(tuned.configs_timings)
    seen["copied beside a large cache"] = list(copied)

    cache = torch.ones(5 << 20)
    configs = blocks(128, 256) + blocks(512, erases=True)
    # The user's model keeps only a config that fails, so the others come in a second batch.
    configs.append(triton.Config({"block": 128}, num_stages=2, num_warps=3))
    pruning = {"perf_model": lambda num_warps, **_: num_warps, "top_k": 1}
    tilecast.autotune(configs, ["n"], pruning, mode="full")(read_page)[grid](cache, *arguments)
    seen["copied once a config writes the cache"] = list(copied)

    for worker in workers():
        worker.suspend()
        stopped.append(worker)
    tuned = tilecast.autotune(blocks(16, 32, 64), ["n"], mode="background")(read_page)
    later._compiler._most_workers = len(workers())
    tuned[grid](cache, *arguments)


if __name__ == "__main__":
    main()
