"""The ranker of tilecast's GEMM kernels, and its cost table for each variant."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import families_of
from tilecast.kernels.gemm.catalogue import candidates_for, whole_catalogue
from tilecast.kernels.gemm.family import tiling_of
from tilecast.kernels.gemm.problem import Gemm, Variant
from tilecast.kernels.tiling import (
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    Column,
    Condition,
    Tiling,
    hardware_conditions,
    problem_conditions,
)
from tilecast.predictor import selection
from tilecast.predictor.analytical.gemm import Cost, coefficients, cost, sizes_of
from tilecast.predictor.correction import Corrections, rough_exp2
from tilecast.predictor.network import Floats, Network
from tilecast.predictor.ranker import CandidateOptions, Ranked, Solutions
from tilecast.predictor.residual import gemm_features
from tilecast.predictor.residual.gemm_features import (
    FINALISTS,
    INPUTS,
    SHORTLIST,
    WIDTHS,
    kind_of,
    problem_features,
    schedule_features,
    static_features,
)
from tilecast.predictor.residual.model import ResidualModel
from tilecast.predictor.residual.ranker import CostTable, ResidualRanker, analytical_uncertainty
from tilecast.predictor.residual.shipped import networks_for


class GemmRanker(ResidualRanker):
    """Ranks the caller's candidates, or else those that the model has timed, or the catalogue."""

    hidden, members, reach, leading = WIDTHS[1:-1], 3, gemm_features.REACH, 48

    def __init__(self, model: ResidualModel, hardware: Hardware, options: CandidateOptions) -> None:
        super().__init__(model, hardware, options)
        self.families = families_of(Gemm.op, hardware)
        self._by_variant: dict[Variant, CostTable] = {}
        self._by_shortcut: dict[object, Callable[[Gemm, int], Solutions]] = {}

    def candidates(self, problem: Gemm | None = None) -> Sequence[Candidate]:
        return self.table(problem).candidates if problem else self._candidates(None)

    def rank(self, problem: Gemm, k: int) -> Solutions:
        # This is a lookup's hot path. These few values decide the variant, and take a quarter
        # of the time to work out.
        key: tuple[object, ...]
        try:
            m, n, depth, dtype, layout, _, _, beta = problem.cache_key
            key = (dtype, layout, layout[0] == "T" and m & 15, n & 15, depth & 15, not beta)
        except ValueError:  # It has options.
            key = problem.variant
        if (top := self._by_shortcut.get(key)) is None:
            top = self._by_shortcut[key] = self.table(problem).top
        return top(problem, k)

    def table(self, problem: Gemm, wanted: Candidate | None = None) -> CostTable:
        if refusal := problem.variant.refusal(self.hardware):
            raise InvalidInputError(refusal)
        return self.table_among(problem, ())

    def table_among(self, problem: Gemm, candidates: Collection[Candidate]) -> CostTable:
        """The variant's whole table, which is too slow to build again for each problem."""
        if (table := self._by_variant.get(variant := problem.variant)) is None:
            networks = networks_for(self.model, self.hardware)
            table = GemmCostTable(self._candidates(variant), self.hardware, variant, networks)
            table = self._by_variant.setdefault(variant, table)
        return table

    def note(self, problem: Gemm) -> str | None:
        if problem.extras and problem.variant.is_microscaled:
            return "tilecast's own kernels leave fp4 and mx32 to the vendor's library"
        return None

    def network_kind(self, problem: Gemm) -> str:
        return gemm_features.kind_of(self.hardware, problem.variant)

    def untrained_uncertainty(self) -> float:
        return analytical_uncertainty(self.hardware)

    def _candidates(self, variant: Variant | None) -> Sequence[Candidate]:
        """The candidates for one variant, or for all."""
        hardware, options = self.hardware, self.options
        if options.ours is not None:
            return options.ours
        timed = {} if self.model.ranks_catalogue else self.model.timed_candidates
        # An epilogue leaves the main loop as it is, so what was timed without one serves too.
        like = variant if variant in timed or not variant else variant.without_epilogue
        if timed and not options.whole_catalogue:
            return timed.get(like, timed[None])
        offered = candidates_for(hardware, variant) if variant else whole_catalogue(hardware)
        if options.has:
            offered = [each for each in offered if options.has(each.family)]
        return list(dict.fromkeys([*offered, *timed[like]])) if like in timed else offered


