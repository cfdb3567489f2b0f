"""What im2col and Winograd share: they stage matrices in the workspace for one of our GEMMs.

The batch is processed in equal *chunks* of images, each of which fits the workspace.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import filterfalse, islice
from typing import TypeVar

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import kernel_versions
from tilecast.kernels.conv.addressing import rounded_up
from tilecast.kernels.conv.family import BestGemms, Configs, ConvFamily, Product, TritonConvFamily
from tilecast.kernels.conv.inner_configs import (
    gemm_families,
    gemm_named_by,
    inner_configs,
    joint_knobs,
)
from tilecast.kernels.conv.problem import Conv
from tilecast.kernels.family import Config
from tilecast.kernels.gemm.family import TiledFamily
from tilecast.kernels.gemm.problem import Gemm
from tilecast.kernels.gemm.triton_base import TritonGemmFamily
from tilecast.kernels.launch import Argument, Launch, Region, Tiles
from tilecast.kernels.tiling import (
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    workspace_shortfall,
)

# The workspace for staged matrices. The rest is left for the GEMM's split-K partials.
ROOM_BYTES = MAX_WORKSPACE_BYTES - (40 << 20)
# The copies count within a chunk in 32 bits, and an edge tile counts past the end.
MOST_CHUNK_ELEMENTS = 2**30
_PART_ALIGNMENT = 256
# How many GEMM candidates to look through if the top few cannot be used.
_LONGER_LISTS = (40, 256)


@dataclass
class Staging:
    """The GEMM for one chunk, and where its matrices lie in the workspace."""

    # All chunks have the same size, so that one GEMM candidate suits them all.
    gemm: Gemm
    images: int
    # The bytes of each matrix that is in the workspace.
    parts: Mapping[str, int]
    # Whether the GEMM's results are added up further, and so must not be rounded yet.
    keeps_fp32: bool

    def __post_init__(self) -> None:
        self.variant = self.gemm.variant
        self.size_bytes = sum([rounded_up(size, _PART_ALIGNMENT) for size in self.parts.values()])

    def region(self, part: str, offset_bytes: int = 0) -> Region:
        before = list(self.parts.values())[: list(self.parts).index(part)]
        start = sum(rounded_up(size, _PART_ALIGNMENT) for size in before)
        return Region("workspace", start + offset_bytes)


AnyStaging = TypeVar("AnyStaging", bound=Staging)


def in_fewest_chunks(
    problem: Conv, plan_for: Callable[[int], AnyStaging], room_bytes: int, image_bytes: int = 0
) -> AnyStaging:
    """Returns the plan with the largest chunk that fits and divides the batch, or the smallest.

    A plan is known to need at least `image_bytes` for each image.
    """
    most = max(MOST_CHUNK_ELEMENTS // image_elements(problem), 1)
    sizes = [images for images in _divisors(problem.n) if images <= most]
    for images in sizes:
        if images * image_bytes > room_bytes:
            continue
        if (plan := plan_for(images)).size_bytes <= room_bytes:
            return plan
    return min(map(plan_for, sizes), key=lambda plan: plan.size_bytes)


@lru_cache(maxsize=1024)
def _divisors(count: int) -> Sequence[int]:
    """Largest first."""
    small = [each for each in range(1, math.isqrt(count) + 1) if count % each == 0]
    return sorted({*small, *(count // each for each in small)}, reverse=True)


def image_elements(problem: Conv) -> int:
    """Returns the elements in one image of `x` or of `y`, whichever is larger."""
    return max(math.prod(problem.shapes["x"]), math.prod(problem.shapes["y"])) // problem.n


class GemmBasedConv(ConvFamily):
    """A convolution around a GEMM, whose family and knobs are the convolution's knobs.

    The GEMM's shape depends only on the problem, so one `Product` describes every candidate.
    """

    gemms: Mapping[str, TiledFamily]
    # How many of the GEMM model's top candidates are offered.
    offered = 8
    # The declared version of the code around the GEMM.
    own_version: str

    @property
    def version(self) -> str:
        """Changes with `own_version`, and with the version of any GEMM family that it can use."""
        import hashlib

        versions = f"{self.own_version} {kernel_versions(self.gemms.values())}"
        return hashlib.sha256(versions.encode()).hexdigest()[:12]

    @abstractmethod
    def staging(self, problem: Conv) -> Staging: ...

    def inner(self, config: Config) -> Candidate:
        """Returns the GEMM candidate that the config names."""
        return gemm_named_by(config)

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        if reason := super().refusal(problem, hardware):
            return reason
        if image_elements(problem) > MOST_CHUNK_ELEMENTS:
            return f"takes no image of over {MOST_CHUNK_ELEMENTS:,} elements"
        try:
            return workspace_shortfall(self.staging(problem).size_bytes, MAX_WORKSPACE_BYTES)
        except InvalidInputError:
            return "its matrices would be larger than any device holds"

    def why_not(self, config: Config, problem: Conv, hardware: Hardware) -> str | None:
        if reason := self.refusal(problem, hardware):
            return reason
        inner, staging = self.inner(config), self.staging(problem)
        if reason := inner.why_not(staging.gemm, hardware):
            return f"its GEMM, {staging.gemm}: {reason}"
        gemms = inner_configs(hardware, staging.variant)
        if staging.keeps_fp32 and (reason := gemms.fp32_refusal(inner)):
            return reason
        return workspace_shortfall(self.workspace_bytes(config, problem), MAX_WORKSPACE_BYTES)

    def workspace_bytes(self, config: Config, problem: Conv) -> int:
        inner, staging = self.inner(config), self.staging(problem)
        return staging.size_bytes + inner.family.workspace_bytes(inner.config, staging.gemm)

    def space(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> Configs:
        staging = self.staging(problem)
        gemm, gemms = staging.gemm, inner_configs(hardware, staging.variant)
        room, needs = MAX_WORKSPACE_BYTES - staging.size_bytes, gemms.needs
        partial_bytes = PARTIAL_SUM_BYTES * gemm.batch * gemm.m * gemm.n
        # Many of the fastest cannot keep their sums in fp32.
        for count in _LONGER_LISTS if staging.keeps_fp32 else (self.offered, *_LONGER_LISTS):
            usable = gemms.named(best_gemms(gemm, count))
            if staging.keeps_fp32:
                usable = filterfalse(gemms.fp32_refusals.__contains__, usable)
            if gemms.most_needs[0] + gemms.most_needs[1] * partial_bytes > room:
                usable = (e for e in usable if (n := needs[e])[0] + n[1] * partial_bytes <= room)
            if len(found := list(islice(usable, self.offered))) == self.offered:
                break
        return found

    def product(
        self, configs: Configs, staging: Staging, chunks: int, hardware: Hardware
    ) -> Product:
        """Describes the GEMM of each chunk."""
        tilings = inner_configs(hardware, staging.variant).tilings(configs)
        return Product(staging.gemm, tilings, chunks, staging.keeps_fp32)


class TritonGemmBasedConv(GemmBasedConv, TritonConvFamily):
    gemms = gemm_families(on_cpu=False)
    knobs = joint_knobs(gemms)

    def gemm_launches(
        self,
        config: Config,
        staging: Staging,
        hardware: Hardware,
        operands: Sequence[Region],
        bias: bool = False,
    ) -> list[Launch]:
        """Returns the GEMM's launches on `operands`. Its workspace follows the staged matrices."""
        inner = self.inner(config)
        assert isinstance(inner.family, TritonGemmFamily)
        places = dict(zip("abc", operands, strict=True))
        places["workspace"] = Region("workspace", staging.size_bytes)
        gemm = replace(staging.gemm, epilogue=("bias",)) if bias else staging.gemm
        launches = inner.family.launches(inner.config, gemm, hardware)
        if staging.keeps_fp32:
            launches = [_writing_fp32(each) for each in launches]
        return [
            each._replace(arguments=tuple(_moved(value, places) for value in each.arguments))
            for each in launches
        ]


def _writing_fp32(launch: Launch) -> Launch:
    """Makes a launch write C in fp32. The kernels round to whatever type C's pointer has."""
    parameters = tuple(
        parameter._replace(type="*fp32") if value == "c" else parameter
        for parameter, value in zip(launch.kernel.parameters, launch.arguments, strict=True)
    )
    return launch._replace(kernel=launch.kernel._replace(parameters=parameters))


def _moved(value: Argument, places: Mapping[str, Region]) -> Argument:
    """Redirects an argument to the region that `places` gives for its buffer."""
    if isinstance(value, str):
        return places.get(value, value)
    if isinstance(value, Tiles | Region):
        name, start = places[value.buffer]
        return value._replace(buffer=name, offset_bytes=start + value.offset_bytes)
    return value
