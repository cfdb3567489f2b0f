"""The entry point: rank, confirm, remember and run."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from tilecast.hardware_models.descriptions import described
from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning, UnavailableError
from tilecast.hardware_models.hardware import Hardware
from tilecast.hardware_models.paths import PathLike
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import Gemm
from tilecast.lookup import Known, Lookup, checked_k
from tilecast.predictor.rankers import Rankers
from tilecast.predictor.solution import Solution
from tilecast.predictor.suitability import ModelChoice, chosen_model, given_model, warn_if_unsuited

if TYPE_CHECKING:
    from tilecast.bench.runtime import Runtime
    from tilecast.doubt import Forecast
    from tilecast.predictor.model import Model
    from tilecast.records import Records
    from tilecast.results import Refinement, TuneResult

MODES = ("guided", "full", "predict")
# After the model proves wrong, this many searches check it whether or not it surprises.
_PROBATION = 8


class Selector(Lookup):
    """Chooses kernels for one device. Safe to share between threads.

    `Selector("h100")` ranks for a described device, which need not be present. `hardware` is
    a name, the path of a TOML description, or a `Hardware`. `cus` is a budget of compute
    units, 0 for all. `candidates` narrows the catalogue. `model` is a file, a `Model`, "none"
    for the analytical model, or None for the shipped one. To tune and run, use `for_device`.
    """

    def __init__(
        self,
        hardware: PathLike | Hardware,
        *,
        cus: int = 0,
        candidates: Iterable[Candidate] | None = None,
        model: ModelChoice = None,
    ) -> None:
        whole = described(hardware)
        super().__init__(whole.with_budget(cus), chosen_model(model, whole), candidates)
        self._runtime: Runtime | None = None
        self._records: Records | None = None
        self._device_lock = threading.RLock()
        self._refit_lock = threading.Lock()
        self._probation = 0

    @classmethod
    def for_device(
        cls,
        device: str = "auto",
        store: PathLike | Literal[False] | None = None,
        frozen: PathLike | None = None,
        *,
        hardware: PathLike | Hardware | None = None,
        candidates: Iterable[Candidate] | None = None,
        model: ModelChoice = None,
    ) -> Self:
        """A selector that can tune and run, on `auto`, `cpu`, `cuda:N` or `replay:TABLE`.

        `store` is a folder: None for the user's default, False to keep results in memory.
        `frozen` is a read-only file of winners that lies under the store. `hardware` takes
        the place of the detected description. With no `model`, it is the store's refined one,
        or else the shipped one.
        """
        from tilecast.devices import open_runtime
        from tilecast.settings import Settings

        settings = Settings.from_environment()
        description = None if hardware is None else described(hardware)
        runtime = open_runtime(device, description, settings)
        folder = settings.store if store is None else store
        return cls._over(runtime, folder, frozen, candidates, model)

    @classmethod
    def _over(
        cls,
        runtime: Runtime,
        store: PathLike | Literal[False] = False,
        frozen: PathLike | None = None,
        candidates: Iterable[Candidate] | None = None,
        model: ModelChoice = None,
    ) -> Self:
        from tilecast.records import Records

        hardware = runtime.hardware
        selector = cls(hardware, candidates=candidates, model="none")
        selector._runtime = runtime
        records = selector._records = Records(runtime, store, frozen, selector._chosen)
        pinned = records.shelf.default_model(hardware) if model is None else given_model(model)
        if pinned.encoding:
            raise InvalidInputError(
                f"the model {pinned.id} knows its kernel only from a table, so it cannot tune or "
                "run it; rank with Selector(hardware, model=...) or `tilecast predict`"
            )
        warn_if_unsuited(pinned, hardware, records.provenance if runtime.is_real else None)
        selector._pin(pinned)
        # At exit the driver frees everything itself, and faster.
        weakref.finalize(selector, _close, runtime, records).atexit = False
        return selector

    def tune(
        self,
        problem: Gemm,
        k: int | Literal["auto"] = 5,
        mode: str = "guided",
        *,
        refresh: bool = False,
    ) -> TuneResult:
        """The best kernel, from the store if it has one.

        Otherwise `guided` times the model's top `k`, `full` times every candidate, and
        `predict` times none. `full` accepts only a full search's result from the store. With
        `k="auto"`, as many are timed as could still win. A guided search widens when its
        measurements contradict the model.
        `refresh` measures again, with the stored winner in the race.
        """
        from tilecast.results import TuneResult

        problem, count = self._gemm(problem), None if k == "auto" else checked_k(k)
        if mode not in MODES:
            raise InvalidInputError(f"unknown mode {mode!r}; use one of {', '.join(MODES)}")
        if refresh and mode == "predict":
            raise InvalidInputError("predict mode measures nothing; refresh with guided or full")
        best = self.find_top_solutions(problem, 1)
        if best and best[0].time_us and mode != "full" and not refresh:
            return TuneResult(best[0], "stored")
        if mode == "predict":
            if not best:
                why = best.note or "no candidate applies"
                raise InvalidInputError(f"nothing is predicted for {problem}: {why}; tune it")
            source = "stored" if best[0].source == "frozen" else "predicted"
            return TuneResult(best[0], source, note=best.note)
        with self._device_lock:
            # Another thread or process may have tuned it since that answer was cached.
            known = None if refresh else self._known(problem)
            if known and self._settles(problem, known, mode):
                result = TuneResult(self._known_solution(problem, known), "stored")
            else:
                result = self._measure(problem, count, mode)
            if result.winner not in best:
                self._forget_answers(problem)
            return result

    def refine(self) -> Refinement:
        """Refits the model to the store's trials on this device, which takes some seconds.

        This selector adopts the refit only if it is better on held-out problems, and the store
        only if it also beats the store's own. Stored and frozen winners stay as they are.
        """
        from tilecast.refinement import refine

        _, records = self._device()
        with self._refit_lock:
            outcome = refine(records.measurements(), self.hardware, self.model, records.shelf)
            if outcome.adopted:
                self._pin(outcome.model)
        return outcome

    def run(self, problem: Gemm, *, a: object = None, b: object = None, c: Any = None) -> Any:
        """Computes into `c` with the stored or predicted best kernel, and returns `c` when done.

        Operands are numpy, DLPack or device arrays, shaped as `layout` stores them.
        """
        problem, (runtime, _) = self._gemm(problem), self._device()
        reason = "no candidate applies"
        with self._device_lock:
            for solution in self._preferences(problem):
                if failed := runtime.build(problem, [solution.candidate], to_test=False):
                    reason = f"none builds ({failed[solution.candidate].reason})"
                    continue
                if solution.source == "last_resort":
                    _warn(f"{problem} runs on the slow last-resort kernel; tune it first")
                runtime.run(problem, solution.candidate, {"a": a, "b": b, "c": c})
                return c
        from tilecast.results import TuningError

        raise TuningError(f"cannot run {problem}: {reason}")

    def close(self) -> None:
        """Gives back device memory and closes the store. Using it again takes them again."""
        if self._runtime and self._records:
            with self._device_lock:
                _close(self._runtime, self._records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        model = f"{self.model.id} model" if self.hardware.speeds else "no model"
        return f"<Selector for {self.hardware.name}: {model}, {len(self.candidates)} candidates>"

    def _refit_is_due(self) -> bool:
        return bool(self.hardware.speeds) and self._device()[1].refit_is_due()

    def _pin(self, model: Model) -> None:
        # The whole catalogue, so that a stored result means the same under any model.
        self._use(Rankers(self.hardware, model, self._chosen, whole_catalogue=True))
        self._probation = 0

    def _device(self) -> tuple[Runtime, Records]:
        if self._runtime is None or self._records is None:
            raise UnavailableError(
                f"this selector only describes {self.hardware.name}; "
                "make one with Selector.for_device to tune or run"
            )
        return self._runtime, self._records

    def _known(self, problem: Gemm) -> Known | None:
        if self._records is None:
            return None
        usable = (k for k in self._records.winners(problem) if self._offers(problem, k.candidate))
        return next(usable, None)

    def _settles(self, problem: Gemm, known: Known, mode: str) -> bool:
        if known.time_us:
            return mode == "guided" or known.search == "full"
        # A frozen pick from another compiler or kernel version stands if it still builds.
        runtime, _ = self._device()
        return mode == "guided" and not runtime.build(problem, [known.candidate], to_test=False)

    def _preferences(self, problem: Gemm) -> Iterable[Solution]:
        yield from self.find_top_solutions(problem, 1)
        yield from self.find_all_solutions(problem)

    def _measure(self, problem: Gemm, k: int | None, mode: str) -> TuneResult:
        from tilecast.search import Search, unbuildable_family

        runtime, records = self._device()
        ranked = self._applicable(problem)
        search = Search(runtime, problem, ranked)
        if mode == "full" or not self.hardware.speeds:
            result = replace(search.full(), note=self._why_no_model())
        else:
            forecast, wary = self._forecast(problem, ranked), self._probation > 0
            result = search.guided(forecast, k, records.incumbents(problem), wary)
            self._probation = _PROBATION if search.model_was_wrong else self._probation - wary
        if failed := unbuildable_family(result.trials):
            _warn(f"no {failed.kernel} kernel builds, so nothing is stored; mend: {failed.reason}")
        else:
            records.save(problem, result)
        return result

    def _forecast(self, problem: Gemm, ranked: list[Solution]) -> Forecast:
        from tilecast.doubt import Forecast

        ranker = self._ranker(problem)
        cost = ranker.cost(problem)
        assert cost
        analytical = dict(zip(ranker.candidates, cost.total_us.tolist(), strict=True))
        return Forecast(ranked, analytical, ranker.order_share(ranked[0].uncertainty or 0))


def _warn(message: str) -> None:
    warnings.warn(message, TilecastWarning, stacklevel=3)


def _close(runtime: Runtime, records: Records) -> None:
    records.close()
    runtime.close()
