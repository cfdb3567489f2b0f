"""The description of one device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from numbers import Integral

from tilecast.hardware_models.errors import InvalidInputError

# CDNA 3 has the FNUZ encodings of fp8, and later GPUs those of the Open Compute Project.
_AMD_FP8 = {"gfx94": "fp8_e4m3fnuz", "gfx95": "fp8_e4m3", "gfx12": "fp8_e4m3"}


@dataclass(frozen=True)
class Limits:
    """The device's capacities, which decide whether a kernel can run at all."""

    compute_units: int
    chiplets: int
    warp_size: int
    simds_per_cu: int
    max_warps_per_cu: int
    max_blocks_per_cu: int
    registers_per_cu: int
    max_registers_per_thread: int
    shared_bytes_per_cu: int
    shared_bytes_per_block: int
    l2_bytes: int
    llc_bytes: int
    dram_bytes: int
    warp_group_rows: int
    async_copy: bool


@dataclass(frozen=True)
class Speeds:
    """The device's rates. Those per cycle are for one compute unit, and the rest are totals."""

    clock_mhz: float
    fp16_flops_per_cycle: float
    bf16_flops_per_cycle: float
    tf32_flops_per_cycle: float
    fp32_flops_per_cycle: float
    vector_flops_per_cycle: float
    shared_bytes_per_cycle: float
    load_bytes_per_cycle: float
    l2_gb_per_s: float
    llc_gb_per_s: float
    dram_gb_per_s: float
    l2_latency_ns: float
    dram_latency_ns: float
    launch_us: float
    # The fraction of the peak MFMA rate that the best kernels sustain. The AMD model uses it.
    sustained_share: float = 1.0

    def matrix_flops_per_cycle(self, dtype: str) -> float:
        """Returns the tensor core or MFMA rate, or 0 if there is no instruction for the type."""
        if dtype.startswith(("fp8", "int8", "fp4")):
            # The rate doubles as the width halves. `Hardware.dtype_refusal` says who has the type.
            return (4 if dtype.startswith("fp4") else 2) * self.fp16_flops_per_cycle
        rate: float = getattr(self, f"{dtype}_flops_per_cycle")
        # Without reduced-precision instructions, tf32 is computed as fp32.
        return rate or (self.fp32_flops_per_cycle if dtype == "tf32" else 0.0)


@dataclass(frozen=True)
class Hardware:
    """A device, present or not. With no `speeds` there is no model, and tuning times everything."""

    name: str
    product: str
    vendor: str
    architecture: str
    limits: Limits
    speeds: Speeds | None
    measured: bool = False
    device_names: tuple[str, ...] = ()
    sources: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    # The path of a model that was fitted on the device, which is then its default.
    model_file: str = ""

    def __hash__(self) -> int:
        # A lookup's caches are keyed by the device, and hashing every field is slow.
        return hash(self.name)

    @property
    def is_hopper(self) -> bool:
        """Whether it has Hopper's TMA, WGMMA and programmatic dependent launch."""
        return self.architecture.startswith("sm_90")

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it has the tcgen05 instructions of the data centre Blackwells."""
        return self.vendor == "nvidia" and 100 <= self._capability < 120

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    @property
    def default_dtype(self) -> str:
        return "fp32" if self.is_cpu else "bf16"

    @property
    def _capability(self) -> int:
        return int(self.architecture.removeprefix("sm_"))

    def dtype_refusal(self, dtype: str) -> str | None:
        """Returns the reason that the device cannot multiply the type, or None if it can."""
        if dtype.startswith("fp4"):
            is_blackwell = self.vendor == "nvidia" and self._capability >= 100
            has_fp4 = is_blackwell or self.architecture.startswith("gfx95")
            return None if has_fp4 else f"{self.name} has no fp4 instructions; use a wider type"
        if not dtype.startswith("fp8"):
            return None
        if self.vendor == "nvidia":
            own = "fp8_e4m3" if self._capability >= 89 else None
        else:
            own = next((t for a, t in _AMD_FP8.items() if self.architecture.startswith(a)), None)
        if own is None:
            return f"{self.name} has no fp8 instructions; use bf16 or fp16"
        if own.endswith("fnuz") != dtype.endswith("fnuz"):
            return f"{self.name} multiplies another encoding of fp8 than {dtype}; use {own}"
        return None

    def with_budget(self, cus: int) -> Hardware:
        """Returns the same device with only `cus` compute units in use. 0 means all."""
        most = self.limits.compute_units
        if not isinstance(cus, Integral) or not 0 <= int(cus) <= most:
            raise InvalidInputError(
                f"a budget of {cus!r} compute units does not fit {self.name}; "
                f"give 1 to {most}, or 0 for the whole device"
            )
        return replace(self, limits=replace(self.limits, compute_units=int(cus) or most))
