"""The programs that the benchmark starts. They use `triton.autotune`, as their users would."""

import gc
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from benchmarks.autotune_kernels import Matmul

IS_DRY = bool(os.getenv("DRY"))
DEVICE = "cpu" if IS_DRY else "cuda"
PAUSE_CYCLES = 200_000_000
RESULT, found = Path(os.getenv("RESULT", "result.json")), {}


def save(**values):
    found.update(values)
    RESULT.write_text(json.dumps(found))


def is_waiting():
    """Whether a key of this process has yet to be timed, by the journal of `tilecast run`."""
    path = Path(os.getenv("TILECAST_RUN_JOURNAL", ""))
    events = map(json.loads, path.read_text().splitlines() if path.is_file() else ())
    last = {(e["kernel"], e["key"]): e["source"] for e in events if e["process"] == os.getpid()}
    return "waiting" in last.values()


def repeat_until_tuned(step, limit_s=45, pause_s=0.0):
    """Returns the seconds that each step took."""
    deadline, times_s = time.monotonic() + limit_s * (10 if IS_DRY else 1), []
    while is_waiting() and time.monotonic() < deadline:
        time.sleep(1 if IS_DRY else pause_s)
        times_s.append(seconds(step))
    return times_s


def seconds(step):
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def device_ms(step, count=10):
    """The steps wait behind a pause, since the host is slower to queue them than the GPU to run."""
    if IS_DRY:
        return 1e3 * seconds(step)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(PAUSE_CYCLES)
    start.record()
    for _ in range(count):
        step()
    end.record()
    was_held = not start.query()
    end.synchronize()
    return start.elapsed_time(end) / count if was_held else math.inf


