"""Triton's real compiler, which needs no GPU."""

import importlib.util
import json
import re
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from tilecast import Gemm, TilecastWarning, load_hardware
from tilecast.bench.compile.binary_cache import BinaryCache
from tilecast.bench.compile.triton_compiler import TritonCompiler
from tilecast.bench.runtime import precompiler as ahead

PRELUDE = """
import json, sys
from tilecast import Filters, Gemm, Selector
from tilecast.bench.compile import pools, triton_compiler
from tilecast.bench.compile.binary_cache import BinaryCache
from tilecast.engine.settings import Settings
from tilecast.bench.measure import gated_timer, gpu_testbed
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.engine.inspection import offline_compiler

selector = Selector(sys.argv[1])
builder = offline_compiler(selector.hardware)
cache = BinaryCache(Settings.from_environment().cache)
compiler = triton_compiler.TritonCompiler(selector.hardware, cache)
"""


@pytest.fixture
def compiling(python, tmp_path):
    pytest.importorskip("triton")

    def run(hardware, program):
        done = python("-c", PRELUDE + program, hardware, TILECAST_CACHE=str(tmp_path))
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("hardware", ["h100", "a100", "mi300x", "rx7900xtx"])
def test_the_first_tiled_picks_compile_within_their_estimated_shared_memory(compiling, hardware):
    rows = compiling(
        hardware,
        """
rows = []
others = {each.kernel for each in selector.candidates if "tiled" not in each.kernel}
selector = Selector(selector.hardware, filters=Filters(disable=sorted(others)))
for shape in ((4096, 4096, 1024), (8, 1024, 8192)):
    pick = selector.find_best_solution(Gemm(*shape))
    trial = selector.compile(Gemm(*shape), 1).trials[0]
    b = trial.binaries[0]
    assert trial.candidate == pick.candidate and open(b.path, "rb").read() == b.code
    rows.append([b.code[:4].hex(), b.shared_bytes, pick.shared_bytes, b.registers])
print(json.dumps(rows))
""",
    )
    for magic, compiled, estimated, registers in rows:
        assert bytes.fromhex(magic) == b"\x7fELF"
        assert compiled == estimated if hardware == "h100" else compiled <= max(estimated, 32768)
        assert 16 < registers <= 512


def test_every_supporting_kernel_compiles_in_worker_processes(compiling):
    names = compiling(
        "h100",
        """
triton_compiler._MOST_KERNELS_IN_THREADS = 0
problem = Gemm(65536, 32769, 64, "bf16", "TN", beta=1.0)
first, *_, last = (each.candidate for each in selector.find_all_solutions(problem))
wanted = [*gated_timer.timer_kernels(selector.hardware), *gpu_testbed.testbed_kernels(problem)]
binaries = [compiler.compile(kernel) for kernel in wanted]
binaries += builder.binaries(problem, first) + builder.binaries(problem, last)
print(json.dumps([binary.name for binary in binaries]))
""",
    )
    assert names == [
        *("evict", "gate", "reference_gemm", "count_wrong", "fill", "tiled_gemm", "naive_gemm")
    ]


@pytest.mark.parametrize("hardware", ["h100", "mi300x"])
def test_the_testbed_of_a_users_operation_compiles(compiling, hardware):
    program = """
from tests.bench.test_own_operation import PROBLEM

print(json.dumps([compiler.compile(each).name for each in gpu_testbed.testbed_kernels(PROBLEM)]))
"""
    assert compiling(hardware, program) == ["fill", "copy"]


def test_one_failure_spares_the_rest_and_successes_are_cached(compiling):
    program = """
problem = Gemm(512, 512, 512, "bf16")
good, greedy = TritonTiled().sweep(block_m=16, block_k=256, num_stages=(1, 8))
bad = type(good)(good.family, (48, *good.values[1:]))
first = builder.build(problem, [bad, good, greedy])
triton_compiler._compile = None
again = offline_compiler(selector.hardware).build(problem, [good])
print(json.dumps([first[bad][:2], first[greedy][:2], again[good] == first[good] == (0,)]))
"""
    bad, greedy, cached = compiling("h100", program)
    assert (bad[0], greedy[0], cached) == ("compile_failed", "finalise_failed", True)
    assert "power of 2" in bad[1]
    assert greedy[1].endswith("bytes of shared memory; the limit is 232,448")


def test_triton_s_library_is_not_hashed_and_the_user_s_cache_keys_are_left_alone(compiling):
    program = """
import triton
from triton.runtime import cache as theirs

compiler.compile(gated_timer.timer_kernels(selector.hardware)[1])
own = triton.compile.__globals__["get_cache_key"].__globals__["triton_key"]
print(json.dumps([own is theirs.triton_key, own.cache_info().misses]))
"""
    assert compiling("h100", program) == [True, 0]


def test_two_builds_of_one_version_are_told_apart(tmp_path, monkeypatch):
    def identity(library):
        (tmp_path / "_C" / "libtriton.so").write_bytes(library)
        return TritonCompiler(load_hardware("h100"), None).identity

    (tmp_path / "_C").mkdir()
    (tmp_path / "__init__.py").write_text("__version__ = '3.6.0'")
    found = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: found)
    assert identity(b"upstream") == identity(b"upstream") != identity(b"a fork of it")
    assert identity(b"").startswith("triton 3.6.0; build ")


