"""How a problem is keyed, and how two keys differ. The keys are part of the stored formats."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tilecast.kernels.gemm import Gemm
from tilecast.kernels.operands import Problem
from tilecast.store.entries import Entry, Key

PROBLEM_KEY = re.compile(
    r"gemm (\d+)x(\d+)x(\d+) (?P<dtype>\w+) (?P<layout>\w+) batch=(?P<batch>\d+) "
    r"alpha=(?P<alpha>\S+) beta=(?P<beta>\S+)"
)


def autotune_prefix(kernel: str) -> str:
    """A decorated kernel's problems go on with their values as JSON."""
    return f"triton {kernel} "


def sizes_key(problem: Problem) -> str:
    """Its first two words."""
    if not isinstance(problem, Gemm):
        return " ".join(str(problem).split()[:2]) + " "
    return f"gemm {problem.m}x{problem.n}x{problem.k} "


def problem_key(problem: Problem) -> str:
    if not isinstance(p := problem, Gemm):
        return str(problem)
    alpha, beta = _scale_key(p.alpha), _scale_key(p.beta)
    return f"{sizes_key(p)}{p.dtype} {p.layout} batch={p.batch} alpha={alpha} beta={beta}"


def _scale_key(scale: float) -> str:
    """A scale's value changes no kernel, so moderate ones share a result. With 1, the output
    check passes a kernel that ignores it, and an extreme one hides a term from the check."""
    if scale in (0, 1):
        return str(int(scale))
    return "any" if 1 / 16 <= abs(scale) <= 16 else repr(scale)


def nearest_differences(key: Key, entries: Iterable[Entry]) -> list[str] | None:
    """From the entry that is most like the key. None if there is no entry."""
    return min((differences(entry.key, key) for entry in entries), key=len, default=None)


def differences(then: Key, now: Key) -> list[str]:
    old, new = _fields(then), _fields(now)
    found = [
        f"{name} ({old[name]}, now {new[name]})"
        for name in new
        if old.get(name, new[name]) != new[name]
    ]
    if then.chosen != now.chosen:
        found.append("set of candidates")
    before, after = then.versions, now.versions
    changed = [name for name in after if before.get(name, after[name]) != after[name]]
    if then.chosen == now.chosen and before.keys() != after.keys():
        found.append("set of kernel families")
    return found + [f"kernel source ({name})" for name in changed]


def _fields(key: Key) -> dict[str, object]:
    problem = PROBLEM_KEY.fullmatch(key.problem)
    conv = {"convolution": key.problem} if key.problem.startswith("conv ") else {}
    return (problem.groupdict() if problem else conv) | {
        "device": key.device,
        "compute-unit count": key.compute_units,
        "compiler": key.compiler,
        "timing method": key.timing,
    }
