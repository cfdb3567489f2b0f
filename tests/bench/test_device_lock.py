import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scripted import ScriptedRuntime
from tilecast import Gemm, TilecastWarning
from tilecast.bench.device_lock import DeviceLock, TurnMissedError

PROBLEM = Gemm(512, 512, 2048)


class Shared(ScriptedRuntime):
    device_id = "gpu-1"


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("TILECAST_LOCKS", str(tmp_path))


def test_tuners_that_share_a_device_never_use_it_at_once():
    spans = []

    def use(_):
        start = time.monotonic()
        time.sleep(0.001)
        spans.append((start, time.monotonic()))

    selectors = [Shared(time=lambda c: use(c) or 5.0, checks=use).selector() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda selector: selector.tune(PROBLEM, k=2), selectors))
    assert len(spans) == 4 * (2 + 22)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(sorted(spans)))


def test_a_turn_binds_other_processes_and_ends_with_its_holder(python, tmp_path):
    program = """
import os, pathlib, sys
from tilecast.bench.device_lock import DeviceLock
with DeviceLock(pathlib.Path(sys.argv[1]), "gpu-1").turn(deadline=0):
    os.kill(os.getpid(), 9)
"""
    lock = DeviceLock(tmp_path, "gpu-1")
    with lock.turn():
        assert "TurnMissedError" in python("-c", program, tmp_path).stderr
    assert python("-c", program, tmp_path).returncode == -9
    with (
        lock.turn(deadline=0),
        DeviceLock(tmp_path, "gpu-2").turn(deadline=0),
        pytest.raises(TurnMissedError),
        lock.turn(deadline=0),
    ):
        pass


def test_a_budget_that_runs_out_while_waiting_gives_the_prediction(tmp_path):
    with (
        DeviceLock(tmp_path, "gpu-1").turn(),
        pytest.warns(TilecastWarning, match="budget ran out"),
    ):
        result = Shared().selector().tune(PROBLEM, budget_s=0.05)
    assert (result.source, result.record) == ("predicted", "unchanged")


def test_a_lock_that_cannot_be_made_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILECAST_LOCKS", str(tmp_path / "file" / "locks"))
    with pytest.warns(TilecastWarning, match="cannot lock"):
        assert Shared().selector().tune(PROBLEM).source == "measured"


def test_a_busy_device_warns_and_its_trials_train_nothing():
    device = ScriptedRuntime()
    selector, device.busy = device.selector(), True
    with pytest.warns(TilecastWarning, match="other work was using the GPU"):
        assert selector.tune(PROBLEM).busy
    assert selector.tune(PROBLEM).source == "stored"
    assert selector._tuner.records.measurements().times == {}
