"""`Engine`: looks up, tunes and binds kernels for one device.

Everything that needs a device is imported on first use, so that a lookup starts quickly.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tilecast.engine.candidates import NO_KNOWLEDGE, CandidateSet, Knowledge, Known, checked_k
from tilecast.hardware_models.errors import InvalidInputError, UnavailableError
from tilecast.hardware_models.forks import guard_lock, repair_in_child
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.library import LibraryFamily
from tilecast.kernels.problem import Problem
from tilecast.predictor.model import Model
from tilecast.predictor.ranker import PREDICTED, Solution, Solutions

if TYPE_CHECKING:
    from tilecast.bench.failures import Failure
    from tilecast.engine.filters import Filters, Patterns, Scope
    from tilecast.engine.request import Request
    from tilecast.engine.results import Compilation, Refinement, TuneResult
    from tilecast.engine.tuner import Tuner

Bound = TypeVar("Bound")
# A model that knows its kernel only from a table takes a mapping of that table's columns.
Query = Problem | Mapping[str, Any]
# Recent answers. A key is a tuple that begins with its problem's `cache_key`. For a lookup of the
# usual k it is that `cache_key` itself, which makes a miss 4% faster.
_Answers = dict[tuple[Any, ...], Any]

CACHE_SIZE, _USUAL_K = 4096, 5
# Longer answers are not cached, which bounds the cache's memory as well as its count.
_LONGEST_CACHED_ANSWER = 64
# How many of a stored search's runners-up `bind` tries. Each one costs a read of the store.
_MOST_RUNNERS_UP = 4


class CacheInfo(NamedTuple):
    hits: int
    lookups: int
    size: int
    capacity: int


class Engine:
    """Chooses kernels for one device. It is safe to share between threads, and to fork.

    With no `tuner` it only ranks and compiles. `opening.open_engine` makes one that has a tuner.
    """

    def __init__(
        self, candidates: CandidateSet, filters: Filters | None = None, tuner: Tuner | None = None
    ) -> None:
        self.candidates, self.hardware, self._tuner = candidates, candidates.hardware, tuner
        if tuner:
            # At exit the driver frees everything itself, and faster.
            weakref.finalize(self, tuner.close).atexit = False
        self._default_dtype = candidates.default_dtype
        self._cache: _Answers = {}
        # Oldest first. An `OrderedDict` would need a lock, and would slow each miss by a tenth.
        self._cached_keys: deque[tuple[Any, ...]] = deque()
        self._hits = self._misses = 0
        # Problem classes whose constructors check every field, so that a lookup need not.
        self._self_checking: set[type] = set()
        self._checked_patterns: set[str] = set()
        self._passed_check: set[tuple[Problem, Candidate]] = set()
        self._failed_check: dict[tuple[Problem, Candidate], Failure] = {}
        self._cache_lock, self._refit_lock = threading.Lock(), threading.Lock()
        self._device_lock = threading.RLock()
        guard_lock(self, "_cache_lock")
        guard_lock(self, "_device_lock", outer=True)
        repair_in_child(self, lambda engine: setattr(engine, "_refit_lock", threading.Lock()))
        self._standing: Scope | None = None
        if filters is not None:
            from tilecast.engine.filters import Scope

            self._standing = self._checked_scope(Scope.standing(filters))

    @property
    def tuner(self) -> Tuner:
        """The device's runtime and stored results. Raises if the engine has no device."""
        if self._tuner is None:
            raise UnavailableError(
                f"this selector only describes {self.hardware.name}; "
                "make one with Selector.for_device to tune or run"
            )
        return self._tuner

    def checked(self, problem: object) -> Problem:
        """Validates the problem, and returns it with the default dtype if it named none."""
        if self.candidates.takes_rows:
            model = self.candidates.model.id
            raise InvalidInputError(
                f"the model {model} knows its kernel only from a table, and can only rank"
            )
        if not isinstance(problem, Problem):
            raise InvalidInputError(
                f"the problem is {problem!r}; give a Gemm(m, n, k), a Conv or another Problem"
            )
        complete = problem.with_dtype(self._default_dtype)
        complete.validate()
        if isinstance(complete, Contraction):
            self._self_checking.add(type(complete))
        return complete

    def scope(
        self, only: Patterns | None = None, workspace_limit: int | str | None = None
    ) -> Scope:
        """Returns the engine's filters, narrowed by one call's allow-list and workspace limit."""
        if self._standing is not None and only is None and workspace_limit is None:
            return self._standing
        from tilecast.engine.filters import Scope

        return self._checked_scope((self._standing or Scope()).narrowed(only, workspace_limit))

    # Looking up.

    def lookup(
        self, problem: Query, k: int = _USUAL_K, workspace_limit: int | str | None = None
    ) -> Solutions:
        """Returns up to `k` applicable candidates, best first. It compiles and launches nothing."""
        if workspace_limit is not None:
            return self._lookup_within(problem, checked_k(k), self.scope(None, workspace_limit))
        cache = self._cache
        key: Any
        try:
            key = problem.cache_key  # type: ignore[union-attr]
            key = key if k is _USUAL_K else (key, k)
            found: Solutions | None = cache.get(key)
        except (AttributeError, TypeError):
            key = found = None
        if found is not None and type(k) is int:
            self._hits += 1
            return found
        found = self.rank(problem, k if type(k) is int and 0 < k < 2**30 else checked_k(k))
        self._misses += 1
        if key and 0 < len(found) <= _LONGEST_CACHED_ANSWER:
            self._remember(cache, key, found)
        return found

    def rank(
        self, problem: Any, k: int = sys.maxsize, scope: Scope | None = None, unranked: bool = False
    ) -> Solutions:
        """`lookup` without its cache: any stored winner comes first, and then the model's order.

        With `unranked`, candidates that have no prediction are included.
        """
        candidates, scope = self.candidates, scope or self._standing
        if candidates.takes_rows:
            return candidates.top_for_row(problem, k, scope)
        if type(problem) not in self._self_checking or not problem.dtype:
            problem = self.checked(problem)
        tuner, knowledge = self._tuner, NO_KNOWLEDGE
        if tuner and not tuner.records.lacks(problem.key):
            knowledge = self._knowledge(problem, scope)
        if knowledge is NO_KNOWLEDGE and candidates.is_plain and not (scope and scope.rules):
            top = candidates.rankers[problem.op].rank(problem, k)
            if len(top) == k:
                return top
        return candidates.for_scope(scope).top(problem, k, scope, knowledge, unranked)

    def stored_winner(self, problem: Problem, scope: Scope | None = None) -> Known | None:
        """Returns the best candidate that the store or a frozen file has for the problem."""
        return self._knowledge(problem, scope).winner if self._tuner else None

    def is_tuned(self, problem: Problem, request: Request) -> bool:
        """Whether the store answers the request, so that `tune` would time and build nothing."""
        known = self.stored_winner(problem, request.scope)
        return bool(known and self._answers(known, problem, request, may_build=False))

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._hits + self._misses, len(self._cache), CACHE_SIZE)

    # Using the device.

    def tune(self, problem: Problem, request: Request) -> TuneResult:
        """Returns the stored result if it answers the request. Otherwise searches, and stores."""
        problem, refresh = self.checked(problem), request.refresh
        if not refresh and (answer := self._recall(problem, request, may_build=False)):
            return answer
        records = self.tuner.records
        with self._device_lock:
            # Another thread, process or host may have tuned it meanwhile.
            records.catch_up()
            if not refresh and (answer := self._recall(problem, request, may_build=True)):
                return answer
            miss = None if refresh else self._why_not_stored(problem, request)
            return replace(self.measure(problem, request, self.candidates), miss=miss)

    def measure(self, problem: Problem, request: Request, candidates: CandidateSet) -> TuneResult:
        """Searches among `candidates` on the device, even if the store has an answer."""
        with self._device_lock:
            try:
                return self.tuner.measure(problem, candidates.for_scope(request.scope), request)
            finally:
                self._forget(problem)

    def bind(
        self,
        problem: Problem,
        attempt: Callable[[Candidate], Bound],
        scope: Scope,
        *,
        neighbour: Problem | None = None,
        select: Callable[[Iterator[Solution]], Iterable[Solution]] = iter,
    ) -> Bound:
        """Calls `attempt` on each candidate, best first, and returns the first call's result.

        `attempt` builds or runs the candidate, and raises `CandidateError` to pass on to the next.
        A stored winner that fails may be evicted. `neighbour` is a tuned problem of similar sizes,
        whose timings correct the model's pick. `select` narrows the candidates that are tried.
        """
        from tilecast.engine.binding import first_that_works

        order = select(self._preferences(problem, scope, neighbour))
        return first_that_works(self.tuner, order, problem, attempt, scope, self._forget)

    def run(self, problem: Problem, operands: dict[str, Any], scope: Scope) -> None:
        """Runs the best candidate that works, while no other thread uses the device."""
        tuner = self.tuner

        def attempt(candidate: Candidate) -> None:
            # Whoever tuned the problem counts on a checked kernel, and its reference has changed.
            is_outdated = problem.version and tuner.records.is_outdated(problem)
            if is_outdated or self.is_unproven(problem, candidate, scope):
                self._check_once(problem, candidate)
            tuner.runtime.run(problem, candidate, operands)

        with self._device_lock:
            self.bind(problem, attempt, scope)

    def is_unproven(
        self, problem: Problem, candidate: Candidate, scope: Scope | None = None
    ) -> bool:
        """Whether it is a library's kernel that the library did not choose, and no search checked.

        A library can accept a kernel that computes wrongly, where its heuristic never offers it.
        """
        if not isinstance(candidate.family, LibraryFamily) or not self.tuner.runtime.is_real:
            return False
        offers = self.candidates
        if candidate in offers.rankers[problem.op].seeds(problem):
            return False
        timed = self.tuner.records.ranking(problem, scope or self.scope(), offers)
        return all(trial.candidate != candidate for trial in timed)

    def compile(self, problem: Problem, k: int, scope: Scope) -> Compilation:
        """Compiles the top `k` and launches nothing. The device need not be present."""
        from tilecast.engine.inspection import compile_top

        with self._device_lock:
            runtime = self._tuner.runtime if self._tuner else None
            return compile_top(runtime, problem, self.candidates, scope, k)

    def close(self) -> None:
        if self._tuner:
            with self._device_lock:
                self._tuner.close()

    # Changing the model.

    def claim_refit(self) -> bool:
        """Whether a refit is due. One process of a store gets True, until it refines or closes."""
        return bool(self.hardware.speeds) and self.tuner.records.claim_refit()

    def refine(self) -> Refinement:
        """Refits the model to the store's trials, and adopts the refit if it is better."""
        from tilecast.engine.refinement import refine
        from tilecast.predictor.residual.shipped import runnable

        records = self.tuner.records
        with self._refit_lock:
            current = runnable(self.candidates.model)
            outcome = refine(records.measurements(), self.hardware, current, records.shelf)
            records.shelf.release()
            if outcome.adopted:
                self.use_model(outcome.model)
        return outcome

    def use_model(self, model: Model) -> None:
        """Ranks with this model from here on."""
        candidates = CandidateSet(self.hardware, model, self.candidates.options)
        with self._cache_lock:
            self.candidates, self._cache = candidates, {}
        self.tuner.rechecks.clear()

    def _check_once(self, problem: Problem, candidate: Candidate) -> None:
        """Raises `CandidateError` unless the candidate's output agrees with the reference."""
        from tilecast.bench.failures import CandidateError, Failure, blaming
        from tilecast.kernels.trial import Status

        if failure := self._failed_check.get((problem, candidate)):
            raise CandidateError(failure, candidate)
        if (problem, candidate) in self._passed_check:
            return
        runtime = self.tuner.runtime
        built = runtime.build(problem, [candidate], to_test=True)[candidate]
        if isinstance(built, Failure):
            raise CandidateError(built, candidate)
        try:
            with (
                blaming(candidate, Status.RUN_FAILED, "its check"),
                runtime.testbed(problem) as testbed,
            ):
                testbed.check(candidate)
        except CandidateError as error:
            if not error.failure.temporary:
                self._failed_check[problem, candidate] = error.failure
            raise
        self._passed_check.add((problem, candidate))

    def _checked_scope(self, scope: Scope) -> Scope:
        for pattern in scope.patterns:
            if pattern not in self._checked_patterns:
                from tilecast.engine.filters import require_known

                require_known(pattern, self.candidates)
                self._checked_patterns.add(pattern)
        return scope

    def _knowledge(self, problem: Problem, scope: Scope | None) -> Knowledge:
        records = self._tuner.records  # type: ignore[union-attr]  # Every caller has a device.
        return records.knowledge(problem, scope or self.scope(), self.candidates)

    def _lookup_within(self, problem: Query, k: int, scope: Scope) -> Solutions:
        problem, cache = self.checked(problem), self._cache
        key = (problem.cache_key, k, scope.clauses)
        if found := cache.get(key):
            self._hits += 1
            return found  # type: ignore[no-any-return]
        self._misses += 1
        found = self.rank(problem, k, scope)
        if 0 < len(found) <= _LONGEST_CACHED_ANSWER:
            self._remember(cache, key, found)
        return found

    def _remember(self, cache: _Answers, key: tuple[Any, ...], answer: object) -> None:
        """Adds an answer to `cache`, which must be the one that was in use when the work began."""
        # It takes no lock, so others must copy the cache, in one step, to go through it.
        cache[key] = answer
        (order := self._cached_keys).append(key)
        if len(order) > CACHE_SIZE:
            # Old answers have left the processor's caches, and are fetched sooner several at once.
            for _ in range(1 + CACHE_SIZE // 128):
                self._cache.pop(order.popleft(), None)

    def _forget(self, problem: Problem, seen: _Answers | None = None) -> _Answers:
        """Drops the cached answers for these sizes. Returns the new cache, or `seen` if stale."""
        sizes = problem.cache_key[:3]
        # The cache is replaced, so that a lookup in flight puts its stale answer in the old one.
        with self._cache_lock:
            old, kept = self._cache, self._cache.copy()
            for key in list(kept):
                if (key[0] if type(key[0]) is tuple else key)[:3] == sizes:
                    del kept[key]
            self._cache = kept
            return self._cache if seen is None or seen is old else seen

    def _recall(self, problem: Problem, request: Request, may_build: bool) -> TuneResult | None:
        """Answers without timing: from the store or, in predict mode, from the model."""
        cache, scope = self._cache, request.scope
        key = (problem.cache_key, request.mode, scope.clauses, request.priming)
        if cached := cache.get(key):
            return cached  # type: ignore[no-any-return]
        from tilecast.engine.results import TuneResult

        known = self.stored_winner(problem, scope)
        if known and self._answers(known, problem, request, may_build):
            result = TuneResult(self.candidates.known_solution(problem, known), "stored")
            # A lookup may have cached a prediction before another process stored this winner.
            self._remember(self._forget(problem, cache), key, result)
            return result
        if request.mode != "predict":
            return None
        if not (best := self._lookup_within(problem, 1, scope)):
            why = best.note or "no candidate applies, or all are known to fail"
            raise InvalidInputError(f"nothing is predicted for {problem}: {why}; tune it")
        miss = self._why_not_stored(problem, request) if self._tuner else None
        if best[0].source == "partial":
            return TuneResult(best[0], "stored", incomplete=miss)
        return TuneResult(best[0], "predicted", note=best.note, miss=miss)

    def _answers(self, known: Known, problem: Problem, request: Request, may_build: bool) -> bool:
        """Whether a stored winner makes a search needless."""
        if known.source == "partial" or request.shortfall_of(known, problem, self.candidates):
            return False
        if known.time_us or request.mode == "predict":
            return True
        # A frozen pick from another compiler or kernel version stands if it still builds.
        from tilecast.bench.interfaces import Built

        builds = self.tuner.runtime.build(problem, [known.candidate]) if may_build else {}
        return isinstance(builds.get(known.candidate), Built)

    def _why_not_stored(self, problem: Problem, request: Request) -> str | None:
        known, reason = self.stored_winner(problem, request.scope), None
        if known and known.time_us and known.source != "partial":
            reason = request.shortfall_of(known, problem, self.candidates)
        return reason or self.tuner.records.miss(problem, request.scope)

    def _preferences(
        self, problem: Problem, scope: Scope, neighbour: Problem | None
    ) -> Iterator[Solution]:
        """Yields the best pick, then the stored search's runners-up, and then the model's order."""
        records, candidates = self.tuner.records, self.candidates
        best = self._lookup_within(problem, 1, scope)
        if neighbour and best and best[0].source == PREDICTED:
            from tilecast.engine.binding import corrected_pick

            failed = self._knowledge(problem, scope).failed
            timed = records.ranking(neighbour, scope, candidates)
            timed = [trial for trial in timed if trial.candidate not in failed]
            yield corrected_pick(best[0], neighbour, timed, candidates, scope)
        yield from best
        tried = [each.candidate for each in best]
        for _ in range(_MOST_RUNNERS_UP):
            if known := records.knowledge(problem, scope, candidates, tried).winner:
                tried.append(known.candidate)
                yield candidates.known_solution(problem, known)
        yield from self.rank(problem, 2**30, scope, unranked=True)
