"""Answering without measuring: a known winner first, then the model, then the last resort."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import families_for
from tilecast.kernels.gemm import Gemm, with_dtype
from tilecast.predictor.model import Model
from tilecast.predictor.ranker import Ranker
from tilecast.predictor.rankers import Rankers
from tilecast.predictor.solution import Solution, Solutions

if TYPE_CHECKING:
    from tilecast.results import Explanation

# A model of a kernel that it knows only from a table takes a mapping of that table's columns.
Problem = Gemm | Mapping[str, Any]
CACHE_SIZE = 4096
# Bounds the cache's memory as well as its count.
_LONGEST_CACHED_ANSWER = 64


class CacheInfo(NamedTuple):
    hits: int
    lookups: int
    size: int
    capacity: int


class Known(NamedTuple):
    """A winner from the store or from a frozen file."""

    candidate: Candidate
    source: str
    search: str
    time_us: float | None


class Lookup:
    """The half of `Selector` that needs no device. Safe to share between threads."""

    def __init__(
        self, hardware: Hardware, model: Model, candidates: Iterable[Candidate] | None
    ) -> None:
        self._hardware = hardware
        self._default_dtype = hardware.default_dtype
        self._chosen = None if candidates is None else _checked(candidates, hardware, model)
        self._rankers = Rankers(hardware, model, self._chosen)
        self._cache: OrderedDict[tuple[Any, int], Solutions] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._hits = self._misses = 0

    @property
    def hardware(self) -> Hardware:
        return self._hardware

    @property
    def model(self) -> Model:
        """It changes only in `refine`."""
        return self._rankers.model

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """The whole catalogue, with no condition tested."""
        return tuple(self._rankers.candidates())

    def find_top_solutions(self, problem: Problem, k: int = 5) -> Solutions:
        """Up to `k` applicable candidates, best first. It compiles and launches nothing."""
        cache = self._cache
        key: Any
        try:
            key = (problem._key, k)  # type: ignore[union-attr]
            found = cache.get(key)
        except (AttributeError, TypeError):
            key = found = None
        if found is not None and type(k) is int:
            self._hits += 1
            return found
        found = self._find(problem, k if type(k) is int and 0 < k < 2**30 else checked_k(k))
        with self._cache_lock:
            self._misses += 1
            if key and 0 < len(found) <= _LONGEST_CACHED_ANSWER:
                cache[key] = found
                if len(cache) > CACHE_SIZE:
                    cache.popitem(last=False)
        return found

    def find_top_solutions_many(self, problems: Iterable[Problem], k: int = 5) -> list[Solutions]:
        """One answer for each problem. A long list does not push others out of the cache."""
        k = checked_k(k)
        return [self._find(problem, k) for problem in problems]

    def find_best_solution(self, problem: Problem) -> Solution | None:
        found = self.find_top_solutions(problem, 1)
        return found[0] if found else None

    def find_all_solutions(self, problem: Problem) -> Solutions:
        """Every applicable candidate: best first, or in catalogue order if there is no model."""
        return self._find(problem, sys.maxsize, unranked=True)

    def find_by_id(self, id: str) -> Candidate | None:
        """The catalogue's candidate, with no condition tested."""
        return self._by_id.get(id)

    def explain(self, problem: Gemm) -> list[Explanation]:
        """Every candidate considered: the applicable ones in the model's order, then the rest."""
        from tilecast.explain import explain

        problem = self._gemm(problem)
        ranked = self._applicable(problem)
        return explain(problem, self._ranker(problem), ranked)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._hits + self._misses, len(self._cache), CACHE_SIZE)

    @cached_property
    def _by_id(self) -> dict[str, Candidate]:
        return {candidate.id: candidate for candidate in self.candidates}

    def _gemm(self, problem: object) -> Gemm:
        if self._rankers.foreign:
            raise InvalidInputError(
                f"the model {self.model.id} knows its kernel only from a table, and can only rank"
            )
        if not isinstance(problem, Gemm):
            raise InvalidInputError(f"the problem is {problem!r}; give a Gemm(m, n, k)")
        return problem if problem.dtype else with_dtype(problem, self._default_dtype)

    def _applicable(self, problem: Gemm) -> list[Solution]:
        """In the model's order, with no stored winner put first."""
        top = self._ranker(problem).top(problem, sys.maxsize)
        return self._completed(problem, top, sys.maxsize, unranked=True)

    def _known(self, problem: Gemm) -> Known | None:
        """A selector with a device has a store to ask."""
        return None

    def _known_solution(self, problem: Gemm, known: Known) -> Solution:
        return self._solution(problem, known.candidate, known.source, known.time_us)

    def _forget_answers(self, problem: Gemm) -> None:
        sizes = (problem.m, problem.n, problem.k)
        # Replaced and not edited: a lookup in flight then puts its stale answer in the old one.
        with self._cache_lock:
            kept = (item for item in self._cache.items() if item[0][0][:3] != sizes)
            self._cache = OrderedDict(kept)

    def _use(self, rankers: Rankers) -> None:
        with self._cache_lock:
            self._rankers, self._cache = rankers, OrderedDict()

    def _find(self, problem: Problem, k: int, unranked: bool = False) -> Solutions:
        rankers = self._rankers
        if rankers.foreign:
            found = rankers.foreign.top(problem, k)
            return Solutions.of(found, len(found) < k, None)
        if type(problem) is not Gemm or not problem.dtype:
            problem = self._gemm(problem)
        top = rankers.ranker(problem).top(problem, k)
        known = self._known(problem)
        if len(top) == k and not known:
            return top
        found = self._completed(problem, top, k, unranked)
        if known:
            first = self._known_solution(problem, known)
            found = [first, *(other for other in found if other.candidate != known.candidate)][:k]
        return Solutions.of(found, len(found) < k, self._why_no_model())

    def _why_no_model(self) -> str | None:
        if self._hardware.speeds:
            return None
        return f"there is no model, because the description of {self._hardware.name} has no speeds"

    def _completed(self, problem: Gemm, top: Solutions, k: int, unranked: bool) -> list[Solution]:
        """The model's picks, and then what there is to make them up to `k`."""
        ranker, found = self._ranker(problem), list(top)
        if len(found) < k:
            if unranked and not self._hardware.speeds:
                rows = ranker.applicable(problem, last_resort=False)
                found += (
                    self._solution(problem, ranker.candidates[row], "unranked") for row in rows
                )
            for row in ranker.applicable(problem, last_resort=True):
                last = self._solution(problem, ranker.candidates[row], "last_resort")
                # Its place is fixed, so its time gives way to keep the list in order.
                if found and last.predicted_us and (floor := found[-1].predicted_us):
                    last = replace(last, predicted_us=max(last.predicted_us, floor))
                found.append(last)
            del found[k:]
        return found

    def _solution(
        self, problem: Gemm, candidate: Candidate, source: str, time_us: float | None = None
    ) -> Solution:
        ranker = self._ranker(problem)
        row = ranker.rows[candidate]
        predicted_us, doubt = ranker.predict(problem, row)
        shared_bytes = ranker.shared_bytes[row]
        return Solution(candidate, problem, source, predicted_us, shared_bytes, time_us, doubt)

    def _offers(self, problem: Gemm, candidate: Candidate) -> bool:
        ranker = self._ranker(problem)
        return candidate in ranker.rows and ranker.applies(problem, ranker.rows[candidate])

    def _ranker(self, problem: Gemm) -> Ranker:
        return self._rankers.ranker(problem)


def checked_k(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
        raise InvalidInputError(f"k is {k!r}; ask for a whole number of 1 or more")
    return min(int(k), sys.maxsize)


def _checked(candidates: Iterable[Candidate], hardware: Hardware, model: Model) -> list[Candidate]:
    listed = list(candidates)
    families = [model._candidates[None][0].family] if model.encoding else families_for(hardware)
    for candidate in listed:
        if not isinstance(candidate, Candidate) or candidate.family not in families:
            raise InvalidInputError(
                f"{candidate!r} is no candidate for {hardware.name}; "
                "take them from `candidates` of a selector for that hardware"
            )
    return list(dict.fromkeys(listed))
