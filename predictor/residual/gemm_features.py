"""The inputs of the networks that correct GEMM times.

Saved models depend on these features, in this order. The C core repeats the problem's and the
schedule's features bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm.catalogue import families_for
from tilecast.kernels.gemm.family import tiling_of
from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm, Variant
from tilecast.kernels.tiling import Column, Tiling
from tilecast.predictor.analytical.gemm import Coefficients, Cost, coefficients, cost, sizes_of
from tilecast.predictor.correction import Inputs, rough_log2
from tilecast.predictor.network import Floats

# A feature's reach is the distance, in octaves, that each unit outside its training range adds. The
# correction fades with distance. A feature with a reach of 0 is only clipped to its range.
PROBLEM_REACH = {
    "m": 1, "n": 1, "k": 1, "batch": 0.5, "input_bytes": 1, "outputs": 1,
    "a_alignment": 0, "b_alignment": 0, "n_alignment": 0, "k_alignment": 0,
}  # fmt: skip
# `far` is the larger of the last-level cache's term and DRAM's.
SCHEDULE = (
    "time", "compute", "loads", "l2", "far", "latency", "epilogue", "waves", "steps",
    "unit_blocks", "tiles_m", "tiles_n", "fill_m", "fill_n", "unit_fill", "wave_fill",
)  # fmt: skip
CANDIDATE = (
    "block_m", "block_n", "step_bytes", "grain_m", "warps", "stages", "split_k", "is_split",
    "group_m", "threads", "occupancy", "registers", "shared_bytes", "steps_in_flight", "grouped",
    "is_library", "math_cycles", "stall_cycles", "store_cycles", "a_load_cycles", "b_load_cycles",
    "a_run_bytes", "b_run_bytes",
)  # fmt: skip
VARIANT_REACH = {
    "itemsize": 3, "plain_multiply_adds": 4, "a_transposed": 2, "b_transposed": 2,
    "a_access_bytes": 2, "b_access_bytes": 2, "c_access_bytes": 1, "reads_c": 1,
    "compute_units": 4,
}  # fmt: skip
# New features go last. A model that was saved without them opens with no weight on them.
# `is_resident` means a persistent kernel, and `in_turn` ping-pong scheduling.
METHOD = ("is_resident", "block_grain", "hidden_sum_share", "start_us", "swapped", "in_turn")
NAMES = (*PROBLEM_REACH, *SCHEDULE, *CANDIDATE, *VARIANT_REACH, *METHOD)
REACH = np.array([(PROBLEM_REACH | VARIANT_REACH).get(name, 0) for name in NAMES], np.float32)
# A knob outside its training range only raises the uncertainty. The correction does not fade, so
# that one problem's candidates stay comparable.
_KNOBS = ("block_m", "block_n", "step_bytes", "warps", "stages", "split_k", "is_resident")
# The features before this one depend on the problem's size.
FIRST_STATIC = len(PROBLEM_REACH) + len(SCHEDULE)

# The C core is compiled for these.
SHORTLIST, FINALISTS = 24, 12
WIDTHS = (len(NAMES), 32, 16, 1)
INPUTS = Inputs(
    range(len(PROBLEM_REACH)),
    range(len(PROBLEM_REACH), FIRST_STATIC),
    range(FIRST_STATIC, len(NAMES)),
    REACH,
    [NAMES.index(name) for name in _KNOBS],
)

# The leading knob values of the candidates that `analytical_signature` uses.
_GPU_PROBES = ((16, 64, 128, 4, 3, 4, 8), (128, 128, 64, 8, 3, 1, 8))
_CPU_PROBES = ((16, 64, 64, 4, 16, 1), (128, 256, 256, 4, 16, 2))

_ONE = np.float32(1)


def kind_of(hardware: Hardware, variant: Variant) -> str:
    """The name of the class of problems that shares a network. Model files store it.

    The analytical model errs differently for each. One small network for each ranks better than one
    for all, at the same cost to a lookup.
    """
    if not (hardware.speeds and hardware.speeds.matrix_flops_per_cycle(variant.math_dtype)):
        return "no matrix unit"
    # These have main loops of their own. fp8 scales its sums at each step, with blocks or without.
    if variant.widens:
        return "mixed types"
    if variant.dtype == "int8":
        return "int8"
    if variant.scaling == "block128" and not variant.is_fp8:
        return "scaled by block"
    if variant.itemsize == 4:
        return "32-bit"
    aligned = min(variant.a_access_bytes, variant.b_access_bytes) == VECTOR_BYTES
    return f"{8 * variant.itemsize}-bit{'' if aligned else ' unaligned'}"


def analytical_signature(hardware: Hardware) -> float:
    """A few problems' mean log time, which moves with the analytical model or the device.

    The features are made from that model's terms, so a network is valid only while this holds.
    """
    problems = [Gemm(m, 4096, 2048, hardware.default_dtype) for m in (16, 2048)]
    variant = problems[0].variant
    family = next(each for each in families_for(hardware) if each.space(hardware, variant))
    defaults = tuple(values[0] for values in family.knobs.values())
    probes = _CPU_PROBES if hardware.is_cpu else _GPU_PROBES
    candidates = [Candidate(family, (*each, *defaults[len(each) :])) for each in probes]
    model = coefficients(tiling_of(candidates, hardware, variant), hardware, variant)
    times = (cost(model, sizes_of(problem, model.device)).total_us for problem in problems)
    return float(sum(np.log(each, dtype=float).mean() for each in times)) / len(problems)


def problem_features(problem: Gemm, model: Coefficients) -> Floats:
    """The features that `PROBLEM_REACH` names, which all of a problem's candidates share."""
    m, n, k, batch, *alignments = sizes_of(problem, model.device)
    input_bytes = (m + n) * k * batch * model.device.itemsize
    n_alignment, k_alignment = min(problem.n & -problem.n, 128), min(problem.k & -problem.k, 4096)
    sizes = (m, n, k, batch, input_bytes, m * n * batch)
    return rough_log2([*sizes, *alignments, n_alignment, k_alignment])


