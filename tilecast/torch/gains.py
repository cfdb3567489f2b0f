"""Which kernels are expected to beat PyTorch's: by a timing, or by the model beyond its doubt."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilecast.bench.compile.cache_filler import Job
from tilecast.engine.binding import corrected_pick
from tilecast.engine.engine import Engine
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.launch import TritonKernel
from tilecast.kernels.problem import Problem
from tilecast.kernels.vendor.gemm import VENDOR
from tilecast.predictor.ranker import PREDICTED, Ranker, Solution
from tilecast.torch import unaligned

# With no timing, a variant compiles one of our kernels for each band of M that these limits make.
_BANDS = (16, 64, 256, 1024)
# Eager calls ask for no more binaries than this, over all variants.
MOST_BINARIES = 12
# The uncertainty of a library's time on a kind of problem that its model never saw.
_UNSEEN_UNCERTAINTY = 0.4
# With scales by row, PyTorch's kernel takes this much longer than cuBLASLt's own first answer.
_ROW_SCALED_FACTOR = 1.2
# What a separate pointwise kernel costs in a graph, beyond its memory traffic.
_POINTWISE_US = 1.5
# Our launch takes more of the host's time than PyTorch's. Outside a graph, that is hidden only
# behind a product that lasts this long, or repaid by one that saves this much.
LONG_US, _WORTHWHILE_SAVING_US = 100, 25
# A model with this few rows waits for the host, so no product of it hides anything.
_DECODING_ROWS = 64
# Among other work, a library's kernel gains this many times what is predicted for a lone launch.
# That is the mean over 98 products of 14 layers, which were neither trained nor scored on.
_GAIN_AT_WORK = 1.4
# A ranking is searched this far for a kernel that the filters allow.
_DEPTH = 8


class Offer(NamedTuple):
    """A kernel that is expected to beat PyTorch."""

    candidate: Candidate
    # Its time and PyTorch's, where they are known.
    us: float | None
    pytorch_us: float | None
    # Whether those times were measured on this very problem.
    is_timed: bool = False
    # Whether its output is known to be right, so that no call has to check it.
    is_checked: bool = False

    @property
    def gain(self) -> float | None:
        return self.pytorch_us / self.us if self.us and self.pytorch_us else None

    def repays_launch(self, problem: Problem) -> bool:
        """Whether it is worth running outside a graph."""
        pytorch_us = self.pytorch_us or self.us or LONG_US
        saving_us = pytorch_us - (self.us or 0)
        if is_decoding(problem):
            return saving_us >= LONG_US
        return pytorch_us >= LONG_US or saving_us >= _WORTHWHILE_SAVING_US


class Offers(NamedTuple):
    """The offers for a problem, best first, or else the reason that there is none."""

    best_first: tuple[Offer, ...] = ()
    why_none: str = ""


class Gains:
    """Weighs one engine's kernels against PyTorch's. `usable` says which may run a problem."""

    def __init__(self, engine: Engine, usable: Callable[[Problem, Candidate], bool]) -> None:
        self._engine, self._usable = engine, usable
        self._held: defaultdict[Hashable, dict[int, Candidate]] = defaultdict(dict)
        self.binaries: set[TritonKernel] = set()

    def timed(self, problem: Problem) -> Offers | None:
        """What the problem's stored or frozen search found, or None if there is none."""
        engine = self._engine
        if not (known := engine.stored_winner(problem)):
            return None
        times = {known.candidate: known.time_us} | self._times(problem)
        pytorch_us = next((us for each, us in times.items() if each.family.uses_torch), None)
        for candidate, us in times.items():
            if candidate.family.uses_torch:
                return Offers(why_none="PyTorch won the tuning")
            if self._usable(problem, candidate):
                offer = Offer(candidate, us, pytorch_us, is_timed=True, is_checked=True)
                return Offers((offer,)) if pytorch_us else self._against_prediction(problem, offer)
        return Offers(why_none="no kernel that was timed suits this call")

    def borrowed(self, problem: Problem, similar: Problem) -> Offers | None:
        """The winner of a similar problem, if its gain there exceeds the model's doubt here."""
        engine, found = self._engine, self.timed(similar)
        if not (found and found.best_first):
            return None
        (offer,), candidates, scope = found.best_first, engine.candidates, engine.scope()
        if not self._usable(problem, offer.candidate):
            return None
        timed = engine.tuner.records.ranking(similar, scope, candidates)
        guess = candidates.solution(problem, offer.candidate, PREDICTED)
        pick = corrected_pick(guess, similar, timed, candidates, scope)
        is_clear = math.log(offer.gain or 1) > (pick.uncertainty or math.inf)
        if not (is_clear and self._usable(problem, pick.candidate)):
            return None
        return Offers((Offer(pick.candidate, offer.us, offer.pytorch_us),))

    def predicted(self, problem: Problem, most_binaries: float = MOST_BINARIES) -> Offers:
        """The kernels whose predicted gain exceeds the uncertainty of that prediction."""
        if isinstance(problem, Gemm) and lacks_fp8_product(problem, self._engine.hardware):
            ours = self._our_best(problem, math.inf)
            offered = (Offer(self._hold(problem, ours), _us(ours), None),) if ours else ()
            return Offers(offered, "no kernel takes these fp8 operands")
        if not (isinstance(problem, Gemm) and (baseline := self.pytorchs(problem))):
            return Offers(why_none="PyTorch's time cannot be predicted here; tune it")
        pytorch_us = _us(baseline) + self._tail_us(problem)
        margins = {
            pick: math.log(pytorch_us / _us(pick)) - doubt
            for pick, doubt in self._picks(problem, baseline, most_binaries)
        }
        offers: list[Offer] = []
        seeds = self._ranker.seeds(problem)
        for pick in sorted(margins, key=margins.__getitem__, reverse=True):
            # A library's kernel is ready at once, so nothing behind it would ever run.
            if margins[pick] <= 0 or any(not self._is_ours(each.candidate) for each in offers):
                break
            candidate = self._hold(problem, pick)
            offers.append(Offer(candidate, _us(pick), pytorch_us, is_checked=candidate in seeds))
        return Offers(tuple(offers), "no predicted gain exceeds the model's uncertainty")

    def pytorchs(self, problem: Gemm) -> Solution | None:
        """PyTorch's kernel for the product and its bias, taken to be the library's first answer."""
        bare = replace(problem, epilogue=("bias",) * problem.has_bias)
        factor, ranker = _ROW_SCALED_FACTOR if problem.scale_mode == "row" else 1, self._ranker
        if "swiglu_pair" in problem.epilogue:
            # Each of the two weights has a product of its own.
            factor, bare = 2 * factor, bare.resized(n=problem.columns)
        if not (seeds := ranker.seeds(bare)):
            return None
        found = ranker.solution(bare, seeds[0])
        if not (found and found.predicted_us):
            return None
        library = ranker.part_for(seeds[0].family)
        if (twin := unaligned.aligned_twin(bare)) and library.is_trained_for(twin):
            time_us = unaligned.unaligned_us(bare, self._engine.hardware)
            found = replace(found, predicted_us=time_us, uncertainty=unaligned.UNCERTAINTY)
        elif not library.is_trained_for(bare):
            found = replace(found, uncertainty=max(_doubt(found), _UNSEEN_UNCERTAINTY))
        return replace(found, predicted_us=factor * _us(found))

    def least_us(self, problem: Gemm, baseline: Solution) -> float:
        """The predicted time of the best kernel on offer, however unsure that is."""
        picks = self._picks(problem, baseline, math.inf)
        return min((_us(pick) for pick, _ in picks), default=math.inf)

    def is_long(self, problem: Gemm, least_us: float) -> bool:
        """A quick guess, which asks no library."""
        if self._engine.hardware.dtype_refusal(problem.a_type):
            return False
        ranked = self._ranker.part_for(VENDOR.family).rank(problem, 1)
        return bool(ranked) and _us(ranked[0]) >= least_us

    @property
    def _ranker(self) -> Ranker:
        return self._engine.candidates.rankers[Gemm.op]

    def _against_prediction(self, problem: Problem, offer: Offer) -> Offers:
        """No search times PyTorch on an epilogue for which it needs several operators."""
        if not (isinstance(problem, Gemm) and self._tail_us(problem) and offer.us):
            return Offers((offer,))
        if base := self.pytorchs(problem):
            offer = offer._replace(pytorch_us=_us(base) + self._tail_us(problem), is_timed=False)
            if math.log(offer.gain or 1) <= _doubt(base):
                return Offers(why_none="the winner's gain is within the model's uncertainty")
        return Offers((offer,))

    def _picks(
        self, problem: Gemm, baseline: Solution, most_binaries: float
    ) -> Iterator[tuple[Solution, float]]:
        """The library's best kernel and ours, each with the uncertainty of its gain."""
        library = self._ranker.part_for(baseline.candidate.family)
        if library.is_trained_for(problem):
            if pick := self._first_usable(problem, library):
                # One model predicts both kernels, so the error that they share cancels.
                doubt = _doubt(pick) * library.order_share(problem, _doubt(pick))
                yield pick, doubt / _GAIN_AT_WORK
        elif problem != baseline.problem and not unaligned.aligned_twin(problem):
            # Listing the library's kernels takes seconds, so its own answer is the only one.
            for seed in self._ranker.seeds(problem)[:1]:
                pick = library.solution(problem, seed)
                if pick and pick.predicted_us and self._usable(problem, seed):
                    yield pick, math.hypot(_doubt(pick), _doubt(baseline))
        if pick := self._our_best(problem, most_binaries):
            yield pick, math.hypot(_doubt(pick), _doubt(baseline))

    def _our_best(self, problem: Gemm, most_binaries: float) -> Solution | None:
        """One that the variant has compiled already, unless its band has none and needs one."""
        ours = self._ranker.part_for(VENDOR.family)

        def is_affordable(pick: Solution | None) -> bool:
            return bool(pick and len(self.binaries | self._binaries_of(pick)) <= most_binaries)

        usable = (each for each in self._held_for(problem) if self._usable(problem, each))
        predicted = filter(None, (ours.solution(problem, each) for each in usable))
        held = next(filter(is_affordable, sorted(predicted, key=_us)), None)
        if _band(problem) in self._held[problem.variant]:
            return held
        best = self._first_usable(problem, ours)
        if best and held and math.log(_us(held) / _us(best)) < _doubt(best):
            return held
        return best if is_affordable(best) else held

    def _hold(self, problem: Gemm, pick: Solution) -> Candidate:
        self.binaries |= self._binaries_of(pick)
        if self._is_ours(pick.candidate) and pick.candidate not in self._held_for(problem):
            self._held[problem.variant][_band(problem)] = pick.candidate
        return pick.candidate

    def _binaries_of(self, pick: Solution) -> set[TritonKernel]:
        launches = Job(pick.problem, pick.candidate).launches(self._engine.hardware)
        return {each.kernel for each in launches}

    def _held_for(self, problem: Gemm) -> list[Candidate]:
        return list(self._held[problem.variant].values())

    def _first_usable(self, problem: Gemm, ranker: Ranker) -> Solution | None:
        ranked = ranker.rank(problem, _DEPTH)
        return next((each for each in ranked if self._usable(problem, each.candidate)), None)

    def _is_ours(self, candidate: Candidate) -> bool:
        return candidate.family not in self._engine.candidates.options.libraries

    def _tail_us(self, problem: Gemm) -> float:
        """The time of one pointwise kernel for the steps that PyTorch's product does not take."""
        speeds = self._engine.hardware.speeds
        if not (speeds and set(problem.epilogue) - {"bias"}):
            return 0.0
        columns = problem.n + problem.columns * (1 + ("residual" in problem.epilogue))
        moved = problem.batch * problem.m * columns * problem.variant.output_itemsize
        return _POINTWISE_US + moved / (1e3 * speeds.dram_gb_per_s)

    def _times(self, problem: Problem) -> dict[Candidate, float | None]:
        engine = self._engine
        ranking = engine.tuner.records.ranking(problem, engine.scope(), engine.candidates)
        return {trial.candidate: trial.time_us for trial in ranking}


def lacks_fp8_product(problem: Gemm, hardware: Hardware) -> bool:
    """Whether PyTorch could only compute it in fp32, which any fp8 kernel beats."""
    return bool(problem.scale_mode and VENDOR.why_not(problem, hardware))


def is_decoding(problem: Problem) -> bool:
    return isinstance(problem, Gemm) and problem.batch * problem.m <= _DECODING_ROWS


def _band(problem: Gemm) -> int:
    return bisect.bisect_left(_BANDS, problem.m)


def _us(solution: Solution) -> float:
    return solution.predicted_us or math.inf


def _doubt(solution: Solution) -> float:
    return solution.uncertainty or _UNSEEN_UNCERTAINTY
