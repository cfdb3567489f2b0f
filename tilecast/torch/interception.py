"""`enable`: taking over ATen's own products, beneath autograd, autocast and every mode.

A kernel that is written in Python costs each call a few microseconds, even if it hands the call
back. A program that is bound by its launches would pay for that, so there the kernels step aside.
"""

from __future__ import annotations

import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tilecast.torch.launching import Plan
from tilecast.torch.planner import after_configure, current_planner, plan_key, served_geometry
from tilecast.torch.preparation import prepare
from tilecast.torch.reporting import Report, Row
from tilecast.torch.stock import require_storage
from tilecast.torch.takeover import Takeover
from tilecast.torch.waiting import Stock

# What passing through Python costs a call, in microseconds.
_TOLL_US = 25
# The kernels step aside once their tolls have exceeded their savings by this much.
MOST_LOSS_US = 4000
# They stay aside for at least this long, so that such losses come to little.
REST_S = 1.0
# Looking up this many tokens at once begins a pass whose products may be long.
_MANY_TOKENS = 1024
# For each operator, the product that it computes and the dimensions of its factors.
_PRODUCTS = {"mm": ("matmul", 2), "addmm": ("matmul", 2), "bmm": ("bmm", 3)}
_DISPATCH_KEYS = ("CPU", "CUDA")
_ASIDE = (
    "enable() has stepped aside, because it cost more than it saved. Calls are not counted until "
    "a long prompt, a graph capture or another enable() brings it back."
)

# A watcher is given a product's name, its factors, its bias and its result.
Watcher = Callable[[str, Tensor, Tensor, Tensor | None, Tensor], None]
# By thread.
_watchers: dict[int, Watcher] = {}


class _Override:
    """Python kernels in place of ATen's, which can be put in and taken out."""

    def __init__(self, kernels: dict[str, Callable[[Callable[..., Tensor]], Any]]) -> None:
        """Each entry makes an operator's kernel from a function that calls the original."""
        self._kernels = {
            (name, key): _hidden_from_dynamo(make(_original(name, key)))
            for name, make in kernels.items()
            for key in _DISPATCH_KEYS
        }
        self._library: Any = None
        self._kept: list[Any] = []

    @property
    def is_in(self) -> bool:
        return self._library is not None

    def put_in(self) -> None:
        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
                for (name, key), kernel in self._kernels.items():
                    self._library.impl(name, kernel, key, allow_override=True)
            # A kernel may take itself out, and PyTorch must not free it while it runs.
            self._kept = [_kernel_of(name, key) for name, key in self._kernels]

    def take_out(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            library._destroy()


def _kernel_of(name: str, key: str) -> Callable[..., Tensor]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)


def _original(name: str, key: str) -> Callable[..., Tensor]:
    """`call_boxed` holds the GIL, and a CPU's product returns only once it is computed.

    So those go through their `out=` overloads, which are not taken over.
    """
    if key != "CPU" or name not in _PRODUCTS:
        return _kernel_of(name, key)
    product = getattr(torch, name)
    return lambda *operands, **factors: product(*operands, **factors, out=operands[-1].new_empty(0))


