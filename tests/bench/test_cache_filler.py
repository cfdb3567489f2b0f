"""The background compiler, with real processes and the CPU's kernel."""

import stat

import pytest

from tilecast import Gemm, Selector, load_hardware
from tilecast.bench.compile.cache_filler import CacheFiller, Job
from tilecast.bench.failures import CandidateError

PROBLEM = Gemm(64, 64, 64, "fp32")


def c_job():
    found = Selector("cpu").find_all_solutions(PROBLEM)
    return Job(PROBLEM, next(each.candidate for each in found if each.kernel == "cpu_tiled"))


def compiler_in(folder, command="cc"):
    return CacheFiller(load_hardware("cpu"), str(command), folder / "cache")


def fake_cc(folder, body):
    (script := folder / "cc").write_text(f'#!/bin/sh\n[ "$1" = --version ] || {body}\n')
    script.chmod(stat.S_IRWXU)
    return script


def test_a_job_is_compiled_elsewhere_and_is_then_ready_for_every_process(tmp_path):
    ticket = (compiler := compiler_in(tmp_path)).request(c_job())
    assert not compiler.is_ready(ticket)
    compiler.wait()
    assert compiler.is_ready(ticket)
    assert (other := compiler_in(tmp_path)).is_ready(other.request(c_job()))


def test_problems_that_need_one_gpu_binary_share_its_compile(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    problems = [Gemm(m, 4096, 4096, "bf16") for m in (1, 2)]
    found = Selector("h100").find_all_solutions(problems[0])
    candidate = next(
        s.candidate for s in found if s.kernel == "triton_tiled" and not s.workspace_bytes
    )
    compiler = CacheFiller(load_hardware("h100"), "cc", tmp_path)
    (ticket,) = {compiler.request(Job(problem, candidate)) for problem in problems}
    # A change of Triton's variables makes it another binary, which must be compiled in turn.
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    compiler.wait()
    assert compiler.is_ready(ticket)


@pytest.mark.parametrize(("body", "cause"), [("exit 1", "failed"), ("kill -9 $PPID", "was killed")])
def test_a_compile_that_fails_or_is_killed_is_reported(tmp_path, body, cause):
    ticket = (compiler := compiler_in(tmp_path, fake_cc(tmp_path, body))).request(c_job())
    compiler.wait()
    with pytest.raises(CandidateError, match=f"the compiler {cause}"):
        compiler.is_ready(ticket)
