"""What a kernel's earlier tunings say about a new call. Nothing here launches anything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from tilecast.autotuning.journal import Journal, Tuning
from tilecast.autotuning.keys import bucket_of, ragged_edges, variant_of
from tilecast.predictor.likeness import Point, problem_distance


class Experience:
    """`sizes` are the key's run-time arguments. With `buckets`, near values share a winner."""

    def __init__(self, journal: Journal, sizes: Collection[str], buckets: bool) -> None:
        self.journal, self._sizes, self._bucketed = journal, sizes, sizes if buckets else ()
        self._indexed = 0
        self._by_bucket: dict[Point, list[Tuning]] = defaultdict(list)
        self._frozen, self._stale = self._grouped(journal.frozen), self._grouped(journal.stale)
        # For each variant and config, the ragged edges with which it has given the right answer.
        self._passed: dict[Point, dict[Point, set[frozenset[tuple[str, str]]]]] = defaultdict(dict)
        self._failed: dict[Point, set[Point]] = defaultdict(set)
        self.index()

    def index(self) -> None:
        """Takes in what the journal has gained."""
        for tuning in self.journal.current[self._indexed :]:
            self._by_bucket[self.bucket(tuning.problem)].append(tuning)
            for config, attempt in tuning.attempts.items():
                self.note(tuning.problem, config, passed=bool(attempt.time_us))
        self._indexed, self._stale = len(self.journal.current), self._grouped(self.journal.stale)

    def note(self, problem: Point, config: Point, passed: bool) -> None:
        variant = variant_of(problem, self._sizes)
        if passed:
            self._passed[variant].setdefault(config, set()).add(ragged_edges(problem, config))
        else:
            self._failed[variant].add(config)

    def bucket(self, problem: Point) -> Point:
        return bucket_of(problem, self._bucketed)

    def frozen(self, problem: Point) -> list[Tuning]:
        """Of the problem's bucket, the nearest first, and of those the newest. So are the next."""
        return self._nearest(self._frozen, problem)

    def measured(self, problem: Point) -> list[Tuning]:
        return self._nearest(self._by_bucket, problem)

    def hints(self, problem: Point) -> Iterator[Point]:
        """Winners that no longer answer by themselves."""
        earlier = (*self.measured(problem), *self._nearest(self._stale, problem))
        return (tuning.winner for tuning in earlier)

    def compiled(self, problem: Point) -> Collection[Point]:
        return self._passed[variant_of(problem, self._sizes)].keys()

    def has_failed(self, problem: Point, config: Point) -> bool:
        return config in self._failed[variant_of(problem, self._sizes)]

    def vouches(self, problem: Point, config: Point) -> bool:
        """Whether the config has passed a check that was at least as hard as this problem."""
        edges = ragged_edges(problem, config)
        passed = self._passed[variant_of(problem, self._sizes)].get(config, ())
        return any(edges <= each for each in passed)

    def _grouped(self, tunings: Iterable[Tuning]) -> dict[Point, list[Tuning]]:
        groups = defaultdict(list)
        for tuning in tunings:
            groups[self.bucket(tuning.problem)].append(tuning)
        return groups

    def _nearest(self, groups: Mapping[Point, list[Tuning]], problem: Point) -> list[Tuning]:
        newest_first = reversed(groups.get(self.bucket(problem), []))
        return sorted(newest_first, key=lambda tuning: problem_distance(problem, tuning.problem))