def _hidden_from_dynamo(function: Any) -> Any:
    """Between two graphs, `torch.compile` would compile it. `disable` would import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class _Interception:
    def __init__(self) -> None:
        kernels = {name: functools.partial(self._product_kernel, name) for name in _PRODUCTS}
        self._products = _Override(dict(kernels))
        self._lookups = _Override({"embedding": self._embedding_kernel})
        self._balance_us = self._rest_ends = 0.0
        self._threads: set[int] = set()
        self._usual_capture = torch.cuda.CUDAGraph.capture_begin

        @functools.wraps(self._usual_capture)
        def capture_begin(*arguments: Any, **options: Any) -> None:
            self.come_back()
            self._usual_capture(*arguments, **options)

        torch.cuda.CUDAGraph.capture_begin = capture_begin
        self._lookups.put_in()

    @property
    def is_aside(self) -> bool:
        return not self._products.is_in

    def start(self) -> None:
        self._balance_us = MOST_LOSS_US
        self._products.put_in()

    def stop(self) -> None:
        torch.cuda.CUDAGraph.capture_begin = self._usual_capture
        self._products.take_out()
        self._lookups.take_out()

    def _product_kernel(self, name: str, original: Callable[..., Tensor]) -> Any:
        def by_pytorch(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
            return original(a, b) if bias is None else original(bias, a, b)

        def kernel(*operands: Tensor, **factors: Any) -> Tensor:
            bias, a, b = (None, *operands)[-3:]
            assert a is not None and b is not None
            # `factors` has alpha and beta only if they are not 1. Such a call stays with PyTorch.
            if _watchers and (watcher := _watchers.get(threading.get_ident())):
                result = original(*operands, **factors)
                if not factors:
                    watcher(_PRODUCTS[name][0], a, b, bias, result)
                return result
            plan = None if factors else _plan(name, a, b, bias, by_pytorch)
            result = plan(a, b, bias) if plan else original(*operands, **factors)
            self._account(plan)
            return result

        return kernel

    def _embedding_kernel(self, original: Callable[..., Tensor]) -> Any:
        def kernel(weight: Tensor, indices: Tensor, *rest: Any, **options: Any) -> Tensor:
            is_long = self.is_aside and indices.numel() >= _MANY_TOKENS
            if is_long and time.monotonic() > self._rest_ends:
                self.come_back()
            return original(weight, indices, *rest, **options)

        return kernel

    def _account(self, plan: Plan | None) -> None:
        self._threads.add(threading.get_ident())
        change_us: float = -_TOLL_US
        if isinstance(plan, Takeover):
            change_us = plan.last_saving_us - (0 if plan.hides_host_time else _TOLL_US)
        self._balance_us = min(self._balance_us + change_us, MOST_LOSS_US)
        # A backward pass may be on one of autograd's threads, so the next forward pass decides.
        if self._balance_us < 0 and torch._C._current_graph_task_id() < 0:
            self._balance_us = MOST_LOSS_US
            if self._is_alone() and not current_planner().has_promised:
                self._products.take_out()
                self._rest_ends = time.monotonic() + REST_S

    def come_back(self) -> None:
        if not self.is_aside or self._is_alone():
            self.start()

    def _is_alone(self) -> bool:
        """PyTorch's table of kernels must not change while another thread looks in it."""
        others = {each.ident for each in threading.enumerate()} - {threading.get_ident()}
        # Autograd's threads are not listed. They run only while the thread that called them waits.
        return not (self._threads | set(_watchers)) & others


def _plan(name: str, a: Tensor, b: Tensor, bias: Tensor | None, by_pytorch: Plan) -> Plan:
    planner, key = current_planner(), plan_key(("aten", name), a, b, bias, ())
    if not (plan := planner.plans.get(key)):
        product, dimensions = _PRODUCTS[name]
        fits = a.dim() == b.dim() == dimensions
        geometry = served_geometry(product, a, b, bias) if fits else None
        plan = planner.plan_for(key, a, b, geometry, by_pytorch, is_warm=True)
    if not (isinstance(plan, Stock) or (isinstance(plan, Takeover) and plan.is_pytorchs)):
        require_storage(a, b, bias)
    return plan


_active: _Interception | None = None


def enable() -> None:
    """Has tilecast choose the kernel for PyTorch's `mm`, `addmm` and `bmm`, in every thread.

    `linear`, `matmul`, `einsum` and their gradients all come to those. Call it, and `disable`,
    while no other thread is running PyTorch.
    """
    global _active
    if torch.cuda.is_initialized():
        prepare(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
    _active = _active or _Interception()
    _active.start()


def disable() -> None:
    """Gives PyTorch its own kernels back."""
    global _active
    if _active:
        _active.stop()
    _active = None


def come_back() -> None:
    """Ends a step aside, for when there may be more to gain."""
    if _active:
        _active.come_back()


after_configure.append(come_back)


def is_enabled() -> bool:
    return _active is not None


def is_intercepting() -> bool:
    return _active is not None and not _active.is_aside


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """This thread's products go to PyTorch uncounted, and the watcher is told of each."""
    thread = threading.get_ident()
    outer, _watchers[thread] = _watchers.get(thread), watcher
    try:
        yield
    finally:
        if outer:
            _watchers[thread] = outer
        else:
            del _watchers[thread]


def report() -> Report:
    """What ran on what since the last `configure`, its gain, and why PyTorch kept the rest."""
    tallies = current_planner().tallies.copy()
    rows = sorted((Row.of(*name, tally) for name, tally in tallies.items()), key=lambda r: -r.calls)
    return Report(tuple(rows), (_ASIDE,) if _active and _active.is_aside else ())
