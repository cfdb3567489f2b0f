"""The ranker of tilecast's convolution kernels. Each problem has candidates of its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_with_id, families_of
from tilecast.kernels.conv.choice import Choice
from tilecast.kernels.conv.family import ALGORITHMS, BestGemms, Offer
from tilecast.kernels.conv.problem import DIRECTIONS, Conv
from tilecast.kernels.family import Family
from tilecast.kernels.tiling import Column
from tilecast.predictor.analytical.conv import ROWS, ConvCost, costs_on, offers_of
from tilecast.predictor.correction import Corrections
from tilecast.predictor.measurements import in_order
from tilecast.predictor.network import Floats, Network
from tilecast.predictor.program import Program, columns_of, stacked
from tilecast.predictor.ranker import (
    Breakdown,
    CandidateOptions,
    Ranked,
    Solutions,
)
from tilecast.predictor.residual.conv_features import (
    CANDIDATE_NUMBERS,
    INPUTS,
    PROBLEM_NUMBERS,
    REACH,
    conv_features,
    of_problem,
)
from tilecast.predictor.residual.conv_gemms import InnerGemms
from tilecast.predictor.residual.model import CONV_KIND, ResidualModel
from tilecast.predictor.residual.ranker import (
    CostTable,
    ResidualRanker,
    analytical_uncertainty,
)
from tilecast.predictor.residual.shipped import networks_for
from tilecast.predictor.selection import FIRST_PICKS, Answers, behind

_CACHED_PROBLEMS = 256
# The analytical model's error on convolutions over that on GEMMs, measured on an H100.
_WIDENING = 1.55
# The first picks are among so many that one network of the ensemble puts first.
_FINALISTS = 12


class _Predictor:
    """The times of any convolution's candidates, on a device whose speeds are described."""

    def __init__(self, hardware: Hardware, networks: Sequence[Network]) -> None:
        self.costs, self._hardware = costs_on(hardware), hardware
        self.corrections = Corrections.trimmed(networks, INPUTS, _uncertainty(hardware))

    def inputs(self, problem: Conv, choices: Sequence[Choice], table: Floats) -> Floats:
        """What the corrections take, given the choices' costs."""
        features = [each.features for each in choices]
        return self._inputs.run(of_problem(problem, self._hardware), None, table, features)

    @cached_property
    def _inputs(self) -> Program:
        def model(*given: Column) -> list[Column]:
            cost = ConvCost.of(given[PROBLEM_NUMBERS:-CANDIDATE_NUMBERS])
            features = conv_features(given[:PROBLEM_NUMBERS], given[-CANDIDATE_NUMBERS:], cost)
            return self.corrections.inputs(cost.total_us, features)

        return Program(model, 1, PROBLEM_NUMBERS, len(ROWS) + CANDIDATE_NUMBERS)


def _choices(offers: Sequence[Offer]) -> list[Choice]:
    choices: list[Choice] = []
    for each in offers:
        choices += each.choices
    return choices


class ConvRanker(ResidualRanker):
    """Keeps the cost tables of the most recent problems."""

    hidden, members, reach = (96, 48), 4, REACH

    def __init__(self, model: ResidualModel, hardware: Hardware, options: CandidateOptions) -> None:
        super().__init__(model, hardware, options)
        offered = families_of(Conv.op, hardware) if options.ours is None else []
        self.families: Sequence[Any] = list(filter(options.has, offered))
        self._networks = [each for each in networks_for(model, hardware) if each.kind == CONV_KIND]
        self._predictor = _Predictor(hardware, self._networks) if hardware.speeds else None
        self._cached_table = lru_cache(_CACHED_PROBLEMS)(self._new_table)

    def candidates(self, problem: Conv | None = None) -> Sequence[Candidate]:
        return self.table(problem).candidates if problem else ()

    def rank(self, problem: Conv, k: int) -> Solutions:
        """The first picks, without listing the long shots. A longer answer needs the table."""
        if k <= FIRST_PICKS and (predictor := self._predictor):
            offers = self._offers(problem, contenders_only=True)
            if len(choices := _choices(offers)) >= FIRST_PICKS:
                inputs = predictor.inputs(problem, choices, predictor.costs.table(offers))
                estimates = predictor.corrections.apply(inputs, None, _FINALISTS)
                candidates = [each.candidate for each in choices]
                answers = Answers(candidates, [each.shared_bytes for each in choices])
                return answers.top(problem, k, estimates, None)
        return super().rank(problem, k)

    def table(self, problem: Conv, wanted: Candidate | None = None) -> CostTable:
        table = self._cached_table(problem)
        # A stored winner, or the caller's own choice, need not be among those that are offered.
        if wanted and wanted not in table.rows and self.models(wanted.family):
            return self.table_among(problem, [wanted])
        return table

    def table_among(self, problem: Conv, candidates: Collection[Candidate]) -> CostTable:
        running = [c for c in in_order(candidates) if not c.why_not(problem, self.hardware)]
        running.sort(key=lambda each: ALGORITHMS.index(getattr(each.family, "algorithm", "")))
        return self._table_of(problem, offers_of(running, problem, self.hardware), running)

    def network_kind(self, problem: Conv) -> str:
        return CONV_KIND

    def untrained_uncertainty(self) -> float:
        return _uncertainty(self.hardware)

    def models(self, family: Family) -> bool:
        return family in families_of(Conv.op)

    def find(self, id: str) -> Candidate | None:
        return candidate_with_id(id, self.families)

    def breakdown(self, problem: Conv) -> Breakdown:
        present = {each.family for each in self.candidates(problem)}
        absent = (f for f in self.families if f.direction == problem.kind and f not in present)
        return super().breakdown(problem)._replace(stand_ins=[each.sweep()[0] for each in absent])

    def note(self, problem: Conv) -> str | None:
        if not problem.is_plain:
            return (
                "3-D and transposed convolutions run only through the vendor's library, on a GPU "
                "with PyTorch, and are ranked only by a model of a MIOpen find-db"
            )
        has_own = any(each.family.operation == Conv.op for each in self.options.own)
        if not (self.families or has_own or self.options.with_vendor):
            return "the chosen candidates include no convolution kernel"
        return None

    def _new_table(self, problem: Conv) -> ConvCostTable:
        offers = self._offers(problem, contenders_only=False)
        return self._table_of(problem, offers, [each.candidate for each in _choices(offers)])

    def _table_of(self, problem: Conv, offers: list[Offer], rows: list[Candidate]) -> ConvCostTable:
        return ConvCostTable(problem, rows, offers, self.hardware, self._networks, self._predictor)

    def _offers(self, problem: Conv, contenders_only: bool) -> list[Offer]:
        hardware, offers = self.hardware, []
        for family in self._by_direction[problem.direction]:
            if contenders_only and (family.last_resort or family.is_long_shot(problem, hardware)):
                continue
            if not family.refusal(problem, hardware):
                offers += family.offers(problem, hardware, self._best_gemms)
        return offers

    @cached_property
    def _by_direction(self) -> dict[str, list[Any]]:
        self.model.warn_of(self.model.other_versions(self.families)[:1])
        return {way: [f for f in self.families if f.direction == way] for way in DIRECTIONS}

    @cached_property
    def _best_gemms(self) -> BestGemms:
        return InnerGemms(self.hardware).best


def _uncertainty(hardware: Hardware) -> float:
    """The analytical model's uncertainty. A CPU's is only a guess, and wide enough already."""
    return analytical_uncertainty(hardware) * (1 if hardware.is_cpu else _WIDENING)


class ConvCostTable(CostTable):
    """The `CostTable` of one problem. All its candidates apply, and their order settles ties.

    There are few of them, so the correction is applied to them all.
    """

    # Measured on an H100.
    analytical_order_share = 0.64

    def __init__(
        self,
        problem: Conv,
        candidates: Sequence[Candidate],
        offers: Sequence[Offer],
        hardware: Hardware,
        networks: Sequence[Network],
        predictor: _Predictor | None,
    ) -> None:
        super().__init__(candidates, networks, _uncertainty(hardware))
        self._problem, self._hardware, self._predictor = problem, hardware, predictor
        self._table: Floats = np.zeros((len(ROWS), len(candidates)))
        if predictor:
            self._table = predictor.costs.table(offers)
        self._choices = _choices(offers)
        self.shared_bytes = [each.shared_bytes for each in self._choices]

    def ranked(self, problem: Any, rows: NDArray[np.intp]) -> Ranked:
        times, uncertainties, unraised = self._estimates
        rows = np.sort(rows[times[rows] > 0])
        order = rows[np.lexsort((unraised[rows], times[rows], self._last_resort[rows]))]
        return Ranked(order, np.maximum.accumulate(times[order]), uncertainties[order])

    def predict(self, problem: Any, row: int) -> tuple[float, float] | tuple[None, None]:
        time_us, uncertainty = (float(each[row]) for each in self._estimates[:2])
        return (time_us, uncertainty) if time_us else (None, None)

    def in_analytical_order(self, problem: Any, cost: ConvCost, rows: Column) -> NDArray[np.intp]:
        ordered: NDArray[np.intp] = rows[np.lexsort((rows, cost.total_us[rows]))]
        return ordered

    def features(self, problem: Any, cost: ConvCost, rows: Column) -> Floats:
        shared = np.array(of_problem(problem, self._hardware), np.float32)
        own = columns_of([each.features for each in self._choices])
        return stacked(conv_features(list(shared), list(own), cost), len(self.candidates)).T[rows]

    def cost(self, problem: Any) -> ConvCost | None:
        return ConvCost.of(self._table) if self._predictor else None

    @cached_property
    def _estimates(self) -> tuple[Floats, ...]:
        """The times, their uncertainties, and the times before any was put behind the first picks.

        With no model a time is 0.
        """
        problem, hardware, candidates = self._problem, self._hardware, self.candidates
        if not (self._predictor and candidates):
            return (np.zeros(len(candidates)),) * 3
        inputs = self._predictor.inputs(problem, self._choices, self._table)
        apply, last = self._predictor.corrections.apply, self._last_resort
        unraised, uncertainties = apply(inputs, None)
        unraised[last], uncertainties[last] = self._table[0, last], _uncertainty(hardware)
        families: list[Any] = [each.family for each in candidates]
        is_long_shot = np.array([each.is_long_shot(problem, hardware) for each in families])
        contenders = np.flatnonzero((unraised > 0) & ~(last | is_long_shot))
        if len(contenders) < FIRST_PICKS:
            return unraised, uncertainties, unraised
        screened = apply(inputs.take(contenders, -1), None, _FINALISTS)[0]
        raised = behind(unraised, contenders[np.isfinite(screened)])
        times = np.where(last | (unraised == 0), unraised, raised)
        return times, uncertainties, unraised
