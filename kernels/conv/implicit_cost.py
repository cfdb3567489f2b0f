"""What the implicit GEMM's configs cost: the tiled GEMM's costs, gathering and repacking."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from struct import pack
from typing import NamedTuple

import numpy as np

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.conv.addressing import (
    element,
    vector,
)
from tilecast.kernels.conv.choice import FEATURES, Choice, features_of
from tilecast.kernels.conv.family import Stream, one_by_one, packed
from tilecast.kernels.conv.implicit_plan import (
    ImplicitPlan,
    Loop,
    copy_tile,
)
from tilecast.kernels.family import Family
from tilecast.kernels.gemm.amd import amd_tiled_tiling
from tilecast.kernels.gemm.tiled_cost import tiled_tiling
from tilecast.kernels.gemm.triton_base import amd_options
from tilecast.kernels.tiling import (
    PARTIAL_SUM_BYTES,
    Column,
    Knobs,
    Row,
    Tiling,
    ceil_div,
)

# A config's first knobs, which decide its binary. The others are `split_k` and `repack`.
SHAPE = ("block_m", "block_n", "block_k", "num_warps", "num_stages")
_STAGING_BYTES_PER_WARP = 8192


class ImplicitConstants(NamedTuple):
    """Cost constants, taken from compiled code and then fitted to an H100's times."""

    # Instructions to check one access against the image's edges.
    check_cycles: float = 3.8
    # Instructions to turn one index of K into a tap and a channel, or into a pixel.
    decode_cycles: float = 8.1
    # Registers that hold the place of each row that a thread gathers.
    registers_per_access: float = 1.0
    # Finding a tile's pixels, and finding the taps of its phase.
    start_cycles: float = 130.0
    phase_cycles: float = 490.0
    # Index arithmetic for each element that is copied.
    copy_flops: float = 4.0


def amd_knobs(hardware: Hardware) -> dict[str, int]:
    """Returns the AMD compiler options. Where an MFMA takes 8 bytes a lane, `kpack` reads two."""
    packs = hardware.architecture.startswith(("gfx90", "gfx94"))
    return amd_options(hardware) | ({"kpack": 2} if packs else {})


def accesses(knobs: Knobs, loop: Loop, hardware: Hardware) -> tuple[Column, Column]:
    """Returns how many loads of A and of B a thread issues in one step."""
    variant, threads = loop.variant, knobs["num_warps"] * hardware.limits.warp_size
    line_bytes = knobs["block_k"] * variant.itemsize / threads
    return (
        knobs["block_m"] * line_bytes / variant.a_access_bytes,
        knobs["block_n"] * line_bytes / variant.b_access_bytes,
    )


