"""Users' families for the CPU, sound and unsound. A worker process can import them."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tilecast import Family


class Plain(Family):
    """Right, and as slow as its knob says."""

    name = "plain"
    on_cpu = True
    knobs = {"delay_ms": (0, 2, 20)}  # noqa: RUF012

    def launch(self, kernel, problem, buffers):
        time.sleep(kernel.get("delay_ms", 0) / 1e3)
        buffers.c[...] = Family.reference(self, problem, buffers.a, buffers.b, buffers.c)


def spin():
    """In C, holding the interpreter, and with a child that must not outlive it either."""
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    ctypes.PyDLL(None).pause()


def throw(error):
    raise error


ACCIDENTS = {
    "raises": lambda: throw(ValueError("no luck")),
    "exits": lambda: sys.exit(3),
    "quits": lambda: os._exit(3),
    "aborts": os.abort,
    "segfaults": lambda: ctypes.memset(0, 0, 8),
    "spins": spin,
    "starves": lambda: throw(MemoryError()),
    "is_killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "is_stopped": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


def misbehave(fault, call, problem, buffers):
    """`call` computes the right answer."""
    c = buffers.c
    last_tile = c[:, -8:, -8:].copy()
    if fault == "writes_nothing":
        return
    ACCIDENTS.get(fault, call)()
    if fault == "skips_last_tile":
        c[:, -8:, -8:] = last_tile
    elif fault == "ignores_alpha":
        c /= np.float32(problem.alpha)
    elif fault == "emits_nan":
        c[0, 3, 5] = np.nan
    elif fault == "spoils_input":
        buffers.a[0, 0, 0] = 9


class Faulty(Plain):
    """Misbehaves at the step `when`. Each step that it takes is a line in the file `diary`."""

    name = "faulty"
    knobs = {  # noqa: RUF012
        "fault": (
            *("none", *ACCIDENTS, "skips_last_tile", "ignores_alpha"),
            *("emits_nan", "writes_nothing", "spoils_input"),
        ),
        "when": ("launch", "build", "bind", "later"),
    }

    def __init__(self, diary=None):
        self._diary, self._launched = diary, set()

    def build(self, config, problem, tools):
        if self._diary:
            with open(self._diary, "a") as file:
                print(os.getpgrp(), config["fault"], file=file)
        if config["when"] == "build":
            ACCIDENTS[config["fault"]]()
        return config

    def bind(self, kernel, problem, buffers):
        if kernel["when"] == "bind":
            ACCIDENTS[kernel["fault"]]()
        return super().bind(kernel, problem, buffers)

    def launch(self, kernel, problem, buffers):
        spared = kernel["when"] == "later" and kernel["fault"] not in self._launched
        self._launched.add(kernel["fault"])
        right = super().launch
        fault = "none" if spared else kernel["fault"]
        misbehave(fault, lambda: right(kernel, problem, buffers), problem, buffers)


def living_members(groups):
    """The processes of these groups. One that has only to be reaped is not living."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
        except (OSError, ValueError):
            continue
        if int(group) in groups and state not in "ZX":
            found.append(stat.parent.name)
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value
