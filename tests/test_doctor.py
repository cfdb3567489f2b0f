import pytest

from tests.recorded import read_rows
from tilecast import Selector, doctor
from tilecast.kernels import cpu_launches


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(doctor, "_CHECKED", doctor._CHECKED[1:2])
    monkeypatch.setattr(doctor, "_CPU_SHAPES", ((8, 64, 64), (96, 96, 96)))


def test_it_checks_the_runtime_every_family_and_the_model(tilecast):
    report = tilecast("doctor --device cpu -o times.csv --json")
    names = [check["name"].split()[0] for check in report["checks"]]
    assert (sorted(names), report["passed"]) == (
        ["cpu_tiled", "model", "numpy_matmul", "runtime"],
        True,
    )
    assert {row["m"] for row in read_rows("times.csv")} == {"8", "96"}


def test_a_family_that_is_wrong_fails_its_own_check(monkeypatch):
    monkeypatch.setattr(cpu_launches, "numpy_matmul", lambda problem, buffers: None)
    monkeypatch.setattr(doctor, "_runtime", lambda selector: ("passed", ""))
    checks = doctor.examine(Selector.for_device("cpu", False))
    assert [each.name.split()[0] for each in checks if each.verdict == "failed"] == ["numpy_matmul"]
