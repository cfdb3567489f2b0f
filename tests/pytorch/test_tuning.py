"""When shapes are timed and when they are not."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import tilecast.torch as tt
from tests.scripted import ScriptedRuntime, flat_model
from tilecast import Family, Gemm, InvalidInputError, Selector, TilecastWarning, UnavailableError
from tilecast.bench.failures import CandidateError, Failure
from tilecast.engine.binding import corrected_pick
from tilecast.kernels.trial import Status, Trial
from tilecast.torch.device import Device

BROKEN = Failure(Status.COMPILE_FAILED, "no")


class Scripted(ScriptedRuntime):
    """An H100 behind CPU tensors. It notes what is launched, and computes nothing."""

    capturing = False

    def launcher(self, problem, candidate, bias):
        if failure := self.compiles(candidate):
            raise CandidateError(failure, candidate)

        def launch(*addresses):
            self.ran.append(candidate)

        launch.workspace_bytes = 0
        return launch


@pytest.fixture
def gpu(monkeypatch, stand_in):
    runtime = stand_in(Scripted())
    monkeypatch.setenv("TILECAST_DISABLE", "torch_matmul")
    monkeypatch.setattr("tilecast.engine.opening.model_for", lambda *_: flat_model(100))
    monkeypatch.setattr(Device, "launcher", lambda _, *given: runtime.launcher(*given))
    monkeypatch.setattr(Device, "is_capturing", lambda _: runtime.capturing)
    return runtime


def call(m, n=256, k=256):
    return tt.linear(torch.empty(m, k), torch.empty(n, k))


def top(m, count=5):
    with Selector.for_device(store=False) as selector:
        return [s.candidate for s in selector.find_top_solutions(Gemm(m, 256, 256, "fp32"), count)]


def favouring(winner):
    return lambda candidate: 1.0 if candidate == winner else 10.0


def test_ten_thousand_random_sizes_are_never_timed_by_default(gpu):
    sizes = random.Random(0)
    for _ in range(10_000):
        call(sizes.randint(1, 16384), 8, 8)
    assert (len(gpu.ran), gpu.sampled, tt.usage().tunings) == (10_000, [], 0)


def test_random_sizes_tune_once_a_bucket_and_not_again_in_the_next_run(gpu):
    sizes = random.Random(0)
    rows = [round(2 ** sizes.uniform(0, 14)) for _ in range(400)]
    tt.configure("guided")
    for m in rows:
        call(m, 8, 8)
    assert tt.usage().tunings == len({Gemm(m, 8, 8, "fp32").bucket for m in rows}) == 25
    tt.configure("guided")
    for m in reversed(rows):
        call(m, 8, 8)
    assert tt.usage().tunings == 0


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_no_run_of_sizes_has_more_than_64_buckets(layout):
    for problem in (lambda x: (x, 512, 512), lambda x: (512, 512, x)):
        assert len({Gemm(*problem(x), "bf16", layout).bucket for x in range(1, 16385)}) <= 64


def test_a_neighbour_advises_only_while_tuning_is_on(gpu):
    winner = top(1000)[3]
    assert winner != top(990)[0]
    gpu.time = favouring(winner)
    tt.configure("guided")
    call(1000), call(990)
    assert (gpu.ran, tt.usage().tunings) == ([winner, winner], 1)
    tt.configure("predict")
    call(1000), call(990)
    assert gpu.ran[2:] == [winner, top(990)[0]]


def test_a_neighbours_winner_that_does_not_apply_is_not_reused():
    selector = Selector("h100", model="none")
    tuned, other = Gemm(64, 64, 4096, "bf16"), Gemm(64, 64, 3080, "bf16")
    assert tuned.bucket == other.bucket
    pick = selector.find_best_solution(other)
    every = (each.candidate for each in selector.find_all_solutions(tuned))
    unfit = next(each for each in every if each.why_not(other, selector.hardware))
    timed = [
        Trial(unfit, Status.TIMED, time_us=0.01),
        Trial(pick.candidate, Status.TIMED, time_us=9),
    ]
    assert (
        corrected_pick(pick, tuned, timed, selector.engine.candidates, selector.engine.scope())
        == pick
    )


def test_the_vendors_win_holds_for_its_neighbours_where_it_applies():
    class Vendor(Family):
        name, on_cpu, uses_torch = "vendor", False, True

        def why_not(self, config, problem, hardware):
            return "M is odd" if problem.m % 2 else None

        def launch(self, kernel, problem, buffers):
            raise AssertionError("nothing runs here")

    selector = Selector("h100", model="none", families=[Vendor()])
    timed = [Trial(vendor := selector.candidates[-1], Status.TIMED, time_us=1)]

    def advice(m):
        pick = selector.find_best_solution(Gemm(m, 64, 64, "bf16"))
        tuned = Gemm(1000, 64, 64, "bf16")
        return corrected_pick(
            pick, tuned, timed, selector.engine.candidates, selector.engine.scope()
        ).candidate

    assert advice(990) == vendor != advice(991)


def test_sixteen_threads_on_one_new_shape_tune_once(gpu):
    tt.configure("guided")
    gpu.time, start = favouring(winner := top(100)[2]), threading.Barrier(16)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: (start.wait(), call(100)), range(16)))
    assert (gpu.ran, tt.usage().tunings) == ([winner] * 16, 1)


def test_threads_get_their_own_results():
    weight = torch.randn(24, 32)
    inputs = [torch.randn(1 + i % 5, 32) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: tt.linear(x, weight), inputs))
    assert_close(found, [x @ weight.T for x in inputs])


def test_capture_predicts_and_queues_and_stores_nothing(gpu):
    tt.configure("guided")
    gpu.time, gpu.capturing = favouring(winner := top(100)[2]), True
    call(100), call(100), call(3000)
    assert (gpu.ran[:2], gpu.sampled, tt.usage()[:2]) == ([top(100)[0]] * 2, [], (0, 2))
    assert Selector.for_device().find_best_solution(Gemm(100, 256, 256, "fp32")).time_us is None
    for tune in (tt.tune_queued, lambda: tt.tune(call, (7,))):
        with pytest.raises(InvalidInputError, match="during graph capture"):
            tune()
    gpu.capturing = False
    assert [result.source for result in tt.tune_queued()] == ["measured"] * 2
    call(100)
    assert (gpu.ran[-1], tt.usage()[:2]) == (winner, (2, 0))


def test_the_next_new_call_after_a_capture_tunes_the_queue(gpu):
    tt.configure("guided")
    gpu.capturing = True
    call(100), call(3000)
    gpu.capturing = False
    call(100)
    assert tt.usage()[:2] == (2, 0)


@pytest.mark.parametrize("asked", [False, True])
def test_winograd_runs_only_if_it_is_asked_for(gpu, monkeypatch, asked):
    monkeypatch.setenv("TILECAST_DISABLE", "torch fft gemm implicit_gemm")
    monkeypatch.setenv("TILECAST_WINOGRAD_ONLY", str(int(asked)))
    tt.conv2d(torch.zeros(8, 256, 28, 28), torch.zeros(256, 256, 3, 3))
    assert [each.kernel for each in gpu.ran] == [f"conv_{'winograd' if asked else 'direct'}_fwd"]


def test_a_candidate_that_does_not_build_gives_way_to_the_next(gpu):
    first, second = top(100, 2)
    gpu.compiles = lambda candidate: BROKEN if candidate == first else None
    call(100)
    assert gpu.ran == [second]


def test_a_stored_winner_that_does_not_build_is_evicted(gpu):
    winner = tt.tune(call, (100,))[0].winner.candidate
    gpu.compiles = lambda candidate: BROKEN if candidate == winner else None
    with pytest.warns(TilecastWarning, match="evicted"):
        call(100)
    assert len(gpu.ran) == 1 and winner not in gpu.ran


def test_pytorch_takes_over_with_one_warning_when_nothing_builds(gpu):
    gpu.compiles, x = lambda _: BROKEN, torch.randn(8, 8)
    with pytest.warns(TilecastWarning, match="PyTorch's own operator takes over"):
        assert_close(tt.matmul(x, x), x @ x)
    assert_close(tt.matmul(x[:3], x), x[:3] @ x)


def test_a_bucket_that_cannot_be_tuned_is_tried_once(gpu):
    tt.configure("guided")
    gpu.checks = lambda _: Failure(Status.RUN_FAILED, "no")
    with pytest.warns(TilecastWarning, match="is not tuned"):
        call(100)
    call(101)
    assert tt.usage().queued == 0


def test_pytorch_takes_over_on_a_device_that_cannot_be_opened(monkeypatch):
    def refuse(*_):
        raise UnavailableError("it has no bindings")

    monkeypatch.setattr("tilecast.engine.opening.open_runtime", refuse)
    x = torch.randn(8, 8)
    with pytest.warns(TilecastWarning, match="because it has no bindings"):
        assert_close(tt.matmul(x, x), x @ x)
    assert_close(tt.matmul(x[:3], x), x[:3] @ x)
    with pytest.raises(UnavailableError, match="no bindings"):
        tt.tune(tt.matmul, (x, x))


def test_tuning_replaces_a_prediction_and_a_frozen_file_serves_it(gpu, tilecast, tmp_path):
    gpu.time = favouring(winner := top(100)[2])
    call(100)
    assert [result.source for result in tt.tune(call, {"m": 100})] == ["measured"]
    assert [result.source for result in tt.tune(call, [100])] == ["stored"]
    call(100)
    tilecast("store freeze -o winners.json")
    gpu.sampled.clear()
    for mode in ("predict", "guided"):
        tt.configure(mode, store=False, frozen=tmp_path / "winners.json")
        call(100)
    assert (gpu.ran, gpu.sampled) == ([top(100)[0], winner, winner, winner], [])


def test_tuning_a_model_leaves_it_as_it_was():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.calls = nn.Parameter(torch.ones(4)), nn.Buffer(torch.zeros(()))
            self.mask = nn.Buffer(torch.ones(1).expand(4))

        def forward(self, x):
            self.calls = self.calls + 1
            self.gain.data.mul_(2)
            return x * self.gain

    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout(), Restless())
    x = torch.randn(6, 8)
    model(x).sum().backward()

    def state():
        return model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    before = copy.deepcopy(state())
    results = tt.tune(model, x, backward=True, k=1)
    assert [str(r.winner.problem) for r in results] == [
        "6x4x8 fp32 NT epilogue=bias",
        "4x8x6 fp32 TN",
    ]
    assert all(r.source == "measured" and r.winner.time_us for r in results)
    assert_close(state(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda: tt.configure("fast"), "unknown mode"),
        (lambda: tt.configure(k=0), "k is 0"),
        (lambda: tt.configure(store=3), "the store is 3"),
        (lambda: tt.configure(frozen="absent.json"), "absent.json"),
        (lambda: tt.tune("model", ()), "the model is a str"),
        (lambda: tt.tune(call, 3), "the example inputs are of type int"),
    ],
)
def test_bad_settings_are_named_at_once(wrong, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        wrong()


def test_the_environment_turns_tuning_on(python, installed):
    program = f"""
import sys, tilecast
sys.path.insert(1, {str(installed)!r})
assert "torch" not in sys.modules
import torch, tilecast.torch
tilecast.torch.matmul(torch.ones(2, 2), torch.ones(2, 2))
print(tilecast.torch.usage().tunings, "torch._dynamo" in sys.modules)"""
    done = python("-c", program, TILECAST_TORCH_MODE="Guided")
    assert (done.stdout, done.stderr) == ("1 False\n", "")
    assert "TILECAST_TORCH_MODE is 'on'" in python("-c", program, TILECAST_TORCH_MODE="on").stderr


def test_a_bias_is_tuned_with_its_product_and_until_then_the_plain_winner_runs(gpu):
    def biased():
        return tt.linear(torch.empty(1000, 256), torch.empty(256, 256), torch.empty(256))

    *_, plain, fused = top(1000)
    gpu.time = favouring(plain)
    tt.tune(lambda: call(1000), ())
    biased()
    gpu.time = favouring(fused)
    (result,) = tt.tune(biased, ())
    biased(), call(1000)
    assert result.winner.problem.epilogue == ("bias",)
    assert gpu.ran == [plain, fused, plain]
