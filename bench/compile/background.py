"""Has the background workers compile users' Triton kernels into Triton's own cache."""

from __future__ import annotations

import inspect
import linecache
import sys
import threading
import time
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from tilecast.bench.compile.workers import Task, pool
from tilecast.hardware_models.forks import repair_in_child

_MOST_WORKERS = 8


class Compilation(NamedTuple):
    """The arguments of `triton.compile`."""

    source: Any
    target: Any
    options: dict[str, Any]


class BackgroundCompiler:
    """Submits each compilation once."""

    def __init__(self, workers: int) -> None:
        self._most_workers = min(workers, _MOST_WORKERS)
        # When the latest task came, by `time.monotonic`.
        self.last_submitted = 0.0
        self._forget_tasks()
        repair_in_child(self, BackgroundCompiler._forget_tasks)

    def submit(self, compilation: Compilation) -> Task:
        """Returns the compilation's task, which is a new one only the first time."""
        name = compilation.source.hash(), repr(compilation[1:])
        with self._lock:
            if name not in self._tasks:
                call = partial(_compile, compilation)
                self._tasks[name] = pool.submit(call, self._most_workers, _KernelPickler)
                self.last_submitted = time.monotonic()
            return self._tasks[name]

    def _forget_tasks(self) -> None:
        self._lock = threading.Lock()
        self._tasks: dict[tuple[str, str], Task] = {}


def _compile(compilation: Compilation) -> None:
    import triton

    triton.compile(*compilation)


class _KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a kernel with the functions that it calls, so that no worker imports its library.

    The worker hashes what it rebuilt. So a copy that differed would only miss Triton's cache.
    """

    def reducer_override(self, value: Any) -> Any:
        from triton.runtime.jit import JITCallable

        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        if value.__module__.startswith("triton.") and "." not in value.__qualname__:
            return getattr, (sys.modules[value.__module__], value.__qualname__)
        # A name that only annotations use is not among a function's own globals.
        modules = {
            name: each
            for name, each in value.__globals__.items()
            if inspect.ismodule(each) and each.__name__.partition(".")[0] == "triton"
        }
        traits = {name: getattr(value, name) for name in _TRAITS if hasattr(value, name)}
        code = value.fn.__code__
        lines = ["\n"] * (value.starting_line_number - 1) + value.raw_src
        source = code.co_filename, code.co_firstlineno, lines
        return _rebuilt, (type(value), value.fn, source, modules, traits)


# What decides a kernel's code, beside its function.
_TRAITS = ("_src", "_repr", "debug", "noinline")


def _rebuilt(
    kind: Any,
    function: Any,
    source: tuple[str, int, list[str]],
    modules: dict[str, Any],
    traits: dict[str, Any],
) -> Any:
    # Triton reads a function's source, whose file may have changed or be a notebook's cell.
    path, first_line, lines = source
    linecache.cache[path] = 0, None, lines, path
    function.__code__ = function.__code__.replace(co_filename=path, co_firstlineno=first_line)
    function.__globals__.update(modules)
    kernel = kind(function)
    vars(kernel).update(traits)
    return kernel
