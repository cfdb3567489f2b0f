"""A kernel's winners as the tuned-config JSON that vLLM loads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tilecast.autotuning.journal import Tuning
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.paths import PathLike, user_path, write_atomically
from tilecast.kernels.foreign import Value
from tilecast.predictor.likeness import Point, is_size

Table = dict[str, dict[str, Value]]

_RENAMED = {
    "block_m": "BLOCK_SIZE_M",
    "block_n": "BLOCK_SIZE_N",
    "block_k": "BLOCK_SIZE_K",
    "group_m": "GROUP_SIZE_M",
}
# vLLM passes every entry to its own kernel, so nothing else may be there.
_OPTIONS = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_UNNAMED_DTYPES = (None, "fp16", "bf16")
_DTYPES = ("fp8_w8a8", "fp8_w8a16", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32")


def file_name(
    product: str,
    n: int,
    experts: int | None,
    k: int | None,
    dtype: str | None,
    block_shape: Sequence[int] | None,
) -> str:
    if (experts is None) == (k is None):
        raise InvalidInputError("give experts for a fused MoE layer, or k for a dense one")
    if not all(map(is_size, (n, k if experts is None else experts, *(block_shape or ())))):
        raise InvalidInputError("n, experts, k and block_shape take whole numbers of 1 or more")
    if block_shape is not None and len(block_shape) != 2:
        raise InvalidInputError(f"block_shape is {block_shape!r}; give its n and its k")
    if dtype not in (*_UNNAMED_DTYPES, *_DTYPES):
        raise InvalidInputError(f"dtype is {dtype!r}; vLLM has fp16, bf16, {', '.join(_DTYPES)}")
    device = re.sub(r"[\s/]+", "_", product)
    if k is None:
        parts = [f"E={experts}", f"N={n}"]
        device = "NVIDIA_H200" if "H200" in device.split("_") else device
    elif block_shape and dtype in (None, "fp8_w8a8"):
        parts, dtype = [f"N={n}", f"K={k}"], "fp8_w8a8"
    else:
        raise InvalidInputError("vLLM's dense files are for fp8_w8a8 with a block_shape; give one")
    parts.append(f"device_name={device}")
    parts += [] if dtype in _UNNAMED_DTYPES else [f"dtype={dtype}"]
    parts += [f"block_shape=[{block_shape[0]},{block_shape[1]}]"] if block_shape else []
    return ",".join(parts) + ".json"


def table_of(
    tunings: Sequence[Tuning],
    tokens: str,
    per_token: int,
    where: Mapping[str, object],
    roles: Mapping[str, str | int],
) -> Table:
    """By token count, rising. The newest tuning of a count stands."""
    if not is_size(per_token):
        raise InvalidInputError(f"per_token is {per_token!r}; give a whole number of 1 or more")
    chosen = [each for each in tunings if where.items() <= dict(each.problem).items()]
    if not chosen:
        raise InvalidInputError(f"no measured winner{f' has {where}' if where else ''}; tune first")
    problems = [dict(each.problem) for each in chosen]
    if not all(is_size(problem.get(tokens)) for problem in problems):
        raise InvalidInputError(f"{tokens!r} is no size in the key; name the token count in tokens")
    others = sorted({name for problem in problems for name in problem} - {tokens})
    if mixed := [name for name in others if len({each.get(name) for each in problems}) > 1]:
        raise InvalidInputError(f"the winners differ in {', '.join(mixed)}; pick one with where=")
    winners = {
        max(int(problem[tokens]) // per_token, 1): tuning.winner
        for problem, tuning in zip(problems, chosen, strict=True)
    }
    return {str(count): _entry(winners[count], roles) for count in sorted(winners)}


def write(folder: PathLike, name: str, table: Table) -> Path:
    path = user_path(folder, "the folder") / name
    with suppress(OSError):  # Writing names the cause.
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, (json.dumps(table, indent=4) + "\n").encode())
    return path


def _entry(config: Point, roles: Mapping[str, str | int]) -> dict[str, Value]:
    knobs, entry = {"GROUP_SIZE_M": 1} | dict(config), dict[str, Value]()
    for role, theirs in _RENAMED.items():
        ours = roles.get(role, theirs)
        if isinstance(ours, str) and ours not in knobs:
            raise InvalidInputError(f"the configs have no {ours}; name their {role} in gemm=")
        entry[theirs] = knobs[ours] if isinstance(ours, str) else ours
    split = roles.get("split_k", "SPLIT_K")
    entry |= {"SPLIT_K": knobs[split]} if isinstance(split, str) and split in knobs else {}
    return entry | {name: knobs[name] for name in _OPTIONS if name in knobs}