def binaries():
    return len([*Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")])


def delta_rule():
    """Returns its forward and backward step, and all of the library's autotuners by name."""
    from fla.ops.delta_rule import chunk_delta_rule

    shape = (1, 256, 16, 128) if IS_DRY else (4, 4096, 16, 128)
    q, k, v, weights = torch.randn(4, *shape, device=DEVICE).bfloat16().unbind()
    beta, k = (
        torch.rand(shape[:3], device=DEVICE).bfloat16(),
        torch.nn.functional.normalize(k, dim=-1),
    )
    leaves = [each.clone().requires_grad_() for each in (q, k, v, beta)]
    # PyTorch's first backward pass imports much, whoever tunes.
    torch.autograd.grad(leaves[3] * 2, leaves[3], beta)

    def autotuners():
        every = (each for each in gc.get_objects() if issubclass(type(each), Autotuner))
        return {f"{each.base_fn.__module__}.{each.base_fn.__qualname__}": each for each in every}

    return lambda: torch.autograd.grad(chunk_delta_rule(*leaves)[0], leaves, weights), autotuners


def configs_of(autotuners):
    return {
        name: [(key, each.configs.index(config)) for key, config in each.cache.items()]
        for name, each in autotuners.items()
        if each.cache
    }


def impose(autotuners, configs):
    for name, pairs in configs.items():
        autotuners[name].cache.update({tuple(k): autotuners[name].configs[at] for k, at in pairs})


def first_step(winners=None):
    step, autotuners = delta_rule()
    if winners:
        impose(autotuners(), json.loads(Path(winners).read_text())["configs"])
    save(first_s=seconds(step), binaries=binaries(), configs=configs_of(autotuners()))


def settle(winners):
    """Trains on until all is tuned. Then times the first picks, the last and a full search's."""
    step, autotuners = delta_rule()
    built = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: built.append(not cache_hit)
    save(first_s=seconds(step), binaries=(first := sum(built)))
    tuners = autotuners()
    firsts = {
        name: each.best_config for name, each in tuners.items() if "best_config" in vars(each)
    }
    times_s = repeat_until_tuned(step)
    save(settled_after_s=sum(times_s), slowest_steps_s=sorted(times_s)[-4:], steps=len(times_s))
    save(binaries_at_last=binaries(), compiled_by_later_steps=sum(built) - first)
    settled = configs_of(tuners)
    picks = {"settled": settled, "full": json.loads(Path(winners).read_text())["configs"]}
    picks["first"] = {
        name: [(key, tuners[name].configs.index(firsts[name])) for key, _ in pairs]
        for name, pairs in settled.items()
    }
    # The full search has compiled them all.
    os.environ["TRITON_CACHE_DIR"] = str(Path(winners).with_name("triton"))
    samples = {name: [] for name in picks}
    for _ in range(2 if IS_DRY else 15):
        for name in random.sample(list(picks), len(picks)):
            impose(tuners, picks[name])
            step()
            samples[name].append(device_ms(step))
    save(step_ms={name: statistics.median(each) for name, each in samples.items()}, configs=picks)


def own_test(name):
    """Runs a library's test, again while anything has yet to be timed, and once more at the end."""
    import pytest

    sys.modules.pop("tests", None)
    sys.path.insert(0, os.getcwd())
    if name.startswith("tests/test_determinism"):
        # Imported under deterministic algorithms, each kernel would be left with one config.
        import mamba_ssm.ops.triton.ssd_combined  # noqa: F401
    statuses, words = [], ["-q", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", name]

    def run():
        statuses.append(int(pytest.main(words + ["--collect-only"] * IS_DRY)))
        save(statuses=statuses)

    run()
    if repeat_until_tuned(run, limit_s=35, pause_s=4):
        run()
    sys.exit(max(statuses))


@triton.jit
def read_pages(cache, pages, out, size: tl.constexpr, block: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    page = tl.load(pages + row).to(tl.int64)
    tl.store(out + row * size + at, 2 * tl.load(cache + page * size + at))


def large_cache():
    total = 1 << 29 if IS_DRY else torch.cuda.get_device_properties(0).total_memory
    cache = torch.empty(int(0.9 * total) // 8192, 4096, dtype=torch.bfloat16, device=DEVICE)
    pages = torch.randint(len(cache), (256,), dtype=torch.int32, device=DEVICE)
    cache[pages], out = (rows := torch.randn(1, 4096).to(cache)), torch.empty_like(cache[:256])
    configs = [triton.Config({"block": 256 << n}, num_warps=w) for n in range(5) for w in (2, 4)]
    kernel = triton.autotune(configs, ["size"])(read_pages)

    def step():
        kernel[lambda meta: (256, 4096 // meta["block"])](cache, pages, out, 4096)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_reserved()
    step()
    times_s = repeat_until_tuned(step, pause_s=0.01)
    added = torch.cuda.max_memory_reserved() - before
    save(cache_bytes=cache.nbytes, added_bytes=added, added_share=added / cache.nbytes)
    save(is_right=bool((out == 2 * rows).all()), slowest_call_s=max(times_s, default=None))


def products():
    """Returns an autotuned matmul, and a step that calls it with three keys."""
    kernel = triton.autotune(Matmul.configs[::16], list(Matmul.key))(Matmul.kernel)
    problems = [Matmul(DEVICE, torch.bfloat16, m, 1024, 1024) for m in (64, 512, 2048)]
    return kernel, lambda: [kernel[each.grid](*each.arguments) for each in problems]


def wait_for(name, count):
    while len([*RESULT.parent.glob(f"{name}-*")]) < count:
        time.sleep(0.005)


def rank(role=None):
    """The `victim` begins every search, and is killed once the others wait for it."""
    _, step = products()
    (RESULT.parent / f"ready-{os.getpid()}").touch()
    wait_for("ready", 4)
    wait_for("begun", int(role == "survivor"))
    step()
    (RESULT.parent / f"begun-{os.getpid()}").touch()
    if role == "victim":
        wait_for("begun", 4)
        os.kill(os.getpid(), signal.SIGKILL)
    repeat_until_tuned(step, pause_s=0.01)


def ranks_of_which_one_dies():
    """torchrun would end the others too."""
    command = [sys.executable, "-m", __spec__.name, "rank"]
    ranks = [subprocess.Popen([*command, role]) for role in ("victim", *["survivor"] * 3)]
    save(statuses=[each.wait() for each in ranks])


def warm_call():
    kernel, _ = products()
    problem = Matmul(DEVICE, torch.bfloat16, 64, 1024, 1024)
    runs = {"tilecast": Autotuner.run, "triton.autotune": Autotuner.run.__wrapped__}
    samples = {name: [] for name in runs}
    for _ in range(41):
        for name, run in runs.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(100):
                run(kernel, *problem.arguments, grid=problem.grid, warmup=False)
            samples[name].append(1e4 * (time.perf_counter() - started))
    save(host_us={name: statistics.median(each) for name, each in samples.items()})


def pretend_h100():
    from tests.integrations.triton import stand_in

    stand_in.install("cuda")
    driver = triton.runtime.driver.active
    driver.get_benchmarker = lambda: lambda launch, quantiles: (launch(), [1.0] * 3)[1]
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_reserved"):
        setattr(torch.cuda, name, lambda: 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_capability, torch.cuda.device_count = lambda *_: (9, 0), lambda: 1


if __name__ == "__main__":
    if IS_DRY:
        pretend_h100()
    globals()[sys.argv[1]](*sys.argv[2:])