def _tiling(knobs: Knobs, loop: Loop, hardware: Hardware, c: ImplicitConstants) -> Tiling:
    """Describes configs as the tiled GEMM's, plus the cost of gathering."""
    variant, limits = loop.variant, hardware.limits
    tiled = {"group_m": 1, "waves_per_eu": 0, "kpack": 1, **amd_knobs(hardware), **knobs}
    describe = tiled_tiling if hardware.vendor == "nvidia" else amd_tiled_tiling
    t = describe(tiled, hardware, variant)

    gathers = accesses(knobs, loop, hardware)[loop.to_weights]
    checks = 0 if loop.is_pointwise else gathers
    # A thread whose accesses run along K shares one index of K among them.
    along_k = variant.b_transposed if loop.to_weights else not variant.a_transposed
    decodes = 0 if loop.is_dense else 1 if along_k else gathers
    instructions = c.check_cycles * checks + c.decode_cycles * decodes
    registers = t.registers + c.registers_per_access * checks
    most = min(limits.max_registers_per_thread, limits.registers_per_cu // limits.warp_size)
    # The result changes layout through shared memory once the operands are done with it.
    stored = np.where((t.split_k > 1) | loop.reorders, PARTIAL_SUM_BYTES, variant.itemsize)
    staging = np.minimum(t.block_m * t.block_n * stored, t.warps * _STAGING_BYTES_PER_WARP)
    return t._replace(
        follows_chiplets=0,
        registers=np.minimum(np.ceil(registers), most),
        shared_bytes=np.maximum(t.shared_bytes, staging),
        stall_cycles=t.stall_cycles + instructions * np.maximum(t.warps / limits.simds_per_cu, 1),
        block_cycles=t.block_cycles + c.start_cycles + c.phase_cycles * loop.is_phased,
    )


class Shape(dict[int, Choice]):
    """One binary's choices, by their `split_k`. Each is made when it is first asked for."""

    def __init__(self, family: Family, knobs: Row, repack: int, tilings: Sequence[Tiling]) -> None:
        """`tilings` are those without split-K and with it."""
        self._family, self.knobs, self._repack, self._tilings = family, knobs, repack, tilings
        # Only `split_k` itself tells more splits apart, and packing the rest again is slow.
        self._features = _cut(features_of(Candidate(family, (*knobs, 1, repack))), FEATURES)
        self._parts = [(*_cut(packed(t), Tiling._fields), int(t.shared_bytes)) for t in tilings]

    def tiling(self, splits: int) -> Tiling:
        return self._tilings[splits > 1]._replace(split_k=float(splits))

    def __missing__(self, splits: int) -> Choice:
        (before, after, shared_bytes), between = self._parts[splits > 1], pack("f", splits)
        candidate = Candidate(self._family, (*self.knobs, splits, self._repack))
        features, tiling = between.join(self._features), before + between + after
        self[splits] = choice = Choice(candidate, features, tiling, shared_bytes)
        return choice


def _cut(numbers: bytes, names: Sequence[str]) -> tuple[bytes, bytes]:
    """The `packed` numbers before `split_k`, and those after it."""
    start = 4 * names.index("split_k")
    return numbers[:start], numbers[start + 4 :]


class Shapes:
    """The shapes of one loop. Layers share them, and numpy is slow on a few."""

    def __init__(
        self, family: Family, loop: Loop, hardware: Hardware, constants: ImplicitConstants
    ) -> None:
        self._family, self.loop, self.hardware, self._constants = family, loop, hardware, constants
        self._known: dict[Row, Shape] = {}

    def of(self, shapes: Sequence[Row]) -> list[Shape]:
        """Takes values of `SHAPE`. It works out many new ones in no more time than one."""
        if new := [shape for shape in shapes if shape not in self._known]:
            configs = np.array([(*shape, splits) for shape in new for splits in (1, 2)])
            knobs = dict(zip((*SHAPE, "split_k"), configs.T, strict=True))
            tiling = _tiling(knobs, self.loop, self.hardware, self._constants)
            each, repack = one_by_one(tiling.spread(len(configs))), int(self.loop.repacks)
            for shape, *tilings in zip(new, each[::2], each[1::2], strict=True):
                self._known[shape] = Shape(self._family, shape, repack, tilings)
        return [self._known[shape] for shape in shapes]


shapes_of = lru_cache(maxsize=256)(Shapes)


def copying(plan: ImplicitPlan, name: str, c: ImplicitConstants) -> Stream:
    """Describes the repacking of one tensor."""
    p, copy = plan.problem, plan.copies[name]
    count, (block_pixels, block_channels) = copy.images * copy.pixels, copy_tile(copy)
    skips = name == "x" and plan.subsampled
    # Skipped columns share their sectors with those that are read. Skipped rows do not.
    read = count * copy.channels * (p.stride[1] if skips and p.layout == "NCHW" else 1)
    itemsize = element(p).itemsize
    moved = (read + count * copy.padded) * itemsize
    along = 1 if skips or p.layout == "NHWC" else vector(p, copy.pixels)
    return Stream(
        moved,
        moved,
        flops=c.copy_flops * count * copy.padded,
        blocks=ceil_div(count, block_pixels) * ceil_div(copy.padded, block_channels),
        access_bytes=along * itemsize,
    )
