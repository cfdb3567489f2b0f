"""`calibrate`, on a simulated GPU whose speeds are known. Its kernels are tested elsewhere."""

import ctypes
from dataclasses import asdict, replace
from functools import partial

import pytest

from tests.interpreter import InterpreterCompiler, InterpreterDriver
from tilecast import Gemm, Selector, TilecastWarning, UnavailableError, load_hardware
from tilecast.bench.compile.builder import Compilers
from tilecast.engine import opening
from tilecast.engine.refinement import ModelCache
from tilecast.hardware_models.present_gpu import Reported, calibrated_path, describe_present_gpu
from tilecast.learning import calibrating
from tilecast.store.entries import Conditions

CLOCK_MHZ, UNITS, LAUNCH_US, DRAM_GB_PER_S, FETCH_GB_PER_S = 1500, 20, 3.0, 400, 2000
FLOPS_PER_CYCLE = {"*fp16": 2048, "*bf16": 2000, "*fp32": 1024}
LIMITS = {"compute_units": UNITS, "warp_size": 32, "dram_bytes": 1 << 33, "l2_bytes": 1 << 22}
SLICE = Reported("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "nvidia", "sm_90", LIMITS, 0, CLOCK_MHZ)
RADEON = Reported("Radeon RX 7600", "amd", "gfx1102", LIMITS, 0, CLOCK_MHZ)


class SimulatedDriver(InterpreterDriver):
    """Runs nothing. Each launch moves a clock on by what it would take."""

    def __init__(self, reported):
        super().__init__()
        self.reported, self.now_us, self.is_cold = reported, 0.0, False

    def record(self, event):
        event.clear()
        self.enqueue(lambda: event.update(time=self.now_us / 1e6))

    def _interpret(self, launch, addresses):
        self.now_us += LAUNCH_US + self._work_us(launch, launch.grid[0] * launch.grid[1])
        self.is_cold = launch.kernel.function == "evict"
        if launch.kernel.function == "count_wrong":
            ctypes.memset(addresses["count"], 0, 8)

    def _work_us(self, launch, blocks):
        kernel = launch.kernel
        given = dict(zip((p.name for p in kernel.parameters), launch.arguments, strict=True))
        given |= dict(kernel.constants)
        if kernel.function == "multiply":
            flops = 2 * given["side"] ** 2 * given["depth"] * given["steps"] * blocks
            return flops / (FLOPS_PER_CYCLE[kernel.parameters[0].type] * UNITS * CLOCK_MHZ)
        if kernel.function == "multiply_add":
            flops = 2 * given["block"] * given["unrolled"] * given["steps"] * blocks
            return flops / (128 * UNITS * CLOCK_MHZ)
        if kernel.function == "chase":
            return given["hops"] * (0.5 if self.is_cold else 0.2)
        if kernel.function == "evict":
            return 4 * given["block"] * blocks / DRAM_GB_PER_S / 1e3
        if "block_k" not in given or "k" not in given:
            return 0
        rows, columns = given["block_m"], given["block_n"]
        tiles = -(-given["m"] // rows) * -(-given["n"] // columns) * given["batch"]
        return tiles * (rows + columns) * given["k"] * 2 / FETCH_GB_PER_S / 1e3


class Compiler(InterpreterCompiler):
    def compile(self, kernel):
        return super().compile(kernel._replace(module="any"))


@pytest.fixture
def present(monkeypatch):
    """Puts a simulated GPU in this process, and makes the sweep brief."""

    def install(reported):
        monkeypatch.setattr(opening, "_driver", lambda name: SimulatedDriver(reported))
        return "cuda" if reported.vendor == "nvidia" else "hip"

    real = Compilers.for_hardware
    monkeypatch.setattr(
        Compilers, "for_hardware", lambda *given: real(*given)._replace(triton=Compiler())
    )
    monkeypatch.setattr(calibrating, "calibrate", partial(calibrating.calibrate, isolate=False))
    monkeypatch.setattr(calibrating, "PROBLEMS", 6)
    monkeypatch.setattr(calibrating, "LEADING", 6)
    monkeypatch.setattr(calibrating, "_LEAST_APPEARANCES", 1)
    monkeypatch.setattr("tilecast.predictor.residual.training.RECIPE", quick_recipe())
    return install


def quick_recipe():
    from tilecast.predictor.residual.training import RECIPE

    return RECIPE._replace(least_steps=16, most_steps=16)


@pytest.mark.parametrize("reported", [SLICE, RADEON], ids=lambda each: each.vendor)
def test_it_finds_the_speeds_and_later_runs_use_them_and_its_model(tilecast, present, reported):
    report = tilecast(f"calibrate -o mine.toml --device {present(reported)} --json")
    mine = load_hardware("mine.toml")
    true = {
        "clock_mhz": CLOCK_MHZ, "fp16_flops_per_cycle": 2048, "bf16_flops_per_cycle": 2000,
        "tf32_flops_per_cycle": 1024 * (reported is SLICE), "fp32_flops_per_cycle": 0,
        "vector_flops_per_cycle": 128, "launch_us": LAUNCH_US, "l2_latency_ns": 200,
        "dram_latency_ns": 500, "dram_gb_per_s": DRAM_GB_PER_S, "l2_gb_per_s": FETCH_GB_PER_S,
    }  # fmt: skip
    assert {name: asdict(mine.speeds)[name] for name in true} == pytest.approx(true, rel=0.01)
    assert (report["problems"], report["rows"]) == (6, 36)
    assert mine.sources["dram_gb_per_s"].startswith("Measured:")
    assert mine.sources["load_bytes_per_cycle"].startswith("Estimate:")

    with Selector.for_device(present(reported), candidates=Selector(mine).candidates) as later:
        assert (later.hardware.speeds, later.model.id) == (mine.speeds, report["model"])
    assert Selector("mine.toml").model.id == report["model"]
    kinds = [network.kind for network in later.model.networks]
    borrows = reported is SLICE
    assert (kinds.count("16-bit"), "conv" in kinds) == (1 + borrows, borrows)
    whole_card = reported._replace(limits=LIMITS | {"compute_units": 2 * UNITS})
    with pytest.warns(TilecastWarning, match="no description"):
        describe_present_gpu(whole_card)


def test_a_damaged_calibration_warns_and_the_shipped_description_serves():
    h100 = SLICE._replace(product="NVIDIA H100 80GB HBM3")
    calibrated_path(h100).parent.mkdir()
    calibrated_path(h100).write_text("name = ")
    with pytest.warns(TilecastWarning, match="calibration is not used"):
        assert describe_present_gpu(h100).name == "h100"


def test_a_description_whose_model_is_gone_warns_and_borrows(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "h20"\nmodel = "gone.npz"\n')
    with pytest.warns(TilecastWarning, match="model of mine is not used"):
        assert Selector(tmp_path / "mine.toml").model.id == Selector("h100").model.id


def test_a_refit_for_an_earlier_description_gives_way(tmp_path):
    cache, pcie = ModelCache(tmp_path, Conditions("", 1, "", "", "")), load_hardware("h100-pcie")
    refit = replace(Selector("h200").model, hardware="NVIDIA H100 PCIe")
    cache.record(10, refit)
    assert cache.default_model(pcie).id == Selector("h100").model.id
    assert cache.default_model(replace(pcie, name=refit.hardware)).id == refit.id


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o mine.json", "ends in .toml"),
        ("-o absent/mine.toml", "cannot write"),
        ("-o mine.toml --device cpu", "the device is the CPU"),
        ("-o mine.toml --device replay:times.csv", "nothing to measure"),
    ],
)
def test_it_refuses_before_any_work(arguments, cause):
    output, *device = arguments.removeprefix("-o ").split(" --device ")
    with pytest.raises(ValueError, match=cause):
        calibrating.calibrate(output, *device)


def test_with_no_gpu_it_says_that_none_was_found(monkeypatch):
    monkeypatch.setattr(opening, "present_gpus", lambda: iter(()))
    with pytest.raises(UnavailableError, match="no GPU was found"):
        calibrating.calibrate("mine.toml", " AUTO")


def test_the_sweep_has_one_variant_and_all_sizes():
    problems = calibrating.sweep_problems(load_hardware("h100"), calibrating.PROBLEMS)
    assert len(set(problems)) == calibrating.PROBLEMS
    assert {each.variant for each in problems} == {Gemm(64, 64, 64, "bf16").variant}
    assert min(p.m for p in problems[:40]) < 8 < 4096 < max(p.m for p in problems[:40])
