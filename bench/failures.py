"""How a candidate's failure travels, from the step that met it to its trial."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilecast.hardware_models.errors import DeviceError, UnavailableError
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.family import Call, describe_error
from tilecast.kernels.operands import Problem, operand_sizes
from tilecast.kernels.trial import Status


class Failure(NamedTuple):
    status: Status
    reason: str
    # Memory ran out, which says nothing about the candidate.
    temporary: bool = False
    # It took its process or its device with it, and is not to be tried again.
    crashed: bool = False
    # For a time-out: the step, "compile" or "run", and how long it was given.
    waited: tuple[str, float] | None = None


class CandidateError(Exception):
    """`candidate` is None where it may be any of a batch."""

    def __init__(self, failure: Failure, candidate: Candidate | None = None) -> None:
        super().__init__(failure, candidate)
        self.failure, self.candidate = failure, candidate


class OutOfMemoryError(DeviceError):
    """The device has no room just now."""


class DeviceLostError(DeviceError):
    """A fault has made the device unusable, until this process restarts."""

    def __init__(self, cause: str, candidate: Candidate | None) -> None:
        super().__init__(cause, candidate)
        self.failure = Failure(Status.RUN_FAILED, f"faulted the device ({cause})", crashed=True)
        self.candidate = candidate

    def __str__(self) -> str:
        return (
            f"{self.candidate.id if self.candidate else 'a candidate'} {self.failure.reason}; the "
            "process must restart to use it, so tune with isolate=True"
        )


def failure_of(error: BaseException, status: Status, step: str) -> Failure:
    if isinstance(error, CandidateError):
        return error.failure
    # By name, which PyTorch's and CuPy's share with ours.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return Failure(status, f"{step} ran out of memory ({describe_error(error)})", True)
    return Failure(status, f"{step} raised {describe_error(error)}")


@contextmanager
def blaming(candidate: Candidate | None, status: Status, step: str) -> Iterator[None]:
    """Around code that a user may have written, and that may raise anything or exit."""
    try:
        yield
    except (DeviceLostError, UnavailableError):
        raise
    except (Exception, SystemExit) as error:
        blamed = getattr(error, "candidate", None) if isinstance(error, CandidateError) else None
        raise CandidateError(failure_of(error, status, step), blamed or candidate) from error


def guarded(candidate: Candidate, call: Call) -> Call:
    """As `blaming`, but cheap enough to be timed."""

    def launch() -> None:
        try:
            call()
        except (Exception, SystemExit) as error:
            failure = failure_of(error, Status.RUN_FAILED, "its launch")
            raise CandidateError(failure, candidate) from error

    return launch


def require_right(candidate: Candidate, problem: Problem, wrong: int, hint: str = "") -> None:
    if wrong:
        total = operand_sizes(problem)["c"]
        reason = f"{wrong:,} of {total:,} elements differ from the reference{hint}"
        raise CandidateError(Failure(Status.WRONG_OUTPUT, reason), candidate)
