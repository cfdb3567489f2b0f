"""The pool of background workers, with real processes. Their calls are shell commands."""

import os
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest

from tilecast.bench.compile import workers
from tilecast.bench.compile.workers import Outcome, WorkerPool


def shell(command):
    """Returns a call in which `$PPID` is the worker."""
    return partial(subprocess.check_call, command, shell=True)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class FatalToLoad:
    def __reduce__(self):
        return os._exit, (1,)


@pytest.fixture
def run():
    pool = WorkerPool()

    def run(call):
        task = pool.submit(call, 4)
        return eventually(lambda: task.outcome)

    return run


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        (shell("exit 1"), Outcome.NOT_BUILT),
        (shell("kill -9 $PPID"), Outcome.CRASHED),
        (shell('[ -e "$MARK" ] || { touch "$MARK"; kill -9 $PPID; }'), Outcome.BUILT),
        (partial(print, threading.Lock()), Outcome.NOT_BUILT),
        (partial(print, FatalToLoad()), Outcome.NOT_BUILT),
    ],
    ids=["fails", "always killed", "killed once", "cannot be pickled", "dies while importing"],
)
def test_a_call_gets_its_outcome_and_the_next_still_runs(run, call, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    assert (run(call), run(int)) == (outcome, Outcome.BUILT)


def test_a_worker_that_died_idle_hides_no_crash(run, tmp_path):
    run(shell(f"echo $PPID > {tmp_path}/pid"))
    os.kill(pid := int((tmp_path / "pid").read_text()), 9)
    eventually(lambda: has_ended(pid))
    assert run(shell("kill -9 $PPID")) is Outcome.CRASHED


def test_a_call_that_hangs_is_given_up(run, monkeypatch):
    assert run(int) is Outcome.BUILT
    monkeypatch.setattr(workers, "_TRIES", 1)
    monkeypatch.setattr(workers, "_TIME_LIMIT_S", 1)
    assert run(shell("sleep 600")) is Outcome.CRASHED


def test_a_worker_that_cannot_start_builds_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert run(int) is Outcome.NOT_BUILT


def test_one_worker_of_low_priority_serves_calls_in_turn_until_idle(run, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_S", 1)
    for word in ("first", "second"):
        monkeypatch.setenv("WORD", word)
        run(shell(f"echo $WORD $PPID $(nice) >> {tmp_path}/log"))
    seen = (tmp_path / "log").read_text().split()
    pid, niceness = seen[1], str(min(os.nice(0) + 10, 19))
    assert seen == ["first", pid, niceness, "second", pid, niceness]
    eventually(lambda: has_ended(pid))
    assert run(int) is Outcome.BUILT


def test_a_running_worker_finds_a_module_on_a_new_path(run, tmp_path, monkeypatch):
    assert run(int) is Outcome.BUILT
    (tmp_path / "late_family.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert run(partial(__import__, "late_family")) is Outcome.BUILT


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_call_that_hangs_ends_with_the_program_and_is_not_a_forks(tmp_path, python, ending):
    program = f"""
import os, pathlib
from tests.bench.test_workers import eventually, shell
from tilecast.bench.compile.workers import pool
log = pathlib.Path({str(tmp_path / "log")!r})
hung = pool.submit(shell(f"echo $PPID $$ > {{log}}; exec sleep 600"), 1)
eventually(lambda: log.exists() and log.read_text())
if not os.fork():
    own = pool.submit(int, 1)
    print(hung.outcome.name, eventually(lambda: own.outcome).name, flush=True)
    os._exit(0)
os.wait()
print(hung.outcome, flush=True)
{ending}"""
    done = python("-c", program)
    assert (done.stdout.split(), done.stderr) == (["NOT_BUILT", "BUILT", "None"], "")
    eventually(lambda: all(map(has_ended, (tmp_path / "log").read_text().split())))


def test_a_dead_worker_does_not_end_a_program_that_heeds_sigpipe(python):
    script = """
import signal, time, psutil
from tilecast.bench.compile.workers import pool
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
for _ in range(2):
    task = pool.submit(int, 1)
    while not task.outcome:
        time.sleep(0.01)
    (worker,) = psutil.Process().children()
    worker.kill()
    while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
        time.sleep(0.01)
print(task.outcome.name)
"""
    assert python("-c", script).stdout == "BUILT\n"
