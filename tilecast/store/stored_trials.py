"""A store's trials, as measurements to train on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from functools import cache

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_from, has_counts
from tilecast.kernels.gemm import Gemm
from tilecast.kernels.vendor_family import VENDOR
from tilecast.predictor.measurements import Measurements
from tilecast.predictor.provenance import Provenance
from tilecast.store.entries import Conditions, standing, stored_config
from tilecast.store.folder import Store
from tilecast.store.keys import PROBLEM_KEY


def stored_measurements(store: Store, conditions: Conditions) -> Measurements:
    """Completed measurements only. A candidate that was timed more than once gives its median."""
    taken: dict[Gemm, dict[Candidate, list[float]]] = defaultdict(lambda: defaultdict(list))
    problem_of, candidate_of = cache(_problem), cache(_candidate)
    for key, kernel, config, time_us in store.timed_trials(conditions):
        if (problem := problem_of(key)) and (candidate := candidate_of(kernel, config)):
            taken[problem][candidate].append(time_us)
    times = {
        problem: {candidate: statistics.median(each) for candidate, each in row.items()}
        for problem, row in taken.items()
    }
    return Measurements(times, provenance=provenance_of(conditions))


def provenance_of(conditions: Conditions) -> Provenance:
    device, _, compiler, timing, kernels = conditions
    # Builds of one version differ too little for a model to care.
    compiler = compiler.partition(";")[0]
    trained = (each for each in kernels.split() if not each.startswith(f"{VENDOR.kernel}@"))
    return Provenance(device, compiler, timing, " ".join(trained))


def newest_conditions(store: Store, hardware: Hardware) -> Conditions | None:
    """Of the latest search on a device that `hardware` describes."""

    def describes(conditions: Conditions) -> bool:
        whole = conditions.compute_units == hardware.limits.compute_units
        return whole and provenance_of(conditions).is_from(hardware)

    searches = standing(store.entries_like("gemm "))
    return next(filter(describes, (each.key.conditions for each in searches)), None)


def _problem(key: str) -> Gemm | None:
    """None for a row that was edited into nonsense. The same goes for `_candidate`."""
    if not (match := PROBLEM_KEY.fullmatch(str(key))):
        return None
    m, n, k, dtype, layout, batch, _, beta = match.groups()
    try:
        return Gemm(int(m), int(n), int(k), dtype, layout, int(batch), beta=float(beta != "0"))
    except InvalidInputError:
        return None


def _candidate(kernel: str, config: str) -> Candidate | None:
    if (knobs := stored_config(config)) is None:
        return None
    candidate = candidate_from(kernel, knobs)
    return candidate if candidate and has_counts(candidate) else None
