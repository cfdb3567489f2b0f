"""The two rules: no call waits for a compiler, and PyTorch is left only for an expected gain."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilecast.torch as tt
from tests.pytorch.pretend_gpu import CUBLASLT
from tilecast import Gemm, TilecastWarning
from tilecast.bench.compile.cache_filler import Job
from tilecast.torch import gains, planner, takeover
from tilecast.torch.chooser import Allowance
from tilecast.torch.preparation import prepare

CPU = torch.device("cpu")


@pytest.fixture
def operands():
    torch.manual_seed(0)
    return torch.randn(1024, 128), torch.randn(2048, 128)


@pytest.fixture
def ours_only(h100, monkeypatch):
    monkeypatch.setenv("TILECAST_DISABLE", "cublaslt")
    return h100


@pytest.fixture
def deterministic():
    yield lambda: torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_algorithms(False)


def row():
    return tt.report().rows[0]


def calls(count, *operands):
    expected = linear(*operands)[-64:]
    for _ in range(count):
        assert_close(tt.linear(*operands)[-64:], expected, atol=1e-3, rtol=1e-3, equal_nan=True)
    return row().on_kernel, row().on_pytorch


def chooser():
    return planner.current_planner().chooser(CPU)


def test_a_librarys_kernel_is_checked_by_the_first_call_and_runs_the_second(h100, operands):
    assert torch.equal(tt.linear(*operands), linear(*operands))
    assert calls(2, *operands) == (2, 1)
    assert row().kernel.startswith("cublaslt") and row().gain > 1.05 and not row().is_timed
    assert "x predicted; cublaslt" in str(tt.report()) and not h100.sampled


def test_pytorch_stays_where_the_gain_is_within_the_uncertainty(h100):
    operands = torch.randn(128, 2048), torch.randn(4096, 2048)
    ranker = chooser().device.engine.candidates.rankers["gemm"].part_for(CUBLASLT)
    h100.first_answer = lambda problem: ranker.rank(problem, 2)[1].candidate
    assert calls(3, *operands) == (0, 3)
    assert "uncertainty" in row().reason and not (h100.ran or h100.compiling)


def test_pytorch_runs_until_our_kernel_is_compiled_and_checked(ours_only, operands):
    assert calls(3, *operands) == (0, 3)
    assert "compiling" in row().reason and not ours_only.ran
    tt.wait()
    assert calls(3, *operands) == (2, 4)
    assert row().kernel.startswith("triton")


def test_a_failed_compile_leaves_pytorchs_result(ours_only, operands):
    calls(1, *operands)
    ours_only.compile_fails = True
    assert calls(2, *operands) == (0, 3)
    assert "the compiler was killed" in row().reason


@pytest.mark.parametrize("fault", [math.nan, 0.0, 1000.0])
def test_a_kernel_that_gets_one_tile_wrong_never_answers_a_call(ours_only, operands, fault):
    ours_only.spoil = lambda _, c: c[0, -8:, -8:].fill(fault)
    calls(1, *operands), tt.wait()
    with pytest.warns(TilecastWarning, match="did not give PyTorch's result"):
        assert calls(4, *operands) == (0, 5)
    assert len(ours_only.ran) == 1


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_zeros_and_nans_prove_nothing(h100, operands, value):
    (x, weight), bias = operands, torch.randn(2048)
    assert calls(8, torch.full_like(x, value), weight, bias) == (0, 8)
    assert len(h100.ran) < 5
    assert calls(10, x, weight, bias)[0] > 0


def test_a_check_that_runs_out_of_memory_costs_the_call_nothing(h100, operands):
    def run_out(*_):
        raise torch.OutOfMemoryError("no room")

    h100.spoil = run_out
    assert calls(3, *operands) == (0, 3)


def test_a_capture_checks_nothing_and_keeps_its_first_pick(ours_only, operands):
    calls(1, *operands)
    ours_only.capturing = True
    calls(1, *operands), tt.wait()
    assert calls(2, *operands) == (0, 4) and not ours_only.ran
    ours_only.capturing = False
    calls(1, *operands)
    ours_only.capturing = True
    assert calls(2, *operands) == (2, 5)


def test_a_short_product_leaves_pytorch_only_in_a_graph(h100, operands, monkeypatch):
    monkeypatch.setattr(gains, "LONG_US", 100)
    assert calls(3, *operands) == (0, 3)
    assert "too short" in row().reason
    h100.capturing = True
    planner.run("linear", *operands, None)
    assert row().on_kernel == 1


def test_under_deterministic_algorithms_no_kernel_takes_over(h100, operands, deterministic):
    assert calls(2, *operands) == (1, 1)
    deterministic()
    assert all(torch.equal(tt.linear(*operands), linear(*operands)) for _ in range(3))
    assert row().on_kernel == 1


def test_choosing_is_rationed_until_a_capture_shows_that_shapes_recur(h100, monkeypatch):
    monkeypatch.setattr(Allowance, "MOST_S", 1e-9)
    monkeypatch.setattr(Allowance, "SHARE", 1e-9)
    weight = torch.randn(512, 512)

    def weighed(lengths):
        for m in lengths:
            tt.linear(torch.randn(m, 512), weight)
        return sum("rationed" not in each.reason for each in tt.report().rows)

    assert weighed(range(100, 120)) == 1
    h100.capturing = True
    weighed([100])
    h100.capturing = False
    assert weighed(range(100, 120)) == 2


def test_twelve_binaries_cover_a_model_at_every_length(ours_only):
    hardware, binaries = chooser().device.engine.hardware, set()
    layers = [(3584, 3584, "bias"), (512, 3584, "bias"), (18944, 3584, ()), (3584, 18944, ())]
    for m in [round(2 ** (step / 2)) for step in range(27)]:
        for n, k, epilogue in [*layers, (50257, 3584, ())]:
            problem = Gemm(m, n, k, "bf16", epilogue=epilogue)
            for offer in chooser().gains.predicted(problem).best_first:
                binaries |= {x.kernel for x in Job(problem, offer.candidate).launches(hardware)}
    assert 3 < len(binaries) <= 12


@pytest.mark.parametrize("pytorch_us", [5.0, 20.0])
def test_a_timing_overrules_the_model(h100, operands, pytorch_us):
    h100.time = lambda candidate: pytorch_us if candidate.family.uses_torch else 10.0
    tt.tune(tt.linear, operands)
    h100.is_ready = lambda _: True
    assert calls(2, *operands) == ((2, 0) if pytorch_us > 10 else (0, 2))
    assert ("2.00x timed" if pytorch_us > 10 else "PyTorch won the tuning") in str(tt.report())


def test_a_shape_met_in_a_capture_runs_on_its_winner_in_the_next(h100, operands):
    h100.time = lambda candidate: 20.0 if candidate.family.uses_torch else 10.0
    tt.configure("guided")
    chooser().device.may_call_pytorch("gemm", is_captured=False)
    h100.is_ready, h100.capturing = lambda _: True, True
    assert calls(2, *operands) == (0, 2) and not h100.sampled
    h100.capturing = False
    tt.tune_queued()
    h100.capturing = True
    assert calls(2, *operands) == (2, 2)


def test_a_capture_with_no_warm_up_at_all_gets_our_kernel(h100, operands):
    h100.capturing = True
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(calls, 2, *operands).result() == (2, 0)


def test_a_frozen_file_with_no_store_pins_every_call(h100, operands, tilecast, tmp_path):
    h100.time = lambda candidate: 20.0 if candidate.family.uses_torch else 10.0
    (x, weight), (result,) = operands, tt.tune(tt.linear, operands)
    tilecast("store freeze -o winners.json")
    tt.configure(store=False, frozen=tmp_path / "winners.json")
    for rows in (1024, 1000, 1000, 1000):
        tt.linear(x[:rows], weight)
    assert h100.ran == [result.winner.candidate]


@pytest.mark.parametrize("mode", ["predict", "guided"])
def test_a_frozen_winner_without_a_bias_serves_a_layer_with_one(h100, operands, tilecast, mode):
    h100.time = lambda candidate: 20.0 if candidate.family.uses_torch else 10.0
    h100.is_ready, (result,) = lambda _: True, tt.tune(tt.linear, operands)
    tilecast("store freeze -o winners.json")
    tt.configure(mode, store=False, frozen="winners.json")
    calls(2, *operands, torch.randn(2048))
    assert (h100.ran, tt.usage().tunings) == ([result.winner.candidate] * 2, 0)


def test_a_kernel_may_take_over_between_a_checkpoint_and_its_repeat(ours_only, operands):
    layer, x = tt.Linear(128, 2048), operands[0].requires_grad_()
    y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
    tt.wait(), layer(x)
    y.sum().backward()
    expected = linear(x, layer.weight, layer.bias).cos() @ layer.weight
    assert_close(x.grad, expected, atol=1e-3, rtol=1e-3)
    assert row().on_kernel == 1


def test_with_a_bias_the_kernel_that_runs_is_the_one_that_was_checked(h100, operands):
    h100.time = lambda candidate: 20.0 if candidate.family.uses_torch else 10.0
    h100.is_ready, given = lambda _: True, (*operands, torch.randn(2048))
    # The winner without a bias is borrowed, and is another binary with one.
    tt.tune(tt.linear, operands)
    assert calls(2, *given) == (1, 1)
    (result,) = tt.tune(tt.linear, given)
    assert calls(1, *given) == (2, 1)
    assert result.winner.problem.has_bias and h100.ran[-1] == result.winner.candidate


def test_preparing_asks_the_library_once_for_each_variant_and_counts_no_call(h100):
    asked, answer = [], h100.first_answer
    h100.first_answer = lambda problem: asked.append(problem.epilogue) or answer(problem)
    with torch.inference_mode():
        tt.enable(), prepare(CPU, torch.float32)
    assert asked == [(), ("bias",)] and not tt.report().rows


def test_untuned_layers_on_the_cpu_are_pytorchs_own(launches):
    tt.configure()
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding=[1, 1]), nn.Flatten(), nn.Linear(576, 1536))
    expected = model(x := torch.randn(16, 4, 12, 12))
    tt.swap_conv2d(tt.swap_linear(model))
    for tracks in (True, False, True, False):
        with torch.set_grad_enabled(tracks):
            assert torch.equal(found := model(x), expected)
        assert not tracks or found.grad_fn.name() == expected.grad_fn.name()
    assert not launches and [each.on_pytorch for each in tt.report().rows] == [4, 4]


@pytest.mark.parametrize("least_gain", [0, math.inf])
def test_on_the_cpu_a_winner_must_beat_pytorch_within_its_threads(
    monkeypatch, launches, least_gain
):
    monkeypatch.setattr(takeover, "_LEAST_CPU_GAIN", least_gain)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    tt.configure()
    given = torch.randn(16, 64), torch.randn(96, 64)
    tt.tune(tt.linear, given, k=3)
    assert calls(8, *given) == ((0, 8) if least_gain else (3, 5))
    assert {candidate.config["threads"] for _, candidate in launches} == {1}


def test_a_long_product_of_few_rows_needs_a_large_saving_to_run_eagerly():
    offer = gains.Offer(None, us=360.0, pytorch_us=400.0)
    assert offer.repays_launch(Gemm(512, 32768, 3584, "bf16"))
    assert not offer.repays_launch(Gemm(16, 152064, 3584, "bf16"))
    assert offer._replace(us=200.0).repays_launch(Gemm(16, 152064, 3584, "bf16"))