class GemmCostTable(CostTable):
    """The `CostTable` of one GEMM variant's candidates. It never changes once built.

    The analytical model orders them all, and the networks of the variant's kind re-rank the
    shortlist.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        hardware: Hardware,
        variant: Variant,
        networks: Sequence[Network] = (),
    ) -> None:
        networks = [each for each in networks if each.kind == kind_of(hardware, variant)]
        self._uncertainty = np.float32(analytical_uncertainty(hardware))
        super().__init__(candidates, networks, float(self._uncertainty))
        self._hardware, self._variant = hardware, variant
        tiling = self._tiling = tiling_of(candidates, hardware, variant)
        self.shared_bytes = tiling.shared_bytes.astype(np.int64).tolist()
        fits = _all_hold(hardware_conditions(tiling, hardware))
        self._model = coefficients(tiling, hardware, variant) if hardware.speeds else None
        self._is_corrected = bool(networks and self._model and candidates)
        parts = (networks, self._static) if self._is_corrected else ((), None)
        self._corrections = Corrections(parts[0], INPUTS, float(self._uncertainty), parts[1])
        self._tie_ranks = [_tie_ranks(tiling, tall) for tall in (False, True)]
        self._core = None
        if selection.core and self._model:
            rules = [tiling.block_m, tiling.block_n, tiling.block_k, tiling.split_k]
            rules += [tiling.least_m, tiling.least_n, tiling.least_k, tiling.most_m]
            rules += [tiling.most_tiles, tiling.scratch_bytes]
            rules += [fits & ~self._last_resort, *self._tie_ranks]
            self._core = selection.core.GemmTable(
                np.array(self._model.candidates, np.float32),
                np.array(self._model.device, np.float32),
                np.column_stack(rules).astype(np.int64, order="C"),
                (PARTIAL_SUM_BYTES, MAX_WORKSPACE_BYTES),
                self._corrections.compiled,
                selection.Answers(candidates, self.shared_bytes).compiled,
            )
            # It must give the same bits as numpy does.
            self.top = self._core.top  # type: ignore[method-assign,assignment]

    def top(self, problem: Gemm, k: int) -> Solutions:
        return super().top(problem, k) if self._model else Solutions()

    def ranked(self, problem: Gemm, rows: NDArray[np.intp]) -> Ranked:
        rows = rows[self.applies(problem)[rows]]
        last = self._last_resort[rows]
        leading, times, uncertainties = self._estimates(problem, rows[~last])
        order = np.concatenate([leading, rows[last]])
        return Ranked(order, np.maximum.accumulate(times[order]), uncertainties[order])

    def predict(self, problem: Gemm, row: int) -> tuple[float, float] | tuple[None, None]:
        if self._core is not None:
            return self._core.predict(problem, row)
        if self._model is None:
            return None, None
        offered = np.array(self.applicable(problem, last_resort=False), np.intp)
        _, times, uncertainties = self._estimates(problem, offered)
        return float(times[row]), float(uncertainties[row])

    def in_analytical_order(self, problem: Gemm, cost: Cost, rows: Column) -> NDArray[np.intp]:
        ties = self._tie_ranks[problem.m >= problem.n]
        ordered: NDArray[np.intp] = rows[np.lexsort((ties[rows], cost.total_us[rows]))]
        return ordered

    def features(self, problem: Gemm, cost: Cost, rows: Column) -> Floats:
        assert self._model
        own = np.tile(problem_features(problem, self._model), (len(rows), 1))
        schedule = schedule_features(problem, self._model, cost, rows)
        return np.hstack([own, schedule, self._static[rows]])

    @cached_property
    def _static(self) -> Floats:
        assert self._model
        parts = (self._tiling, self._model, self._hardware, self._variant)
        return static_features(self.candidates, *parts)

    def _estimates(self, problem: Gemm, rows: Column) -> tuple[Column, Floats, Floats]:
        """Returns `rows` best first, and every candidate's time and uncertainty."""
        cost = self.cost(problem)
        assert cost and self._model
        order = self.in_analytical_order(problem, cost, rows)
        uncertainties = np.full(len(self.candidates), self._uncertainty)
        if not (self._is_corrected and len(rows)):
            return order, cost.total_us, uncertainties
        shortlist = order[:SHORTLIST]
        own = problem_features(problem, self._model)
        schedule = schedule_features(problem, self._model, cost, shortlist)
        exponents, deviations = self._corrections.exponents(own, schedule, shortlist)
        analytical = cost.total_us[shortlist]
        guesses = analytical * rough_exp2(self._corrections.guesses(own, schedule, shortlist))
        corrected, places = analytical * rough_exp2(exponents), np.argsort(guesses, kind="stable")
        # The rest get the shortlist's mean correction, and are never ranked above it.
        scale = rough_exp2(np.cumsum(exponents[places])[-1:] / np.float32(len(shortlist)))
        times = np.maximum(cost.total_us * scale, corrected.max())
        # The first picks come from the finalists, so that a lookup need correct no others in full.
        for part in (places[:FINALISTS], places[selection.FIRST_PICKS :]):
            part[:] = part[np.lexsort((part, corrected[part]))]
        uncertainties[shortlist] = deviations
        times[shortlist[places]] = np.maximum.accumulate(corrected[places])
        order[:SHORTLIST] = shortlist[places]
        return order, times, uncertainties

    def cost(self, problem: Gemm) -> Cost | None:
        model = self._model
        return cost(model, sizes_of(problem, model.device)) if model else None

    def conditions(self, problem: Gemm) -> list[Condition]:
        tiling = self._tiling
        return hardware_conditions(tiling, self._hardware) + problem_conditions(tiling, problem)

    def applies(self, problem: Gemm) -> NDArray[Any]:
        return _all_hold(self.conditions(problem))


def _all_hold(conditions: Sequence[Condition]) -> NDArray[Any]:
    holds: NDArray[Any] = np.logical_and.reduce([condition.holds for condition in conditions])
    return holds


def _tie_ranks(tiling: Tiling, tall: bool) -> NDArray[np.intp]:
    """Each candidate's rank among those of equal time.

    More arithmetic per element moved comes first, then the tile that lies along the problem's
    longer side, then the larger tile, and last the catalogue's order.
    """
    rows, columns = tiling.block_m, tiling.block_n
    intensity = rows * columns / (rows + columns)
    order = np.lexsort((-tiling.block_k, -columns, -rows, -(rows if tall else columns), -intensity))
    return np.argsort(order)
