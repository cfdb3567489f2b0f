"""The process's settings, and a cached launch plan for each kind of call that it has seen."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms

from tilecast.bench.compile.cache_filler import Job
from tilecast.bench.failures import CandidateError
from tilecast.engine.opening import Frozen, StoreChoice, listed_paths
from tilecast.engine.results import TuneResult
from tilecast.engine.settings import torch_mode
from tilecast.hardware_models.errors import TilecastError, UnavailableError, warn
from tilecast.hardware_models.forks import guard_lock
from tilecast.hardware_models.paths import absolute_path
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.problem import Problem
from tilecast.store.frozen import read_frozen
from tilecast.torch.chooser import Chooser, Policy, without_bias
from tilecast.torch.device import Device
from tilecast.torch.gains import LONG_US, lacks_fp8_product
from tilecast.torch.geometry import Geometry, geometry_of
from tilecast.torch.launching import Plan
from tilecast.torch.layer_shortcuts import end_layer_shortcuts
from tilecast.torch.reporting import Tally
from tilecast.torch.stock import (
    check_scaled,
    is_served,
    is_served_scaled,
    require_storage,
    stock,
    uses_tf32,
    vendor_scaled_product,
)
from tilecast.torch.takeover import Takeover
from tilecast.torch.waiting import Stock, waiting_plan

MOST_PLANS = 16384
_FLOAT32 = torch.float32
# Gradients through Python cost the host about as much as two more launches.
_LONG_WITH_GRADIENTS_US = 2 * LONG_US
Key = tuple[Any, ...]


class Usage(NamedTuple):
    """Counts of what has happened since the last `configure`."""

    # Searches that were run, which leaves out answers from the store.
    tunings: int
    # Shapes that were met during graph capture, and wait to be tuned.
    queued: int
    plans: int


class Planner:
    """Holds a `Chooser` for each device, the cache of plans, and the counts of calls."""

    def __init__(
        self, policy: Policy, store: StoreChoice = None, frozen: Frozen = None, always: bool = False
    ) -> None:
        self._policy, self._store, self._frozen, self._always = policy, store, frozen, always
        self.settings = (policy, store, frozen, always)
        self.plans: OrderedDict[Key, Plan] = OrderedDict()
        # The calls that skip their plan and go straight to PyTorch, under a key that is cheaper to
        # make. None marks a call with gradients that must not.
        self.shortcuts: dict[Key, Tally | None] = {}
        self.tallies: dict[tuple[str, str], Tally] = {}
        # Whether the settings, or some plan, have promised a kernel to every call of a shape.
        self.has_promised = always or (store is False and bool(frozen))
        self._choosers: dict[torch.device, Chooser] = {}
        self._unusable: set[torch.device] = set()
        self._lock = threading.Lock()
        guard_lock(self, "_lock", outer=True)

    @property
    def choosers(self) -> list[Chooser]:
        with self._lock:
            return list(self._choosers.values())

    def chooser(self, place: torch.device) -> Chooser:
        with self._lock:
            if place not in self._choosers:
                device = Device(place, self._store, self._frozen)
                self._choosers[place] = Chooser(device, self._policy)
            return self._choosers[place]

    def chooser_if_usable(self, place: torch.device) -> Chooser | None:
        try:
            return None if place in self._unusable else self.chooser(place)
        except UnavailableError as error:
            self._unusable.add(place)
            warn(f"PyTorch's own operators run on {place}, because {error}")
            return None

    def plan(self, key: Key, name: str, *operands: Tensor | None) -> Plan:
        geometry, (a, b, *_) = served_geometry(name, *operands), operands
        assert a is not None and b is not None
        by_pytorch: Plan = partial(stock, name)
        if geometry and geometry.is_scaled and (chooser := self.chooser_if_usable(a.device)):
            problem = geometry.problem
            assert isinstance(problem, Gemm)
            if a.is_cuda and not lacks_fp8_product(problem, chooser.device.engine.hardware):
                by_pytorch = vendor_scaled_product
        return self.plan_for(key, a, b, geometry, by_pytorch)

    def plan_for(
        self,
        key: Key,
        a: Tensor,
        b: Tensor,
        geometry: Geometry | None,
        by_pytorch: Plan,
        is_warm: bool = False,
    ) -> Plan:
        """Makes and caches a plan. With no `geometry`, the plan is PyTorch's own operator.

        `is_warm` says that the caller answers for warming PyTorch up before a capture.
        """
        # If a tuning replaces `self.plans` meanwhile, this plan must be dropped with the old ones.
        plans, tally, plan = self.plans, self.tally(a, b, geometry), by_pytorch
        if not geometry:
            plan = Stock(by_pytorch, tally, "tilecast has no kernel for these operands")
        elif not (chooser := self.chooser_if_usable(a.device)):
            plan = Stock(by_pytorch, tally, "the device cannot be opened")
        elif self.promises_kernel(chooser, geometry.problem):
            self.has_promised, is_final = True, chooser.tune_if_new(geometry.problem)
            plan = waiting_plan(geometry, chooser, by_pytorch, tally)
            if not is_final:
                return plan
        elif reason := self.why_unchanging(chooser):
            plan = Stock(by_pytorch, tally, reason)
        else:
            plan = Takeover(geometry, chooser, by_pytorch, tally, is_warm)
        with self._lock:
            plan = plans.setdefault(key, plan)
            if len(plans) > MOST_PLANS:
                plans.popitem(last=False)
        return plan

    def tally(self, a: Tensor, b: Tensor, geometry: Geometry | None) -> Tally:
        if len(self.tallies) >= MOST_PLANS:
            return self.tallies.setdefault(("any", "further problems"), Tally())
        name = geometry.problem if geometry else f"{list(a.shape)} by {list(b.shape)} {a.dtype}"
        return self.tallies.setdefault((str(a.device), str(name)), Tally())

    def add_shortcut(self, key: Key, tally: Tally | None) -> None:
        if len(self.shortcuts) >= MOST_PLANS:
            self.shortcuts.clear()
        self.shortcuts[key] = tally

    def why_not_with_gradients(
        self, place: torch.device, problems: Sequence[Problem]
    ) -> str | None:
        """Why a call whose passes compute these problems is left whole to PyTorch's autograd.

        The answer must not change as kernels become ready, because checkpointing repeats a call
        and expects it to save the same tensors.
        """
        if not (chooser := self.chooser_if_usable(place)):
            return "the device cannot be opened"
        forward = problems[0]
        if self._policy.mode != "predict" or self.promises_kernel(chooser, forward):
            return None
        is_cpu = chooser.device.engine.hardware.is_cpu
        if isinstance(forward, Gemm) and not is_cpu:
            is_long = chooser.gains.is_long(forward, _LONG_WITH_GRADIENTS_US)
            return None if is_long else "too short to repay gradients through Python"
        found = (chooser.timed_offers(each, None) for each in problems)
        offers = (offer for each in found if each for offer in each.best_first)
        if any(is_cpu or offer.repays_launch(forward) for offer in offers):
            return None
        return "no tuning has shown a gain"

    def forget_plans(self) -> None:
        self.plans, self.shortcuts = OrderedDict(), {}
        end_layer_shortcuts()

    def promises_kernel(self, chooser: Chooser, problem: Problem) -> bool:
        """Whether the user has asked for tilecast's pick, even if a call must wait for it."""
        if self._always or chooser.is_pytorch_filtered_out(problem):
            return True
        forms = filter(None, (problem, without_bias(problem)))
        return self._is_pinned(chooser) and any(map(chooser.device.engine.stored_winner, forms))

    def why_unchanging(self, chooser: Chooser) -> str | None:
        """Why no kernel may take over from PyTorch's while the program runs."""
        if self._is_pinned(chooser):
            return "the frozen files have no winner for it"
        return "deterministic algorithms are on" if _get_deterministic_algorithms() else None

    def _is_pinned(self, chooser: Chooser) -> bool:
        return chooser.device.is_pinned and self._policy.mode == "predict"


