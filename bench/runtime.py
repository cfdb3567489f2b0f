"""What the search needs from a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.gemm import Gemm
from tilecast.kernels.trial import Status


class Failure(NamedTuple):
    status: Status
    reason: str


class Setup(NamedTuple):
    """The conditions of a measurement. A time holds only under the setup that produced it."""

    device: str
    compute_units: int
    compiler: str
    timing: str

    @classmethod
    def on(cls, hardware: Hardware, compiler: str, timing: str) -> Setup:
        device = f"{hardware.product} ({hardware.architecture})"
        return cls(device, hardware.limits.compute_units, compiler, timing)


class Testbed(Protocol):
    """One problem's operands and reference result, on the device."""

    def check(self, candidate: Candidate) -> Failure | None:
        """Launches a built candidate once, which also warms it up, and compares its output."""

    def sample(self, candidates: Sequence[Candidate]) -> list[float]:
        """Microseconds for one launch of each, in the order given."""


class Runtime(Protocol):
    @property
    def hardware(self) -> Hardware: ...

    @property
    def setup(self) -> Setup: ...

    @property
    def is_real(self) -> bool:
        """False where times are replayed."""

    def build(
        self, problem: Gemm, candidates: Sequence[Candidate], to_test: bool
    ) -> dict[Candidate, Failure]:
        """Compiles the candidates as one batch, and returns those that failed.

        With `to_test`, whatever the problem's testbed needs joins the batch.
        """

    def testbed(self, problem: Gemm) -> AbstractContextManager[Testbed]: ...

    def run(self, problem: Gemm, candidate: Candidate, operands: Mapping[str, object]) -> None:
        """Executes a built candidate on the user's arrays, and waits for it."""

    def close(self) -> None: ...


def wrong_output(wrong: int, problem: Gemm) -> Failure | None:
    total = problem.batch * problem.m * problem.n
    reason = f"{wrong:,} of {total:,} elements differ from the reference"
    return Failure(Status.WRONG_OUTPUT, reason) if wrong else None


def require_memory(problem: Gemm, needed_bytes: int, hardware: Hardware) -> None:
    if needed_bytes > hardware.limits.dram_bytes:
        raise InvalidInputError(
            f"tuning {problem} needs {needed_bytes / 2**30:,.1f} GiB and {hardware.name} has "
            f"{hardware.limits.dram_bytes / 2**30:,.1f}; tune a smaller problem, or only rank it"
        )
