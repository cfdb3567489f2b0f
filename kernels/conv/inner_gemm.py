"""What im2col and Winograd share: they stage matrices in the workspace for one of our GEMMs.

The batch is processed in equal *chunks* of images, each of which fits the workspace.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from operator import attrgetter
from typing import Any, TypeVar

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import kernel_versions
from tilecast.kernels.conv.addressing import rounded_up
from tilecast.kernels.conv.choice import Choice
from tilecast.kernels.conv.family import (
    BestGemms,
    Configs,
    ConvFamily,
    Offer,
    Product,
    Stream,
    TritonConvFamily,
)
from tilecast.kernels.conv.inner_configs import (
    gemm_families,
    gemm_named_by,
    inner_choices,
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
_LONGER_LISTS = (80, 256)
_FP32_REFUSAL = attrgetter("fp32_refusal")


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
        self.size_bytes = 0
        for size in self.parts.values():
            self.size_bytes += size + -size % _PART_ALIGNMENT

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
    count, most = problem.n, MOST_CHUNK_ELEMENTS // image_elements(problem) or 1
    likely = room_bytes // image_bytes if image_bytes else count
    # Most batches fit whole, and listing the divisors takes as long as planning.
    if count <= min(most, likely) and (plan := plan_for(count)).size_bytes <= room_bytes:
        return plan
    small = [each for each in range(1, math.isqrt(count) + 1) if count % each == 0]
    sizes = [each for each in [count // each for each in small] + small[::-1] if each <= most]
    for images in sizes:
        if count > images <= likely and (plan := plan_for(images)).size_bytes <= room_bytes:
            return plan
    return min(map(plan_for, sizes), key=lambda plan: plan.size_bytes)


def image_elements(problem: Conv) -> int:
    """Returns the elements in one image of `x` or of `y`, whichever is larger."""
    return max(problem.elements["x"], problem.elements["y"]) // problem.n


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

    @abstractmethod
    def copies(self, problem: Conv, plan: Any) -> list[Stream]:
        """Describes the passes between the tensors and the matrices of its `staging`."""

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
        (choice,) = inner_choices(self, hardware, staging.gemm.variant).around([inner])
        if staging.keeps_fp32 and choice.fp32_refusal:
            return choice.fp32_refusal
        return workspace_shortfall(self.workspace_bytes(config, problem), MAX_WORKSPACE_BYTES)

    def workspace_bytes(self, config: Config, problem: Conv) -> int:
        inner, staging = self.inner(config), self.staging(problem)
        return staging.size_bytes + inner.family.workspace_bytes(inner.config, staging.gemm)

    def offers(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> list[Offer]:
        staging = self.staging(problem)
        gemm, keeps_fp32 = staging.gemm, staging.keeps_fp32
        room = MAX_WORKSPACE_BYTES - staging.size_bytes
        partial_bytes = PARTIAL_SUM_BYTES * gemm.batch * gemm.m * gemm.n
        # Many of the fastest cannot keep their sums in fp32.
        for count in _LONGER_LISTS if keeps_fp32 else (self.offered, *_LONGER_LISTS):
            best = best_gemms(self, gemm, count)
            best = filterfalse(_FP32_REFUSAL, best) if keeps_fp32 else best
            usable = [e for e in best if e.scratch_bytes + e.partials * partial_bytes <= room]
            if len(usable) >= self.offered:
                break
        return self._offer(usable[: self.offered], problem, staging) if usable else []

    def described(self, configs: Configs, problem: Conv, hardware: Hardware) -> list[Offer]:
        staging = self.staging(problem)
        gemms = [self.inner(dict(zip(self.knobs, each, strict=True))) for each in configs]
        choices = inner_choices(self, hardware, staging.gemm.variant).around(gemms)
        return self._offer(choices, problem, staging)

    def _offer(self, choices: Sequence[Choice], problem: Conv, staging: Staging) -> list[Offer]:
        product = Product(staging.gemm, problem.n // staging.images, staging.keeps_fp32)
        return [Offer(choices, self.copies(problem, staging), product)]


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