_planner = Planner(Policy.checked(torch_mode()))


def current_planner() -> Planner:
    return _planner


def plan_key(
    name: object, a: Tensor, b: Tensor, bias: Tensor | None, more: Sequence[Tensor]
) -> Key:
    """Returns all that a plan depends on."""
    dtype = a.dtype
    return (
        name, a.shape, a.stride(), dtype, a.device, b.shape, b.stride(), b.dtype, b.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        more and tuple([(each.shape, each.dtype, each.device) for each in more]),
        dtype is _FLOAT32 and (uses_tf32(), torch.get_num_threads()),
        _get_deterministic_algorithms(),
    )  # fmt: skip


def plan_of(name: str, a: Tensor, b: Tensor, bias: Tensor | None, *scales: Tensor) -> Plan:
    """Returns the cached plan of a product."""
    require_storage(a, b, bias, *scales)
    key = plan_key(name, a, b, bias, scales)
    return _planner.plans.get(key) or _planner.plan(key, name, a, b, bias, *scales)


def run(name: str, a: Tensor, b: Tensor, bias: Tensor | None, *scales: Tensor) -> Tensor:
    return plan_of(name, a, b, bias, *scales)(a, b, bias, *scales)


def run_fused(
    name: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    epilogue: tuple[str, ...],
    by_pytorch: Plan,
    residual: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """Computes a product and its epilogue. `by_pytorch` does the same with PyTorch's operators.

    `up` is the second weight of a `swiglu_pair`. It or the `residual` follows the bias.
    """
    more = tuple([each for each in (up, residual) if each is not None])
    require_storage(a, b, bias, *more)
    key = plan_key((name, epilogue), a, b, bias, more)
    if not (plan := _planner.plans.get(key)):
        geometry = (bare := served_geometry(name, a, b, bias)) and bare.fused(epilogue)
        if geometry and more:
            shape = geometry.shape if up is None else b.shape
            is_alike = is_served(a, more[0], None) and (up is None or b.is_contiguous())
            geometry = geometry if is_alike and more[0].shape == shape else None
        plan = _planner.plan_for(key, a, b, geometry, by_pytorch, is_warm=True)
    return plan(a, b, bias, *more)


def predicted_us(problem: Gemm, place: torch.device) -> tuple[float, float]:
    """PyTorch's time for just the product and its bias, and the best kernel's for the problem.

    Each is infinite if it cannot be predicted.
    """
    if chooser := _planner.chooser_if_usable(place):
        with suppress(TilecastError):
            if baseline := chooser.gains.pytorchs(problem):
                return baseline.predicted_us or math.inf, chooser.gains.least_us(problem, baseline)
    return math.inf, math.inf


def may_take_over(place: torch.device) -> bool:
    """Whether the settings let a product leave PyTorch's way for a gain."""
    chooser = _planner.chooser_if_usable(place)
    return bool(chooser and not _planner.why_unchanging(chooser))


def expected_gain(problem: Gemm, place: torch.device) -> float:
    """PyTorch's time over that of the kernel that would replace it, or else 1.

    That kernel begins to compile in the background. If the user has asked for tilecast's pick
    whatever it gains, the answer is infinite.
    """
    if not (chooser := _planner.chooser_if_usable(place)):
        return 1.0
    if _planner.promises_kernel(chooser, problem):
        return math.inf
    if _planner.why_unchanging(chooser):
        return 1.0
    chooser.tune_if_new(problem)
    offers = chooser.timed_offers(problem, None) or chooser.predicted_offers(problem, at_once=True)
    for offer in offers.best_first if offers else ():
        with suppress(CandidateError, TilecastError):
            chooser.device.compiler.request(Job(problem, offer.candidate))
            return offer.gain or 1.0
    return 1.0


def wait() -> None:
    """Waits for the kernels that are compiling in the background."""
    for chooser in _planner.choosers:
        chooser.device.compiler.wait()


def served_geometry(name: str, *operands: Tensor | None) -> Geometry | None:
    """Returns the GEMM that computes a product, or None if the call is left to PyTorch."""
    a, b, bias, *scales = operands
    assert a is not None and b is not None
    if scales:
        check_scaled(a, b, bias, *scales)
    if not (is_served_scaled(a, b) if scales else is_served(a, b, bias)):
        return None
    is_tf32 = a.dtype == _FLOAT32 and a.is_cuda and uses_tf32()
    return geometry_of(name, a, b, bias, "tf32" if is_tf32 else a.dtype)


# Called once the settings have changed.
after_configure: list[Callable[[], None]] = []


def configure(
    mode: str = "predict",
    *,
    store: StoreChoice = None,
    frozen: Frozen = None,
    k: int | Literal["auto"] = 5,
    budget_s: float | None = None,
    always: bool = False,
) -> None:
    """Replaces all the settings, for every thread and device.

    In `predict` mode no call is ever timed. In `guided` and `full` mode, the first call in each
    bucket of sizes is tuned, as by `Selector.tune` with `k` and `budget_s`. `store` and `frozen`
    are those of `Selector.for_device`. With `always`, a call runs tilecast's pick even if it must
    wait for its compile, and even if PyTorch's operator might be faster.
    """
    global _planner
    policy = Policy.checked(mode, k, budget_s)
    _planner = Planner(policy, *_checked_places(store, frozen), always)
    end_layer_shortcuts()
    for listener in after_configure:
        listener()


def tune_queued() -> list[TuneResult]:
    """Tunes the shapes that were met during graph capture. Capture again to use the winners."""
    if results := [result for chooser in _planner.choosers for result in chooser.tune_queued()]:
        _planner.forget_plans()
    return results


def usage() -> Usage:
    """How much has been tuned, queued and planned since the last `configure`."""
    choosers = _planner.choosers
    tunings, queued = sum(c.tunings for c in choosers), sum(len(c.queued) for c in choosers)
    return Usage(tunings, queued, len(_planner.plans))


def _checked_places(store: StoreChoice, frozen: Frozen) -> tuple[StoreChoice, Frozen]:
    """Checks the paths at once. Devices open later, so an error would surface inside a model."""
    listed = [] if frozen is None else listed_paths(frozen)
    files = [absolute_path(each, "the frozen file") for each in listed]
    for file in files:
        read_frozen(file)
    folder = store if store is None or store is False else absolute_path(store, "the store")
    return folder, None if frozen is None else files
