"""Work that waits for a later call: what it waits for, and how a call knows that it is due."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tilecast.bench.compile.background import BackgroundCompiler
from tilecast.bench.compile.builder import parallel_builds
from tilecast.bench.compile.workers import Outcome, Task
from tilecast.bench.drivers.torch_device import TorchDevice
from tilecast.bench.failures import Failure
from tilecast.engine.search import Resumable
from tilecast.integrations.triton.kernel_model import launch_arguments
from tilecast.integrations.triton.planner import NewKey
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.trial import Status
from tilecast.store.claims import Claim

# Every call with a waiting key asks this, so it must be quick.
IsDue = Callable[[], bool]

# Asking for the free memory is slow, so after this many calls it is asked only that often.
_CALLS_PER_POLL = 64
# How often to try for another process's claim, and how often to read the store regardless.
_CLAIM_POLL_S, _STORE_POLL_S = 0.05, 5.0
# A program that is still meeting new kernels is starting up, and timing would lengthen that. So
# timing waits for this long a lull, up to a limit.
_LULL_S, _LONGEST_DELAY_S = 1.0, 30.0
_CRASH = Failure(Status.COMPILE_FAILED, "crashed or hung the compiler", crashed=True)

# Half of the cores are left to the program.
_compiler = BackgroundCompiler(parallel_builds() // 2)


class NotYetError(Exception):
    """The choice must be left to a later call."""

    def __init__(self, is_due: IsDue) -> None:
        super().__init__()
        self.is_due = is_due


@dataclass
class OpenSearch:
    """What a background search keeps between calls. It holds none of their tensors."""

    claim: Claim
    # None until this process has had the claim.
    strategy: Resumable | None = None
    predicted_us: Mapping[Candidate, float] = field(default_factory=dict)
    # An earlier answer that failed its cross-check.
    refuted: object = None


def after_shortage(device: TorchDevice) -> IsDue:
    """Is due once clearly more memory is free: it always wavers, and a failed try is costly."""
    wanted_bytes, calls = 1.25 * max(device.room_bytes(), 0), itertools.count(1)

    def is_due() -> bool:
        if ((count := next(calls)) > _CALLS_PER_POLL and count % _CALLS_PER_POLL) or (
            device.is_capturing()
        ):
            return False
        return device.room_bytes() > wanted_bytes

    return is_due


def after_claim(claim: Claim) -> IsDue:
    """Is due once the claim's holder has finished, died or taken too long."""
    since = polled = time.monotonic()

    def is_due() -> bool:
        nonlocal polled
        if (now := time.monotonic()) - polled < _CLAIM_POLL_S:
            return False
        polled = now
        return now - since > _STORE_POLL_S or claim.is_free()

    return is_due


def after_compiling(key: NewKey, configs: Iterable[Candidate], running: Candidate | None) -> IsDue:
    """Has the configs compiled in the background, but for the one that this call will launch."""
    return _after(_jobs(key, configs, running).values())


def are_compiled(key: NewKey, configs: Iterable[Candidate]) -> bool:
    """Returns whether all of them are. Any other is compiled in the background."""
    return all(job.outcome is Outcome.BUILT for job in _jobs(key, configs, None).values())


def require_compiled(
    key: NewKey, configs: Iterable[Candidate], running: Candidate
) -> dict[Candidate, Failure]:
    """Raises `NotYetError` while any is compiling. Returns those that crashed the compiler.

    Triton specialises a kernel on more than the key, so a later call may need other binaries.
    """
    jobs = _jobs(key, configs, running)
    if not all(job.outcome for job in jobs.values()):
        raise NotYetError(_after(jobs.values()))
    return {config: _CRASH for config, job in jobs.items() if job.outcome is Outcome.CRASHED}


def _after(jobs: Iterable[Task]) -> IsDue:
    waiting, since = list(jobs), time.monotonic()

    def is_due() -> bool:
        if not all(job.outcome for job in waiting):
            return False
        now = time.monotonic()
        return now - _compiler.last_submitted > _LULL_S or now - since > _LONGEST_DELAY_S

    return is_due


def _jobs(
    key: NewKey, configs: Iterable[Candidate], running: Candidate | None
) -> dict[Candidate, Task]:
    jobs = {}
    for config in (each for each in configs if each != running):
        try:
            compilation = key.call.kernel.compilation(
                launch_arguments(key.call, key.configs[config])
            )
        except Exception:
            continue  # The call that times it will compile it, and record what is wrong.
        if compilation:
            jobs[config] = _compiler.submit(compilation)
    return jobs
