"""Timing every candidate on many problems."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tilecast.files.sweep_table import SweepTable
from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning, UnavailableError
from tilecast.hardware_models.paths import PathLike, user_path
from tilecast.kernels.operands import Problem, operation_of, without_alpha
from tilecast.kernels.trial import Trial
from tilecast.ledger import unbuildable_family
from tilecast.offers import Offers
from tilecast.request import Request
from tilecast.results import TuningError
from tilecast.selector import Selector
from tilecast.store.stored_trials import provenance_of

# Checking and sampling a candidate take about this long, beyond its own launches.
_OVERHEAD_US = 200.0


@dataclass(frozen=True)
class SweepProgress:
    total: int
    # Problems that the table had already, that this call timed, and that it could not.
    resumed: int
    swept: int = 0
    skipped: int = 0
    elapsed_s: float = 0.0
    # An estimate for the problems that are left. None until one has been timed.
    remaining_s: float | None = None

    @property
    def left(self) -> int:
        return self.total - self.resumed - self.swept - self.skipped


def sweep(
    selector: Selector,
    problems: Iterable[Problem],
    output: PathLike,
    *,
    budget_s: float | None = None,
    progress: Callable[[SweepProgress], None] | None = None,
) -> SweepProgress:
    """Times every candidate on each problem, and adds the rows to the table `output`.

    `selector` comes from `Selector.for_device`; its store keeps only the crashes. The
    table is saved after each problem, and problems that it has already are passed over. No
    problem is started that is expected to end after `budget_s` seconds.
    """
    started = time.monotonic()
    if budget_s is not None and not budget_s > 0:
        raise InvalidInputError(f"the budget is {budget_s!r} seconds; give more than 0")
    records, scope = selector._device().records, selector._scope()
    # No model describes the vendor's library, so its rows would train nothing.
    choice = selector._offers.choice._replace(vendor=None)
    offers = Offers(selector.hardware, selector.model, choice, whole_catalogue=True)
    wanted = dict.fromkeys(without_alpha(selector._settled(problem)) for problem in problems)
    if len(operations := set(map(operation_of, wanted))) > 1:
        raise InvalidInputError("a table holds GEMMs or convolutions; sweep each into its own")
    operation = next(iter(operations), "gemm")
    path = user_path(output, "the output")
    table = SweepTable(
        path, offers.families_of(operation), provenance_of(records.conditions_of(operation))
    )
    work = {}
    for problem in wanted:
        ranked = [
            each
            for each in offers.ranked(problem)
            if each.source != "last_resort" and scope.allows(each.candidate, problem)
        ]
        if not table.has(problem, [each.candidate for each in ranked]):
            work[problem] = sum((each.predicted_us or 0) + _OVERHEAD_US for each in ranked) or 1

    state = SweepProgress(len(wanted), len(wanted) - len(work))
    report = progress or (lambda state: None)
    report(state)
    work_left, work_done, measuring_s = sum(work.values()), 0.0, 0.0
    for problem, amount in work.items():
        expected_s = amount * measuring_s / work_done if work_done else 0.0
        if budget_s and time.monotonic() - started + expected_s > budget_s:
            break
        work_left -= amount
        if (spent_s := _sweep_one(selector, offers, problem, table)) is None:
            state = replace(state, skipped=state.skipped + 1)
        else:
            work_done, measuring_s = work_done + amount, measuring_s + spent_s
            remaining_s = max(work_left, 0) * measuring_s / work_done
            state = replace(state, swept=state.swept + 1, remaining_s=remaining_s)
        report(state := replace(state, elapsed_s=time.monotonic() - started))
    return replace(state, elapsed_s=time.monotonic() - started)


def _sweep_one(
    selector: Selector, offers: Offers, problem: Problem, table: SweepTable
) -> float | None:
    """The seconds spent measuring, or None if the problem had to be passed over."""
    request = Request(None, "full", selector._scope(), uses_store=False)
    try:
        with selector._device_lock:
            result = selector._device().measure(problem, offers, request)
    except (InvalidInputError, TuningError) as error:
        _require_toolchain(getattr(error, "trials", ()))
        _pass_over(problem, error)
        return None
    _require_toolchain(result.trials)
    # Such rows would be trained on, and never taken again.
    if result.busy or result.source != "measured" or any(t.temporary for t in result.trials):
        _pass_over(problem, result.incomplete or "the GPU was busy")
        return None
    table.add(problem, result.trials)
    return result.measure_s


def _pass_over(problem: Problem, cause: object) -> None:
    warnings.warn(f"passing over {problem}: {cause}", TilecastWarning, stacklevel=1)


def _require_toolchain(trials: Iterable[Trial]) -> None:
    if failed := unbuildable_family(list(trials)):
        raise UnavailableError(f"no {failed.kernel} kernel builds; mend: {failed.reason}")
