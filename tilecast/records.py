"""What is already known about problems on one device: the store, over frozen files."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilecast.bench.failures import Failure
from tilecast.bench.runtime import Setup
from tilecast.filters import Scope
from tilecast.hardware_models.errors import TilecastWarning
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_from, kernel_versions
from tilecast.kernels.gemm import Gemm
from tilecast.kernels.trial import ATTEMPTED, Status, Trial
from tilecast.offers import Known, Offers
from tilecast.predictor.measurements import Measurements
from tilecast.refinement import ModelShelf
from tilecast.store import keys, trial_rows
from tilecast.store.entries import Conditions, Entry, Key, Outcome, Row, open_crashes, standing
from tilecast.store.folder import Store
from tilecast.store.frozen import read_frozen
from tilecast.store.stored_trials import provenance_of, stored_measurements

Reorder = Callable[[list[Trial]], list[Trial]]


class Finding(NamedTuple):
    """A search, as the store wants it."""

    search: str
    finished: bool
    scope: tuple[str, ...]
    primed: bool
    busy: bool
    # In order of time.
    trials: Sequence[Trial]


class Records:
    """`reorder` is the user's own ranking. It applies on reading, and so binds nobody else."""

    def __init__(
        self,
        setup: Setup,
        offers: Offers,
        store: Store,
        frozen: Sequence[Path] = (),
        reorder: Reorder | None = None,
    ) -> None:
        self._families, self._store, self._reorder = offers.families, store, reorder
        self.conditions = Conditions(*setup, kernel_versions(self._families))
        self.provenance = provenance_of(self.conditions)
        self.shelf = ModelShelf(store.folder, self.conditions)
        device, units, *rest = self.conditions
        self._key_fields = (device, units, _digest(offers.selection), *rest)
        self._frozen: dict[str, list[Entry]] = defaultdict(list)
        for path in frozen:
            self._add_frozen(path)

    def known(self, problem: Gemm, scope: Scope, offers: Offers) -> Known | None:
        """The best that is known: one that settles the question, if there is any."""
        fallback = None
        for source, entry in self._answers(problem, scope):
            finished, current = entry.outcome == Outcome.FINISHED, entry.key == self._key(problem)
            for place, trial in enumerate(self._ranking(entry)):
                need = trial.workspace_bytes
                if offers.offers(problem, trial.candidate) and scope.allows(
                    trial.candidate, problem, need
                ):
                    # What a guided search left behind its winner may not be the best of the rest.
                    settles = finished and (place == 0 or entry.search == "full")
                    # A frozen pick outlives a new compiler or kernel version, but not its time.
                    time_us = trial.time_us if current else None
                    origin = source if settles else "partial"
                    known = Known(trial.candidate, origin, entry.search, time_us, entry.primed)
                    if settles:
                        return known
                    fallback = fallback or known
                    break
        return fallback

    def ranking(self, problem: Gemm, scope: Scope) -> list[Trial]:
        """The timed trials of the newest search that answers, best first."""
        key = self._key(problem)
        current = (entry for _, entry in self._answers(problem, scope) if entry.key == key)
        entry = min(current, key=lambda each: each.outcome != Outcome.FINISHED, default=None)
        return list(self._ranking(entry)) if entry else []

    def incumbents(self, problem: Gemm) -> list[Candidate]:
        """The last winners on this device, under whatever conditions: worth a place in a race."""
        key = self._key(problem)
        stored = [
            entry
            for entry in standing(self._store.entries(key))
            if entry.outcome == Outcome.FINISHED
            and not entry.scope
            and entry.key.chosen == key.chosen
        ]
        hit = [entry for entry in stored if entry.key == key][:1]
        frozen = [
            entry for entry in self._frozen_for(problem) if entry.key.question == key.question
        ]
        found = (self._candidate(entry.first) for entry in (*hit, *stored[:1], *frozen))
        return list(dict.fromkeys(filter(None, found)))

    def unfinished(self, problem: Gemm, scope: Scope, primed: bool) -> Finding | None:
        """The search to carry on from, with the trials that still hold."""
        key = self._key(problem)
        searches = (e for e in self._store.entries(key) if e.key == key and e.search)
        entry = next((each for each in searches if scope.covers(each.scope)), None)
        if entry is None or entry.outcome != Outcome.UNFINISHED or entry.primed != primed:
            return None
        # A failure is cheap to meet again, unless it is a crash, and those are kept apart.
        kept = (Status.TIMED, Status.CUT_OFF, Status.WRONG_OUTPUT, Status.FINALISE_FAILED)
        trials = [
            trial
            for trial in self._trials(self._store.rows(entry))
            if trial.status in kept and not trial.temporary
        ]
        return Finding(entry.search, False, entry.scope, primed, entry.busy, trials)

    def crashes(self, problem: Gemm) -> dict[Candidate, Failure]:
        """Under this compiler, and of each family's present version."""
        key, found = self._key(problem), dict[Candidate, Failure]()
        for entry in open_crashes(self._store.entries(key)):
            kernel = entry.first.kernel
            same_code = entry.key.versions.get(kernel) == key.versions.get(kernel)
            candidate, failure = self._candidate(entry.first), trial_rows.failure_of(entry.first)
            if same_code and entry.key.compiler == key.compiler and candidate and failure:
                found.setdefault(candidate, failure)
        return found

    def miss(self, problem: Gemm, scope: Scope) -> str | None:
        """Why the nearest stored result does not answer. None if no result has these sizes."""
        key, prefix = self._key(problem), keys.sizes_key(problem)
        every = [*self._store.entries_like(prefix), *self._frozen_for(problem)]
        searches = [entry for entry in every if entry.search]
        if differences := keys.nearest_differences(key, searches):
            return f"the nearest stored result has another {' and '.join(differences)}"
        if not searches:
            return None
        if not (hits := [entry for entry in standing(every) if entry.key == key]):
            return "no stored winner has held"
        if not (covered := [entry for entry in hits if scope.covers(entry.scope)]):
            return f"the stored search was limited by {', '.join(hits[0].scope)}"
        if all(entry.outcome != Outcome.FINISHED for entry in covered):
            return "the stored search is unfinished"
        return "the stored winner cannot be used here"

    def save(self, problem: Gemm, finding: Finding) -> bool:
        """Only attempted trials are kept. Says whether they reached the disk."""
        first, *rest = (trial_rows.row_of(t) for t in finding.trials if t.status in ATTEMPTED)
        outcome = Outcome.FINISHED if finding.finished else Outcome.UNFINISHED
        entry = Entry(self._key(problem), finding.search, "", first, outcome, *finding[2:5])
        return self._store.add(entry, rest)

    def save_failure(self, problem: Gemm, candidate: Candidate, failure: Failure) -> None:
        """Any search that the candidate won stops answering. A crash is also not tried again."""
        outcome = Outcome.CRASHED if failure.crashed else Outcome.EVICTED
        row = trial_rows.row_of_failure(candidate, failure)
        self._store.add(Entry(self._key(problem), "", "", row, outcome))

    def catch_up(self) -> None:
        """With what other hosts have published."""
        self._store.database.exchange()

    def measurements(self) -> Measurements:
        return stored_measurements(self._store, self.conditions)

    def refit_is_due(self) -> bool:
        return self.shelf.is_due(self._store.problem_count(self.conditions))

    def close(self) -> None:
        self._store.close()

    def _answers(self, problem: Gemm, scope: Scope) -> Iterator[tuple[str, Entry]]:
        key = self._key(problem)
        stored = self._store.entries(key)
        frozen = [e for e in self._frozen_for(problem) if e.key.question == key.question]
        for entry in standing([*stored, *frozen]):
            if scope.covers(entry.scope) and (entry.key == key or not entry.uid):
                yield "stored" if entry.uid else "frozen", entry

    def _ranking(self, entry: Entry) -> Iterator[Trial]:
        """Most callers need only the first, which the entry has already."""
        if not entry.uid or not self._reorder:
            if not (winner := list(self._trials([entry.first]))):
                return
            yield from winner
        if entry.uid:
            timed = [t for t in self._trials(self._store.rows(entry)) if t.status is Status.TIMED]
            yield from self._reorder(timed) if self._reorder else itertools.islice(timed, 1, None)

    def _trials(self, rows: Sequence[Row]) -> Iterator[Trial]:
        for row in rows:
            if (candidate := self._candidate(row)) and (
                trial := trial_rows.trial_of(row, candidate)
            ):
                yield trial

    def _candidate(self, row: Row) -> Candidate | None:
        return candidate_from(row.kernel, row.config, self._families)

    def _key(self, problem: Gemm) -> Key:
        return Key(keys.problem_key(problem), *self._key_fields)  # type: ignore[arg-type]

    def _frozen_for(self, problem: Gemm) -> Sequence[Entry]:
        return self._frozen.get(keys.sizes_key(problem), ()) if self._frozen else ()

    def _add_frozen(self, path: Path) -> None:
        entries = read_frozen(path)
        for entry in sorted(entries, key=lambda each: each.created_utc, reverse=True):
            self._frozen[" ".join(entry.key.problem.split()[:2]) + " "].append(entry)
        if entries and not any(entry.key[1:4] == self._key_fields[:3] for entry in entries):
            theirs, (device, units, *_) = entries[0].key, self.conditions
            warnings.warn(
                f"no entry of {path} is for these candidates on {device} with {units} compute "
                f"units (the first is for {theirs.device} with {theirs.compute_units}); tune and "
                "freeze on this device",
                TilecastWarning,
                stacklevel=1,
            )


def _digest(selection: Sequence[str] | None) -> str:
    """Part of the stored formats."""
    if selection is None:
        return ""
    return hashlib.sha256(" ".join(sorted(selection)).encode()).hexdigest()[:12]
