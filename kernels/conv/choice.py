"""A convolution's candidate, with the numbers that describe it whatever the layer's sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from struct import Struct
from typing import Any

from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import Family

# Saved models depend on these names and their order. First come an algorithm and a GEMM family.
FLAGS = (
    *("implicit_gemm", "gemm", "winograd", "fft", "direct"),
    *("triton_specialised", "triton_persistent", "triton_stream_k", "triton_skinny"),
)
_NAMED = (
    *("block_m", "block_n", "block_k", "num_warps", "num_stages"),
    *("split_k", "swapped", "in_turn"),
)
# A family's other knobs, in its own order.
_OTHERS = ("first_other", "second_other", "third_other")
FEATURES = (*FLAGS, *_NAMED, *_OTHERS)
_PACK_KNOBS = Struct(f"{len(_NAMED + _OTHERS)}f").pack


@dataclass(slots=True, eq=False)
class Choice:
    """Layers of one kind share it, so that a lookup only gathers its numbers."""

    candidate: Candidate
    # Its `FEATURES`, and the `Tiling` of any product, in float32.
    features: bytes
    tiling: bytes = b""
    shared_bytes: int = 0
    # If it is built on one of our GEMMs: that GEMM's workspace, as so many bytes and so many
    # split-K partials, and why it cannot leave its sums in fp32.
    scratch_bytes: int = 0
    partials: int = 0
    fp32_refusal: str | None = None


def features_of(candidate: Candidate) -> bytes:
    values = (*candidate.values, 0)
    flags, knobs = _layout(candidate.family, values[0] if type(values[0]) is str else None)
    return flags + _PACK_KNOBS(*knobs(values))


@cache
def _layout(family: Family, gemm: str | None) -> tuple[bytes, Callable[[Any], Any]]:
    """The flags, and what picks the knobs from a config's values, which a 0 must follow."""
    own = (getattr(family, "algorithm", None), gemm)
    knobs = enumerate(family.knobs.items())
    places = {name: at for at, (name, legal) in knobs if not isinstance(legal[0], str)}
    named = [places.pop(name, -1) for name in _NAMED]
    others = [*places.values(), *[-1] * len(_OTHERS)][: len(_OTHERS)]
    flags = Struct(f"{len(FLAGS)}f").pack(*(name in own for name in FLAGS))
    return flags, itemgetter(*named, *others)
