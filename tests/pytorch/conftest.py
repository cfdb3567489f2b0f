import tomllib
from functools import partial

import pytest

from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def fresh_settings(private_folders):
    pytest.importorskip("torch")
    import tilecast.torch

    # Most tests are about tilecast's kernels, which small shapes would otherwise never reach.
    tilecast.torch.configure(always=True)
    yield
    tilecast.torch.disable()


@pytest.fixture
def installed(tmp_path):
    """A folder for `sys.path` with the backend's entry point, which a bare checkout lacks."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "site" / "tilecast-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tilecast\nVersion: 0\n")
    target = points["torch_dynamo_backends"]["tilecast"]
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntilecast = {target}\n")
    return info.parent


@pytest.fixture
def launches(monkeypatch):
    """The problem and candidate of every launch of one of tilecast's kernels."""
    from tilecast.torch.device import Device

    seen, make = [], Device.launcher

    def launcher(device, problem, candidate, bias):
        real = make(device, problem, candidate, bias)

        def launch(*addresses, **further):
            seen.append((problem, candidate))
            real(*addresses, **further)

        launch.workspace_bytes = real.workspace_bytes
        return launch

    monkeypatch.setattr(Device, "launcher", launcher)
    return seen


@pytest.fixture
def set_precision():
    """For fp32 products on a GPU. `monkeypatch` cannot put this setting back."""
    import torch

    setting = torch.backends.cuda.matmul
    before = setting.fp32_precision
    yield partial(setattr, setting, "fp32_precision")
    setting.fp32_precision = before


@pytest.fixture
def stand_in(monkeypatch):
    """Puts another runtime behind CPU tensors."""

    def use(runtime):
        monkeypatch.setattr("tilecast.engine.opening.open_runtime", lambda *_: runtime)
        return runtime

    return use


@pytest.fixture
def h100(monkeypatch, stand_in):
    """A `PretendGpu` under the default rules. Its fp32 tensors are priced as bf16 ones."""
    import tilecast.torch
    from tests.pytorch.pretend_gpu import CUBLASLT, PretendGpu
    from tilecast.torch import gains, planner
    from tilecast.torch.device import Device

    gpu, geometry_of = stand_in(PretendGpu()), planner.geometry_of
    monkeypatch.setattr("tilecast.engine.opening._libraries_on", lambda _: [CUBLASLT])
    monkeypatch.setattr("tilecast.kernels.vendor.gemm._installed", lambda: {"cuda": "13"})
    monkeypatch.setattr(type(CUBLASLT), "version", "0")
    model = "tilecast.predictor.residual.model.ResidualModel"
    monkeypatch.setattr(f"{model}.check", lambda *_: None)
    monkeypatch.setattr(f"{model}.other_versions", lambda *_: [])
    monkeypatch.setattr(planner, "geometry_of", lambda *given: geometry_of(*given[:4], "bf16"))
    # So that products which a CPU computes quickly count as long.
    monkeypatch.setattr(gains, "LONG_US", 1)
    monkeypatch.setattr(planner, "_LONG_WITH_GRADIENTS_US", 1)
    monkeypatch.setattr(Device, "launcher", lambda _, *given: gpu.launcher(*given))
    monkeypatch.setattr(Device, "compiler", gpu)
    monkeypatch.setattr(Device, "is_capturing", lambda _: gpu.capturing)
    tilecast.torch.configure()
    return gpu


@pytest.fixture
def jit():
    import torch

    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit
