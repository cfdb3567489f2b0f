"""The ranker of grouped GEMMs, and its times as arrays for any list of the servers' configs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_with_id, families_of
from tilecast.kernels.family import Family
from tilecast.kernels.grouped.blocks import Blocks, block_conditions
from tilecast.kernels.grouped.family import GroupedFamily, blocks_of
from tilecast.kernels.grouped.problem import WIDEST_TILE, GroupedGemm
from tilecast.kernels.grouped.recorded import RecordedKernel
from tilecast.kernels.grouped.routed import routed_family
from tilecast.kernels.grouped.routing import TILE_HEIGHTS
from tilecast.kernels.tiling import Column, Condition
from tilecast.predictor.analytical.grouped import (
    GroupedCost,
    Rates,
    Work,
    grouped_cost,
    rates_of,
    work_numbers,
    work_of,
)
from tilecast.predictor.correction import Corrections
from tilecast.predictor.measurements import in_order
from tilecast.predictor.network import Floats, Network
from tilecast.predictor.program import Program, stacked
from tilecast.predictor.ranker import Breakdown, CandidateOptions, Ranked, Solutions
from tilecast.predictor.residual.grouped_features import (
    INPUTS,
    REACH,
    config_features,
    grouped_features,
)
from tilecast.predictor.residual.model import ResidualModel
from tilecast.predictor.residual.ranker import (
    CostTable,
    ResidualRanker,
    Rows,
    analytical_uncertainty,
)
from tilecast.predictor.residual.shipped import networks_for, shipped_model
from tilecast.predictor.selection import FIRST_PICKS, Answers, behind
from tilecast.predictor.shortlist import Shortlist

GROUPED_KIND = "grouped"
# The first few picks are the finalists, which one network chooses from a shortlist of the
# analytical model's best. On recorded times, correcting all ranks no better.
_SHORTLIST, _FINALISTS = 48, FIRST_PICKS
_Kept = TypeVar("_Kept")


class _Predictor:
    """The times of some configs, for the problems of one `tiling_class`."""

    def __init__(
        self, blocks: Blocks, like: GroupedGemm, hardware: Hardware, networks: Sequence[Network]
    ) -> None:
        self._blocks, self._like, self._hardware, self._networks = blocks, like, hardware, networks

    @cached_property
    def _rates(self) -> Rates:
        return rates_of(self._blocks, self._like, self._hardware)

    @cached_property
    def _of_configs(self) -> Floats:
        return config_features(self._blocks, self._rates, self._like)

    @cached_property
    def _corrections(self) -> Corrections:
        uncertainty = analytical_uncertainty(self._hardware)
        networks = self._networks if len(self._blocks.stages) else ()
        return Corrections.trimmed(networks, INPUTS, uncertainty, self._of_configs.T)

    @cached_property
    def _inputs(self) -> Program:
        def model(work: Work) -> list[Column]:
            cost = self._cost(work)
            features = grouped_features(work, self._like, cost, self._hardware)
            return self._corrections.inputs(cost.total_us, features)

        return self._recorded(model)

    def shortlist(self, is_offered: Column, answers: Answers) -> Shortlist:
        """It chooses as if the cache kept every operand.

        Configs that differ only in their groups are then scored once, and are chosen together.
        """
        rates = self._rates._replace(launch_us=np.where(is_offered, self._rates.launch_us, np.inf))
        rest = (self._like.variant.itemsize, self._hardware, False)
        times = self._recorded(lambda work: [grouped_cost(rates, work, *rest).total_us])
        return Shortlist(times, self._inputs, self._corrections, answers, _SHORTLIST, _FINALISTS)

    def cost(self, problem: GroupedGemm) -> GroupedCost:
        return self._cost(work_of(problem))

    def features(self, problem: GroupedGemm, cost: GroupedCost) -> Floats:
        features = grouped_features(work_of(problem), self._like, cost, self._hardware)
        return stacked([*features, *self._of_configs], len(cost.total_us)).T

    def estimates(self, numbers: tuple[float, ...]) -> Floats:
        """Every config's time and its uncertainty, given the `work_numbers`."""
        rows = np.arange(len(self._blocks.stages))
        return self._corrections.apply(self._inputs.run(numbers, rows, None), rows)

    def _recorded(self, outputs: Callable[[Work], list[Column]]) -> Program:
        """A program that takes a problem's `work_numbers`."""
        count, sizes = len(self._blocks.stages), len(work_numbers(self._like))
        return Program(lambda *numbers: outputs(Work.of(numbers)), count, sizes)

    def _cost(self, work: Work) -> GroupedCost:
        return grouped_cost(self._rates, work, self._like.variant.itemsize, self._hardware)


def _networks(model: ResidualModel, hardware: Hardware) -> list[Network]:
    return [each for each in networks_for(model, hardware) if each.kind == GROUPED_KIND]


def _holds(conditions: Sequence[Condition]) -> NDArray[np.bool_]:
    holding: NDArray[np.bool_] = np.all([each.holds for each in conditions], axis=0)
    return holding


def _kept(cache: dict[Hashable, _Kept], key: Hashable, make: Callable[[], _Kept]) -> _Kept:
    return cache[key] if key in cache else cache.setdefault(key, make())


class Resources(NamedTuple):
    """What a block of each config takes, estimated on the safe side."""

    shared_bytes: Column
    registers: Column
    spills: Column


class ConfigRanker:
    """Predicts any configs of a routed kernel, given as an array for each knob.

    It makes no candidates, which for the servers' 40,000 would take longer than predicting them.
    With `tma`, the kernel loads weights by TMA where vLLM's does.
    """

    def __init__(
        self,
        hardware: Hardware,
        configs: Mapping[str, ArrayLike],
        model: ResidualModel | None = None,
        tma: bool = False,
    ) -> None:
        self._hardware, self._family = hardware, routed_family(hardware, tma)
        if hardware.is_cpu or not hardware.speeds:
            raise InvalidInputError(f"{hardware.name} is no GPU whose speeds are described")
        if missing := [name for name in self._family.knobs if name not in configs]:
            raise InvalidInputError(f"the configs have no {missing[0]}")
        self._knobs = {name: np.asarray(configs[name], np.int64) for name in self._family.knobs}
        self._networks = _networks(model or shipped_model(hardware), hardware)
        self._classes: dict[Hashable, tuple[Blocks, Rows, _Predictor]] = {}

    def times_us(self, problem: GroupedGemm) -> NDArray[np.float64]:
        """Each config's predicted time. It is infinite where the config cannot run."""
        blocks, usable, predictor = self._of(problem)
        times = np.full(len(blocks.stages), np.inf)
        times[usable] = predictor.estimates(work_numbers(problem))[0]
        return times

    def resources(self, problem: GroupedGemm) -> Resources:
        blocks = self._of(problem)[0]
        return Resources(blocks.tiling.shared_bytes, blocks.tiling.registers, blocks.spills)

    def _of(self, problem: GroupedGemm) -> tuple[Blocks, Rows, _Predictor]:
        hardware, heights = self._hardware, self._knobs["block_m"]

        def describe() -> tuple[Blocks, Rows, _Predictor]:
            if refusal := self._family.refusal(problem, hardware):
                raise InvalidInputError(f"a routed kernel cannot run {problem}: {refusal}")
            blocks = self._family.blocks(self._knobs, problem, hardware).spread(len(heights))
            fits = _holds(block_conditions(blocks, problem, hardware))
            usable = np.flatnonzero(fits & np.isin(heights, TILE_HEIGHTS))
            predictor = _Predictor(blocks.where(usable), problem, hardware, self._networks)
            return blocks, usable, predictor

        return _kept(self._classes, problem.tiling_class, describe)


class GroupedCostTable(CostTable):
    """The `CostTable` of one `tiling_class`. The candidates' order settles ties."""

    def __init__(
        self,
        like: GroupedGemm,
        candidates: Sequence[Candidate],
        hardware: Hardware,
        networks: Sequence[Network],
    ) -> None:
        super().__init__(candidates, networks, analytical_uncertainty(hardware))
        blocks = blocks_of(candidates, like, hardware)
        self.shared_bytes = blocks.tiling.shared_bytes.astype(np.int64).tolist()
        self._conditions = block_conditions(blocks, like, hardware)
        self._applies = _holds(self._conditions)
        self._predictor = _Predictor(blocks, like, hardware, networks) if hardware.speeds else None
        self._last: tuple[GroupedGemm, tuple[Floats, ...]] | None = None

    def top(self, problem: GroupedGemm, k: int) -> Solutions:
        if k > FIRST_PICKS or not self._predictor:
            return super().top(problem, k)
        return self._shortlist.top(problem, k, work_numbers(problem))

    def applies(self, problem: GroupedGemm) -> NDArray[Any]:
        return self._applies

    def conditions(self, problem: GroupedGemm) -> list[Condition]:
        return self._conditions

    def ranked(self, problem: GroupedGemm, rows: Rows) -> Ranked:
        times, uncertainties, unraised = self._estimates(problem)
        rows = rows[self._applies[rows] & (times[rows] > 0)]
        order = rows[np.lexsort((rows, unraised[rows], times[rows]))]
        return Ranked(order, times[order], uncertainties[order])

    def predict(self, problem: GroupedGemm, row: int) -> tuple[float, float] | tuple[None, None]:
        time_us, uncertainty = (float(each[row]) for each in self._estimates(problem)[:2])
        return (time_us, uncertainty) if time_us else (None, None)

    def cost(self, problem: GroupedGemm) -> GroupedCost | None:
        return self._predictor.cost(problem) if self._predictor else None

    def in_analytical_order(self, problem: GroupedGemm, cost: GroupedCost, rows: Rows) -> Rows:
        ordered: Rows = rows[np.lexsort((rows, cost.total_us[rows]))]
        return ordered

    def features(self, problem: GroupedGemm, cost: GroupedCost, rows: Rows) -> Floats:
        assert self._predictor
        return self._predictor.features(problem, cost)[rows]

    @cached_property
    def _shortlist(self) -> Shortlist:
        assert self._predictor
        answers = Answers(self.candidates, self.shared_bytes)
        return self._predictor.shortlist(self._applies & ~self._last_resort, answers)

    def _estimates(self, problem: GroupedGemm) -> tuple[Floats, ...]:
        """The times, their uncertainties, and the times before any was put behind the first picks.

        With no model the times are 0. A search asks about one problem many times over.
        """
        if not self._predictor:
            return (np.zeros(len(self.candidates)),) * 3
        if (last := self._last) is None or last[0] != problem:
            numbers = work_numbers(problem)
            unraised, uncertainties = self._predictor.estimates(numbers)
            times = behind(unraised, self._shortlist.finalists(numbers))
            last = self._last = problem, (times, uncertainties, unraised)
        return last[1]


class GroupedRanker(ResidualRanker):
    """It predicts any `GroupedFamily`, so a server's own kernel shares the model of ours."""

    hidden, members, reach = (64, 32), 4, REACH
    leading = 200

    def __init__(self, model: ResidualModel, hardware: Hardware, options: CandidateOptions) -> None:
        super().__init__(model, hardware, options)
        offered = families_of(GroupedGemm.op, hardware) if options.ours is None else []
        self.families: Sequence[Any] = list(filter(options.has, offered))
        if offered and not self.families:
            # A replayed table that has none of ours may have the recorded kernel.
            self.families = list(filter(options.has, [RecordedKernel()]))
        self._networks = _networks(model, hardware)
        self._own = {each: None for each in options.own if self.models(each.family)}
        self._offered: dict[Hashable, CostTable] = {}
        self._by_shortcut: dict[Hashable, CostTable] = {}
        self._added: dict[Hashable, CostTable] = {}

    def candidates(self, problem: GroupedGemm | None = None) -> Sequence[Candidate]:
        return self.table(problem).candidates if problem else ()

    def rank(self, problem: GroupedGemm, k: int) -> Solutions:
        # This is a lookup's hot path. These few values decide the `tiling_class`.
        key = (
            problem.dtype,
            problem.scaling,
            gcd(problem.n, WIDEST_TILE),
            gcd(problem.k, WIDEST_TILE),
        )
        if (table := self._by_shortcut.get(key)) is None:
            table = self._by_shortcut[key] = self.table(problem)
        return table.top(problem, k)

    def table(self, problem: GroupedGemm, wanted: Candidate | None = None) -> CostTable:
        key = problem.tiling_class
        table = _kept(self._offered, key, lambda: self._new_table(problem))
        if wanted is None or wanted in table.rows or not self.models(wanted.family):
            return table
        if wanted in self._own:
            return _kept(self._added, key, lambda: self.table_among(problem, self._own))
        # A stored winner need not be among those that are offered.
        return self.table_among(problem, [wanted])

    def table_among(self, problem: GroupedGemm, candidates: Collection[Candidate]) -> CostTable:
        families: set[Any] = {each.family for each in candidates}
        running = {f for f in families if self.models(f) and not f.refusal(problem, self.hardware)}
        known = (c for c in candidates if c.family in running and c.values[0] in TILE_HEIGHTS)
        return GroupedCostTable(problem, in_order(known), self.hardware, self._networks)

    def network_kind(self, problem: GroupedGemm) -> str:
        return GROUPED_KIND

    def untrained_uncertainty(self) -> float:
        return analytical_uncertainty(self.hardware)

    def models(self, family: Family) -> bool:
        return isinstance(family, GroupedFamily)

    def find(self, id: str) -> Candidate | None:
        return candidate_with_id(id, self.families)

    def breakdown(self, problem: GroupedGemm) -> Breakdown:
        refusing = (each for each in self.families if each.refusal(problem, self.hardware))
        return super().breakdown(problem)._replace(stand_ins=[f.sweep()[0] for f in refusing])

    def note(self, problem: GroupedGemm) -> str | None:
        refusals = [each.refusal(problem, self.hardware) for each in self.families]
        if refusals and all(refusals):
            return f"{self.families[0].name} cannot run it: {refusals[0]}"
        has_own = any(each.family.operation == problem.op for each in self.options.own)
        return None if refusals or has_own else "the chosen candidates include no grouped kernel"

    def _new_table(self, problem: GroupedGemm) -> CostTable:
        if not self._offered:
            self.model.warn_of(self.model.other_versions(self.families)[:1])
        candidates = [
            Candidate(family, values)
            for family in self.families
            if not family.refusal(problem, self.hardware)
            for values in family.space(problem, self.hardware)
        ]
        return GroupedCostTable(problem, candidates, self.hardware, self._networks)
