"""The processes that compile in the background. No call and no exit waits for them.

A thread would compete with the user's program for the GIL, a compiler's crash would end that
program, and Python joins the threads of `pools.py` at exit. A worker opens no device, and serves
many tasks, so it imports Triton once. It starts from this module, which must be quick to import.
"""

from __future__ import annotations

import enum
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tilecast.hardware_models.forks import guard_lock, repair_in_child

_NICENESS, _TRIES = 10, 2
_IDLE_S, _TIME_LIMIT_S, _WATCH_S = 30.0, 600, 0.1


class Outcome(enum.Enum):
    BUILT = enum.auto()
    # The worker may lack something that the program has, so this says nothing about the kernel.
    NOT_BUILT = enum.auto()
    # It killed two workers, or outlasted them. The program must not try it.
    CRASHED = enum.auto()


@dataclass(eq=False)
class Task:
    # None until it has ended.
    outcome: Outcome | None = None


class WorkerPool:
    """Starts workers as tasks come. Each ends when it has been idle, or when this process does."""

    def __init__(self) -> None:
        self._unfinished: set[Task] = set()
        self._start_afresh()
        repair_in_child(self, WorkerPool._start_afresh)

    def submit(
        self,
        call: Callable[[], object],
        most_workers: int,
        pickler: type[pickle.Pickler] = pickle.Pickler,
    ) -> Task:
        """Queues a call, which will see the environment and the import path as they are now.

        It starts no worker beyond `most_workers`, unless there is none. It never raises.
        """
        task, message = Task(), io.BytesIO()
        try:
            pickle.dump((dict(os.environ), _import_path()), message)
            pickler(message).dump(call)
            with self._lock:
                if self._workers < min(len(self._unfinished) + 1, max(most_workers, 1)):
                    threading.Thread(target=self._serve, name="tilecast pool", daemon=True).start()
                    self._workers += 1
                self._unfinished.add(task)
                self._queue.put((task, message.getvalue()))
        except Exception:
            task.outcome = Outcome.NOT_BUILT
        return task

    def _serve(self) -> None:
        # Writing to a dead worker must not end a program that has restored this signal's default.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        with closing(_Worker()) as worker:
            while True:
                try:
                    task, message = self._queue.get(timeout=_IDLE_S)
                except queue.Empty:
                    with self._lock:
                        if self._queue.empty():
                            self._workers -= 1
                            return
                    continue
                outcome = worker.run(message)
                with self._lock:
                    task.outcome = outcome
                    self._unfinished.remove(task)

    def _start_afresh(self) -> None:
        """A forked child has none of the threads, so it gives up their tasks."""
        for task in self._unfinished:
            task.outcome = task.outcome or Outcome.NOT_BUILT
        self._unfinished, self._lock, self._workers = set(), threading.Lock(), 0
        self._queue = queue.SimpleQueue[tuple[Task, bytes]]()


pool = WorkerPool()


class _Worker:
    """One process, which starts on first use and again after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection[Any, Any] | None = None
        # A child forked during a start would keep the worker's pipes open, and stall this thread.
        self._starting = threading.Lock()
        guard_lock(self, "_starting")

    def run(self, message: bytes) -> Outcome:
        """Tries twice, since a process may be killed for a reason that is not the kernel's."""
        # A death counts against the kernel only if its call had begun.
        deaths = {True: 0, False: 0}
        while _TRIES not in deaths.values():
            has_begun = False
            try:
                (pipe := self._pipe or self._start()).send_bytes(message)
                has_begun = _answer(pipe)
                return Outcome.BUILT if has_begun and _answer(pipe) else Outcome.NOT_BUILT
            except Exception:
                deaths[has_begun] += 1
                self.close()
        return Outcome.CRASHED if deaths[True] == _TRIES else Outcome.NOT_BUILT

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()
        if self._process:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process = self._pipe = None

    def _start(self) -> Connection[Any, Any]:
        with self._starting:
            self._pipe, theirs = Pipe()
            with theirs:
                # It holds none of the program's streams, whose readers would wait for it, and
                # Ctrl-C does not reach its session.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                    start_new_session=True,
                )
        return self._pipe


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


def _answer(pipe: Connection[Any, Any]) -> bool:
    if not pipe.poll(_TIME_LIMIT_S):
        raise TimeoutError
    return bool(pipe.recv())


def _work(pipe: Connection[Any, Any], parent: int) -> None:
    """Answers True once a call and its imports are loaded, and again once it has returned."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_S)
        os.killpg(0, signal.SIGKILL)  # The group has the assembler or the C compiler too.

    os.nice(_NICENESS)
    threading.Thread(target=follow_parent, daemon=True).start()
    while True:
        message = io.BytesIO(pipe.recv_bytes())
        # The thread cannot end an orphan whose compiler hangs while it holds the GIL.
        signal.alarm(_TIME_LIMIT_S)
        try:
            environment, sys.path[:] = pickle.load(message)
            os.environ.clear()
            os.environ.update(environment)
            call = pickle.load(message)
            pipe.send(True)
            call()
        except Exception:
            pipe.send(False)
        else:
            pipe.send(True)


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])), int(sys.argv[2]))
