from dataclasses import replace

import pytest

from tests.recorded import read_rows
from tests.scripted import selector_over
from tilecast import DeviceError, Selector
from tilecast.cli import doctor
from tilecast.kernels.catalogue import families_of
from tilecast.kernels.gemm import cpu as cpu_launches
from tilecast.kernels.gemm.tiled import TritonTiled
from tilecast.kernels.problem import BUILT_IN

CHECKED = doctor.checked_problems()
FP8 = [replace(each, m=5, n=16, k=64) for each in CHECKED[:6] if "fp8" in each.dtype]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(doctor, "checked_problems", lambda: CHECKED[1:2])
    monkeypatch.setattr(doctor, "_CPU_SHAPES", ((8, 64, 64), (96, 96, 96)))


def test_it_checks_the_runtime_every_family_and_the_model(tilecast):
    report = tilecast("doctor --device cpu -o times.csv --json")
    names = [check["name"].split()[0] for check in report["checks"]]
    assert (sorted(names), report["passed"]) == (
        ["cpu_tiled", "model", "numpy_matmul", "runtime"],
        True,
    )
    assert {row["m"] for row in read_rows("times.csv")} == {"8", "96"}
    assert {each["name"]: each["absent"] for each in report["libraries"]} == {
        "cublaslt": "it runs only on NVIDIA's GPUs",
        "hipblaslt": "it runs only on AMD's GPUs",
    }


@pytest.mark.parametrize("gpu", ["h100", "mi300x", "cpu"])
def test_its_problems_reach_every_family_that_the_device_is_offered(gpu):
    selector = Selector(gpu)
    problems = [each for each in CHECKED if not selector.hardware.dtype_refusal(each.dtype)]
    reached = {each.kernel for p in problems for each in selector.find_all_solutions(p)}
    families = {family.name for op in BUILT_IN for family in families_of(op, selector.hardware)}
    # AMD has a tiled family of its own.
    assert families - reached <= ({"triton_tiled"} if gpu == "mi300x" else set())


def test_convolutions_and_grouped_gemms_are_checked(tilecast, monkeypatch):
    monkeypatch.setattr(doctor, "checked_problems", lambda: CHECKED[-4:-2])
    for name in ("_runtime", "_model"):
        monkeypatch.setattr(doctor, name, lambda *_: ("passed", ""))
    checks = tilecast("doctor --device cpu --json")["checks"]
    passed = {each["name"].split()[0] for each in checks if each["verdict"] == "passed"}
    assert passed >= {"cpu_gemm_wrw", "cpu_naive_wrw", "numpy_grouped"}


def test_a_family_that_is_wrong_fails_its_own_check(monkeypatch):
    monkeypatch.setattr(cpu_launches, "numpy_matmul", lambda problem, buffers: None)
    monkeypatch.setattr(doctor, "_runtime", lambda selector: ("passed", ""))
    checks = doctor.examine(Selector.for_device("cpu", False))
    assert [each.name.split()[0] for each in checks if each.verdict == "failed"] == ["numpy_matmul"]


def test_a_problem_that_cannot_be_prepared_fails_alone(monkeypatch):
    selector = Selector.for_device("cpu", False)
    build = selector.engine.tuner.runtime.build

    def all_but_the_first(problem, *arguments, **options):
        if problem == CHECKED[1]:
            raise DeviceError("the worker ended")
        return build(problem, *arguments, **options)

    monkeypatch.setattr(selector.engine.tuner.runtime, "build", all_but_the_first)
    monkeypatch.setattr(doctor, "checked_problems", lambda: [CHECKED[1], CHECKED[6]])
    for name in ("_runtime", "_model"):
        monkeypatch.setattr(doctor, name, lambda *_: ("passed", ""))
    _, *checks, _ = doctor.examine(selector)
    found = [(each.name.split()[0], each.verdict) for each in checks]
    assert found == [("preparing", "failed"), ("numpy_matmul", "passed")]


def test_fp8_is_checked_in_the_encoding_that_the_device_has(interpreter, monkeypatch):
    from tests.interpreter import interpreted_runtime

    monkeypatch.setattr(doctor, "checked_problems", lambda: FP8)
    for name in ("_runtime", "_model"):
        monkeypatch.setattr(doctor, name, lambda *_: ("passed", ""))
    one = TritonTiled().sweep(block_m=16, block_n=16, block_k=64)
    _, check, _ = doctor.examine(selector_over(interpreted_runtime(), candidates=one, model="none"))
    assert check[:2] == ("triton_tiled on 5x16x64 fp8_e4m3 NT", "passed"), check.detail
