"""From a device's name to its runtime."""

from __future__ import annotations

import hashlib
import re
import warnings
from pathlib import Path

from tilecast.bench import cuda_driver
from tilecast.bench.cpu_runtime import CpuRuntime
from tilecast.bench.gpu_runtime import GpuRuntime
from tilecast.bench.replay import ReplayRuntime
from tilecast.bench.runtime import Runtime
from tilecast.bench.tools import Compilers
from tilecast.files.columns import Schema
from tilecast.files.sheets import content_of, lines_of
from tilecast.files.tables import read_tables
from tilecast.hardware_models.descriptions import load_hardware
from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning, UnavailableError
from tilecast.hardware_models.hardware import Hardware
from tilecast.hardware_models.paths import user_path
from tilecast.hardware_models.present_gpu import describe_present_gpu
from tilecast.settings import Settings

_AMD_DRIVER = Path("/dev/kfd")
_NO_HIP = "tilecast has no runtime for AMD GPUs"


def open_runtime(
    device: str,
    description: Hardware | None,
    settings: Settings,
    cus: int = 0,
    cache: str | None = None,
) -> Runtime:
    """`cache` is the state in which candidates are timed, or None for the device's own."""
    kind, _, detail = str(device).strip().partition(":")
    kind = kind.lower()
    if kind == "auto" and not detail:
        kind = _best_present()

    def compilers(hardware: Hardware) -> Compilers:
        return Compilers.for_hardware(hardware, settings.c_compiler, settings.cache)

    if kind == "cpu" and not detail:
        _require_vendor(description, "cpu", "the CPU")
        if cache == "cold":
            raise InvalidInputError("a CPU's cache is shared, and cannot be held cold; use warm")
        hardware = (description or load_hardware("cpu")).with_budget(cus)
        return CpuRuntime(hardware, compilers(hardware))
    if kind == "cuda" and re.fullmatch("[0-9]{0,9}", detail):
        _require_vendor(description, "nvidia", "an NVIDIA GPU")
        driver = cuda_driver.CudaDriver(int(detail or 0))
        hardware = describe_present_gpu(driver.reported, description).with_budget(cus)
        return GpuRuntime(driver, hardware, compilers(hardware), cache or "cold")
    if kind == "hip":
        raise UnavailableError(f"{_NO_HIP}; rank for one with `tilecast rank --hardware mi300x`")
    if kind == "replay" and detail:
        if description is None or description.is_cpu:
            raise InvalidInputError("a table does not say which GPU made it; give --hardware too")
        return _replay(user_path(detail, "the table"), description.with_budget(cus))
    raise InvalidInputError(f"unknown device {device!r}; use auto, cpu, cuda:N or replay:TABLE")


def _replay(table: Path, description: Hardware) -> Runtime:
    digest = hashlib.sha256(lines_of(content_of(table)).read().encode(errors="replace"))
    return ReplayRuntime(description, read_tables([table], Schema()).times, digest.hexdigest()[:12])


def present_devices() -> dict[str, Hardware]:
    """Every device that can be tuned on, the preferred one first."""
    gpus = {
        f"cuda:{index}": describe_present_gpu(cuda_driver.CudaDriver(index).reported)
        for index in range(_usable_gpus())
    }
    return gpus | {"cpu": load_hardware("cpu")}


def _best_present() -> str:
    return "cuda" if _usable_gpus() else "cpu"


def _usable_gpus() -> int:
    """Says so when a GPU seems to be there and cannot be used."""
    reason = _NO_HIP if _AMD_DRIVER.exists() else None
    if cuda_driver.driver_is_installed():
        try:
            return cuda_driver.device_count()
        except UnavailableError as error:
            reason = str(error)
    if reason:
        warnings.warn(f"only the CPU is in use: {reason}", TilecastWarning, stacklevel=1)
    return 0


def _require_vendor(description: Hardware | None, vendor: str, device: str) -> None:
    if description and description.vendor != vendor:
        raise InvalidInputError(
            f"{description.name} does not describe the device, which is {device}; leave the "
            "hardware out, or use `tilecast rank` for a device that is absent"
        )