def test_a_damaged_cache_entry_reads_as_absent(tmp_path):
    cache = BinaryCache(tmp_path)
    cache.put("key", b"some code")
    assert (cache.get("key"), cache.get("other")) == (b"some code", None)
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(entry.read_bytes()[1:])
    assert cache.get("key") is None


def test_an_unwritable_cache_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(TilecastWarning, match="cannot cache kernels"):
        BinaryCache(tmp_path / "file").put("key", b"code")


def test_compiling_ahead_leaves_the_tuner_nothing_to_compile(compiling):
    program = """
from tilecast.bench.runtime.precompiler import Precompiler
from tilecast.kernels.conv.problem import Conv

problems = [Gemm(64, 64, 64, "fp32"), Conv(2, 32, 8, 32, 3, groups=32, dtype="fp16", layout="NHWC")]
wanted = {each: [selector.find_best_solution(each).candidate] for each in problems}
first, second = ({each: wanted[each]} for each in problems)
ahead = Precompiler(selector.hardware, Settings.from_environment().cache, first)
ahead.hurry(second)
for each in problems:
    ahead.wait_for(each, 300)
ahead.close()
testing = gpu_testbed.testbed_kernels(problems[1]) + gated_timer.timer_kernels(selector.hardware)
for kernel in testing:
    compiler.compile(kernel)
counts = [len(selector.compile(each, 1).trials[0].binaries) for each in problems]
print(json.dumps([min(counts), "triton" in sys.modules]))
"""
    assert compiling("h100", program) == [1, False]


def test_the_compile_processes_end_with_a_killed_tuner(python):
    program = """
import os, signal
from tilecast.bench.compile.pools import run_in_process

run_in_process(os.getpid)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # They hold its output open, so this returns only once they have ended.
    assert python("-c", program).returncode == -9


def test_compiling_in_processes_leaves_joblib_usable_and_outlives_a_crash(compiling):
    program = """
import concurrent.futures, os, joblib
triton_compiler._MOST_KERNELS_IN_THREADS = 0
first, second = gated_timer.timer_kernels(selector.hardware)
names = [compiler.compile(first).name]
sizes = joblib.Parallel(2)(joblib.delayed(len)(each) for each in ("a", "bc"))
try:
    pools.run_in_process(os._exit, 1)
except concurrent.futures.BrokenExecutor:
    names.append("crashed")
names.append(compiler.compile(second).name)
print(json.dumps([names, sizes]))
"""
    assert compiling("h100", program) == [["evict", "crashed", "gate"], [1, 2]]


def test_background_work_shares_the_processes_and_leaves_none_at_low_priority(python):
    program = """
import os
from tilecast.bench.compile.pools import CompilePool, run_in_process

pool, usual = CompilePool(1), os.nice(0)
print(pool.run_in_background(os.getpid) == run_in_process(os.getpid))
print(pool.run_in_background(os.nice, 0) == min(usual + 5, 19))
pool.close()
print(run_in_process(os.nice, 0) == usual)
"""
    done = python("-c", program, LOKY_MAX_CPU_COUNT="1")
    assert done.stdout.split() == ["True"] * 3, done.stderr


def test_a_hurried_problem_waits_for_no_later_one(tmp_path, monkeypatch):
    released, compiled = threading.Event(), []
    now, held, later = (Gemm(size, size, size) for size in (64, 128, 256))

    def compile_(self, kernel):
        assert kernel != "held" or released.wait(60)
        compiled.append(kernel)

    wanted = {now: ["now"], held: ["held"], later: ["shared"]}
    monkeypatch.setattr(ahead, "parallel_builds", lambda: 1)
    monkeypatch.setattr(ahead.Precompiler, "_needs", lambda self, problem, kernels: kernels)
    monkeypatch.setattr(ahead.Precompiler, "_compile", compile_)
    with closing(ahead.Precompiler(load_hardware("h100"), tmp_path, wanted)) as compiling:
        compiling.hurry({now: ["shared"]})
        compiling.wait_for(now, 30)
        assert sorted(compiled) == ["now", "shared"]
        released.set()
        for each in (held, later):
            compiling.wait_for(each, 30)
    assert sorted(compiled) == ["held", "now", "shared"]


@pytest.mark.parametrize("layout", ["NT", "NN"])
def test_the_skinny_kernel_swizzles_each_slice_of_k_by_itself(compiling, tmp_path, layout):
    """A swizzle across the slices would leave a slice's rows in the same banks."""
    program = f"""
import os
from tilecast.kernels.gemm.skinny import TritonSkinny

os.environ["TRITON_CACHE_DIR"] = {str(tmp_path)!r}
(candidate,) = TritonSkinny().sweep(block_m=8, block_n=16, num_warps=4, num_stages=4)
builder.binaries(Gemm(8, 4096, 4096, "bf16", {layout!r}), candidate)
print("null")
"""
    compiling("h100", program)
    (ir,) = tmp_path.rglob("skinny_gemm.ttgir")
    slowest_axes = re.findall(r"swizzled_shared<.*order = \[\d, \d, (\d)\]", ir.read_text())
    assert set(slowest_axes) == {"0"}