def schedule_features(problem: Gemm, model: Coefficients, cost: Cost, rows: Column) -> Floats:
    """The features that `SCHEDULE` names, for each of `rows`."""
    c, terms, counts = model.candidates, cost.terms, cost.counts
    m, n, batch = map(np.float32, (problem.m, problem.n, problem.batch))
    blocks = counts.tiles_m * counts.tiles_n * batch * c.split_k
    far = np.maximum(terms.llc, terms.dram)
    parts = np.array([terms.compute, terms.loads, terms.l2, far, terms.latency, terms.epilogue])
    tile_fills = (m / (counts.tiles_m * c.block_m), n / (counts.tiles_n * c.block_n))
    fills = (
        blocks / (counts.unit_blocks * c.units),
        blocks / (counts.waves * c.units * c.occupancy),
    )
    total = cost.total_us[rows]
    columns = (
        [rough_log2(total)],
        parts[:, rows] * (_ONE / total),
        rough_log2(np.array([*counts, *tile_fills])[:, rows]),
        np.array(fills)[:, rows],
    )
    return np.concatenate(columns).T


def static_features(
    candidates: Sequence[Candidate],
    tiling: Tiling,
    model: Coefficients,
    hardware: Hardware,
    variant: Variant,
) -> Floats:
    """Each candidate's features that do not depend on the problem's size.

    Speeds are in cycles, so that a GPU that differs only in its clock gets the same features.
    """
    t, speeds, group_rows = tiling, hardware.speeds, hardware.limits.warp_group_rows
    assert speeds, "there is no model without speeds"
    has_tensor_cores = bool(speeds.matrix_flops_per_cycle(variant.math_dtype))
    scales: dict[str, Any] = {
        "block_m": t.block_m,
        "block_n": t.block_n,
        "step_bytes": t.block_k * variant.itemsize,
        "grain_m": np.maximum(t.grain_m, 1),
        "warps": t.warps,
        "split_k": t.split_k,
        "group_m": t.group_m,
        "threads": np.maximum(t.units, 1),
        "occupancy": model.candidates.occupancy,
        "registers": t.registers,
        "shared_bytes": t.shared_bytes + 1,
        "math_cycles": t.math_cycles / (t.block_m * t.block_n * t.block_k),
        "stall_cycles": t.stall_cycles + 1,
        **{f"{n}_cycles": getattr(t, f"{n}_cycles") + 1e-3 for n in ("store", "a_load", "b_load")},
        "a_run_bytes": np.minimum(t.a_run_bytes, 4096),
        "b_run_bytes": np.minimum(t.b_run_bytes, 4096),
        "itemsize": variant.itemsize,
        "a_access_bytes": variant.a_access_bytes,
        "b_access_bytes": variant.b_access_bytes,
        "c_access_bytes": min(variant.align_n * variant.output_itemsize, VECTOR_BYTES),
        "compute_units": hardware.limits.compute_units,
    }
    plain: dict[str, Any] = {
        "stages": _knob(candidates, "num_stages"),
        "is_split": t.split_k > 1,
        "steps_in_flight": np.minimum(t.steps_in_flight, 8),
        "grouped": (t.block_m >= group_rows) & bool(group_rows and has_tensor_cores),
        "is_library": t.refetches == 0,
        "plain_multiply_adds": not has_tensor_cores,
        "a_transposed": variant.a_transposed,
        "b_transposed": variant.b_transposed,
        "reads_c": variant.reads_c,
        "is_resident": t.most_resident > 0,
        **{name: getattr(t, name) for name in ("block_grain", "hidden_sum_share", "start_us")},
        **{name: _knob(candidates, name) for name in ("swapped", "in_turn")},
    }
    names = NAMES[FIRST_STATIC:]
    features = np.empty((len(names), len(candidates)), np.float32)
    for place, name in enumerate(names):
        features[place] = plain[name] if name in plain else scales[name]
    logged = [name in scales for name in names]
    features[logged] = rough_log2(features[logged])
    return features.T


def _knob(candidates: Sequence[Candidate], name: str) -> list[int]:
    """Each candidate's value of a knob, or 0 if its family has no such knob."""
    families = {each.family.name: each.family.knobs for each in candidates}
    places = {family: [*knobs].index(name) for family, knobs in families.items() if name in knobs}
    return [
        0 if (place := places.get(each.family.name)) is None else each.values[place]
        for each in candidates
    ]
