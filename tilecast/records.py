"""What is already known about problems on one device: the store, over a frozen file."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Sequence
from typing import Literal

from tilecast.bench.runtime import Runtime
from tilecast.frozen import read_frozen
from tilecast.hardware_models.errors import TilecastWarning
from tilecast.hardware_models.paths import user_path
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_from, families_for, kernel_versions
from tilecast.kernels.gemm import Gemm
from tilecast.lookup import Known
from tilecast.predictor.measurements import Measurements
from tilecast.refinement import ModelShelf
from tilecast.results import TuneResult
from tilecast.store import Conditions, Key, Store
from tilecast.stored_trials import provenance_of, stored_measurements


class Records:
    def __init__(
        self,
        runtime: Runtime,
        store: str | os.PathLike[str] | Literal[False],
        frozen: str | os.PathLike[str] | None,
        chosen: Sequence[Candidate] | None,
    ) -> None:
        device, units, compiler, timing = runtime.setup
        kernels = kernel_versions(families_for(runtime.hardware))
        self.conditions = Conditions(device, units, compiler, timing, kernels)
        self.provenance = provenance_of(self.conditions)
        self._key_fields = (device, units, _digest(chosen), compiler, timing, kernels)
        folder = None if store is False else user_path(store, "the store")
        self._store, self.shelf = Store(folder), ModelShelf(folder, self.conditions)
        entries = [] if frozen is None else read_frozen(user_path(frozen, "the frozen file"))
        self._frozen = {winner.key.question: winner for winner in entries}
        if entries and not any(entry.key[1:4] == self._key_fields[:3] for entry in entries):
            theirs = entries[0].key
            warnings.warn(
                f"no entry of {frozen} is for these candidates on {device} with {units} compute "
                f"units (the first is for {theirs.device} with {theirs.compute_units}); tune and "
                "freeze on this device",
                TilecastWarning,
                stacklevel=1,
            )

    def winners(self, problem: Gemm) -> list[Known]:
        """The store's hit and then the frozen pick, as far as they exist."""
        key = self._key(problem)
        hit = next((winner for winner in self._store.winners(key) if winner.key == key), None)
        sources = {"stored": hit, "frozen": self._frozen.get(key.question)}
        # A frozen pick outlives a new compiler or kernel version, but its time does not.
        return [
            Known(candidate, source, winner.search, winner.time_us if winner.key == key else None)
            for source, winner in sources.items()
            if winner and (candidate := candidate_from(winner.kernel, winner.config))
        ]

    def incumbents(self, problem: Gemm) -> set[Candidate]:
        """The last winners on this device, under whatever conditions: worth a place in a race."""
        newest = self._store.winners(self._key(problem))[:1]
        stale = filter(None, (candidate_from(winner.kernel, winner.config) for winner in newest))
        return {*stale, *(known.candidate for known in self.winners(problem))}

    def save(self, problem: Gemm, result: TuneResult) -> None:
        assert result.search, "only a measurement is stored"
        self._store.add(self._key(problem), result.search, result.trials)

    def measurements(self) -> Measurements:
        return stored_measurements(self._store, self.conditions)

    def refit_is_due(self) -> bool:
        return self.shelf.is_due(self._store.problem_count(self.conditions))

    def close(self) -> None:
        self._store.close()

    def _key(self, problem: Gemm) -> Key:
        return Key(problem_key(problem), *self._key_fields)


def problem_key(problem: Gemm) -> str:
    """Part of the stored formats."""
    p = problem
    alpha, beta = _scale_key(p.alpha, default=1), _scale_key(p.beta, default=0)
    return f"gemm {p.m}x{p.n}x{p.k} {p.dtype} {p.layout} batch={p.batch} alpha={alpha} beta={beta}"


def _scale_key(scale: float, default: int) -> str:
    """A scale's value changes no kernel, so moderate ones share a result. An extreme one hides
    one of the two terms from the output check, so its winner is trusted for it alone."""
    if scale == default:
        return str(default)
    return "any" if 1 / 16 <= abs(scale) <= 16 else repr(scale)


def _digest(chosen: Sequence[Candidate] | None) -> str:
    if chosen is None:
        return ""
    ids = " ".join(sorted(candidate.id for candidate in chosen))
    return hashlib.sha256(ids.encode()).hexdigest()[:12]
