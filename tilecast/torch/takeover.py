"""One kind of call, which runs on PyTorch until a better kernel is ready and has been checked."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tilecast.bench.compile.cache_filler import Job
from tilecast.bench.failures import CandidateError
from tilecast.hardware_models.errors import TilecastError, describe_error, warn
from tilecast.kernels.gemm.problem import Gemm
from tilecast.torch.chooser import Chooser
from tilecast.torch.comparison import Comparison
from tilecast.torch.gains import LONG_US, Offer, is_decoding
from tilecast.torch.geometry import Geometry
from tilecast.torch.launching import Plan, kernel_plan
from tilecast.torch.reporting import Tally
from tilecast.torch.waiting import waiting_plan

# On the CPU, a kernel must beat PyTorch by this factor, in the median of this many calls.
_LEAST_CPU_GAIN, _CPU_RACES = 1.05, 5
# A GPU works while the host does, and a CPU does not.
_LONG_ON_CPU_US = 1000
_SHORT = "too short to repay our launch, except in a captured graph"


class Takeover:
    """A `Plan`. Each call takes what steps it can towards the best kernel, and waits for none."""

    def __init__(
        self, geometry: Geometry, chooser: Chooser, by_pytorch: Plan, tally: Tally, is_warm: bool
    ) -> None:
        """`is_warm` says that the caller answers for warming PyTorch up before a capture."""
        self._is_warm, self._op = is_warm, geometry.problem.op
        self._geometry, self._chooser, self._by_pytorch = geometry, chooser, by_pytorch
        self._device, self.tally = chooser.device, tally
        self._is_cpu = chooser.device.engine.hardware.is_cpu
        self._kernel: Plan | None = None
        self._runs_eagerly, self._eager_saving_us = False, 0.0
        # What the latest call is thought to have saved. A graph's replays make that unbounded.
        self.last_saving_us = 0.0
        # The offers that would beat what runs, best first. None until the problem is weighed.
        self._offers: list[Offer] | None = None
        self._tickets: dict[Offer, Hashable] = {}
        self._built: dict[Offer, Plan] = {}
        self._on_trial: tuple[Offer, Comparison] | None = None
        # On the CPU, PyTorch's time and the kernel's in each check.
        self._races_s: list[tuple[float, float]] = []
        self._calls_to_skip = self._fruitless_checks = 0
        self._is_settled = self._is_held = self._has_read_store = False
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether every call outside a graph will go straight to PyTorch."""
        return self._is_settled and not self._runs_eagerly

    @property
    def is_pytorchs(self) -> bool:
        """Whether that holds inside a graph too."""
        return self._is_settled and self._kernel is None

    @cached_property
    def hides_host_time(self) -> bool:
        """Whether it lasts so long that a few more microseconds on the host do not matter."""
        problem, least_us = self._geometry.problem, _LONG_ON_CPU_US if self._is_cpu else LONG_US
        if is_decoding(problem) and not self._is_cpu:
            return False
        return isinstance(problem, Gemm) and self._chooser.gains.is_long(problem, least_us)

    def __call__(self, *operands: Any) -> Tensor:
        device, tally = self._device, self.tally
        if is_captured := device.is_capturing():
            self._chooser.allowance.refill()
        self.last_saving_us = math.inf if is_captured else self._eager_saving_us
        if not (self._is_settled or (is_captured and self._is_held)):
            # A capture's first call may take a step. The rest of the graph gets what that one got.
            self._is_held = is_captured
            if (result := self._try_step(operands, is_captured)) is not None:
                tally.on_pytorch += 1
                return result
        if (kernel := self._kernel) and (is_captured or self._runs_eagerly):
            tally.on_kernel += 1
            return kernel(*operands)
        if not (self._is_warm or device.may_call_pytorch(self._op, is_captured)):
            return self._without_warm_up(*operands)
        tally.on_pytorch += 1
        return self._by_pytorch(*operands)

    @cached_property
    def _without_warm_up(self) -> Plan:
        return waiting_plan(self._geometry, self._chooser, self._by_pytorch, self.tally)

    def _try_step(self, operands: tuple[Any, ...], is_captured: bool) -> Tensor | None:
        """Returns PyTorch's result if the step computed it, for a check."""
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return None
        # While one thread takes a step, the others run what there is.
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._offers is None:
                self._weigh(is_captured)
            if self._on_trial:
                self._judge(*self._on_trial)
            result = None if self._on_trial else self._try_offers(operands, is_captured)
            self._is_settled = self._offers == []
            return result
        finally:
            self._lock.release()

    def _weigh(self, is_captured: bool) -> None:
        chooser, problem = self._chooser, self._geometry.problem
        offers = None
        if not self._has_read_store:
            if not chooser.tune_if_new(problem):
                return self._say("it was met in a capture, and waits to be tuned")
            self._has_read_store = True
            offers = chooser.timed_offers(problem, self._geometry.unfused)
        # A predicted pick could not be checked, and asking the library might spoil the capture.
        if is_captured and not offers:
            return self._say("it was not weighed before the capture; warm up first")
        if not (offers := offers or chooser.predicted_offers(problem)):
            return self._say("not weighed yet, since the time for choosing is rationed")
        self._offers = list(offers.best_first)
        if self._geometry.needs_copy:
            self._offers.clear()
            return self._say("a kernel would need a dense copy of an operand")
        return self._say(offers.why_none)

    def _try_offers(self, operands: tuple[Any, ...], is_captured: bool) -> Tensor | None:
        """Adopts or checks the best offer that is ready."""
        for offer in list(self._offers or ()):
            try:
                if not (kernel := self._build(offer)):
                    self._say("a better kernel is compiling")
                # The bias makes a convolution another binary than the one that a search checked.
                elif offer.is_checked and not self._is_cpu and not self._geometry.adds_bias:
                    self._adopt(offer)
                    return None
                elif is_captured:
                    self._say("its kernel was not checked before the capture; warm up first")
                else:
                    return self._check(offer, kernel, operands)
            except (CandidateError, TilecastError) as error:
                why = error.failure.reason if isinstance(error, CandidateError) else str(error)
                self._drop(offer, f"{offer.candidate.kernel} cannot run: {why}")
        return None

    def _build(self, offer: Offer) -> Plan | None:
        """Returns the offer's plan, or None while it compiles."""
        geometry, compiler = self._geometry, self._device.compiler
        if offer not in self._tickets:
            options = (("bias", True),) if geometry.adds_bias else ()
            self._tickets[offer] = compiler.request(Job(geometry.problem, offer.candidate, options))
        if offer not in self._built and compiler.is_ready(self._tickets[offer]):
            self._built[offer] = kernel_plan(geometry, self._device, offer.candidate)
        return self._built.get(offer)

    def _check(self, offer: Offer, kernel: Plan, operands: tuple[Any, ...]) -> Tensor:
        """Runs both the kernel and PyTorch's operator, and returns PyTorch's result."""
        self._say("its kernel is being checked")
        self._device.may_call_pytorch(self._op, is_captured=False)
        began = time.perf_counter()
        expected = self._by_pytorch(*operands)
        between = time.perf_counter()
        try:
            with torch.no_grad(), self._chooser.allowance.spending():
                found = kernel(*operands, blank=True)
                self._races_s.append((between - began, time.perf_counter() - between))
                is_tf32 = self._geometry.problem.parameters.get("dtype") == "tf32"
                self._on_trial = offer, Comparison(found, expected, operands[:2], is_tf32)
        # Whatever goes wrong, such as no memory for a second result, the call has its answer.
        except Exception as error:
            self._drop(offer, f"its kernel could not be checked: {describe_error(error)}")
        return expected

    def _judge(self, offer: Offer, comparison: Comparison) -> None:
        if (verdict := comparison.verdict) == "pending":
            return
        self._on_trial = None
        if verdict == "differs":
            self._drop(offer, reason := f"{offer.candidate.id} did not give PyTorch's result")
            warn(f"{self._geometry.problem} is not left to a kernel: {reason}")
        elif verdict == "proves nothing":
            self._calls_to_skip = 2**self._fruitless_checks - 1
            self._fruitless_checks += 1
        elif not self._is_cpu:
            self._adopt(offer)
        elif len(self._races_s) >= _CPU_RACES:
            self._end_cpu_race(offer)

    def _end_cpu_race(self, offer: Offer) -> None:
        """A search on the CPU does not time PyTorch, so the checks have done that."""
        pytorch_us, ours_us = (1e6 * statistics.median(x) for x in zip(*self._races_s, strict=True))
        if pytorch_us < _LEAST_CPU_GAIN * ours_us:
            self._drop(offer, "no faster than PyTorch when both were timed")
        else:
            self._adopt(offer, offer._replace(us=ours_us, pytorch_us=pytorch_us, is_timed=True))

    def _adopt(self, offer: Offer, as_timed: Offer | None = None) -> None:
        assert self._offers is not None
        del self._offers[self._offers.index(offer) :]
        self._kernel, offer = self._built[offer], as_timed or offer
        is_repaid = offer.repays_launch(self._geometry.problem) or self._geometry.saves_launches
        self._runs_eagerly = is_repaid or self._is_cpu
        if self._runs_eagerly and offer.us and offer.pytorch_us:
            self._eager_saving_us = offer.pytorch_us - offer.us
        self.tally.offer, self.tally.reason = offer, "" if self._runs_eagerly else _SHORT

    def _drop(self, offer: Offer, reason: str) -> None:
        assert self._offers is not None
        self._offers.remove(offer)
        self._say(reason)

    def _say(self, reason: str) -> None:
        if self._kernel is None:
            self.tally.offer, self.tally.reason = None, reason
