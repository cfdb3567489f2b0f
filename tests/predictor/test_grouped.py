"""The model of grouped GEMMs: on recorded times, and as arrays for the servers' configs."""

import gzip
import itertools
from dataclasses import replace

import numpy as np
import pytest

import tilecast as tc
from tests.conftest import ROOT
from tests.recorded import read_rows, write_rows
from tilecast import GroupedGemm, InvalidInputError, Selector, load_hardware
from tilecast.kernels.grouped.family import knobs_for
from tilecast.kernels.grouped.routed import routed_family
from tilecast.predictor.residual.grouped import ConfigRanker

LAYER = GroupedGemm(512, 1536, 2048, 128, 8, "bf16")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Twelve problems of one recorded model."""
    header, *rows = gzip.decompress((ROOT / "data/moe_h100.csv.gz").read_bytes()).split(b"\n")
    sizes = (b"1", b"16", b"128", b"512", b"2048", b"4096")
    kept = [row for row in rows if row.startswith(b"olmoe,") and row.split(b",")[2] in sizes]
    path = tmp_path_factory.mktemp("moe") / "olmoe.csv"
    path.write_bytes(b"\n".join([header, *kept]))
    return path


def arrays_for(gpu, *axes, **options):
    hardware, rows = load_hardware(gpu), np.array(list(itertools.product(*axes)))
    return rows, ConfigRanker(
        hardware, dict(zip(knobs_for(hardware), rows.T, strict=True)), **options
    )


@pytest.mark.parametrize(("model", "least"), [("none", 0.94), (None, 0.975)])
def test_a_recorded_table_is_ranked_well(recorded, model, least):
    predictions, best, picked = tc.predict(recorded, "h100", model=model), {}, {}
    for row, rank in zip(read_rows(recorded), predictions.rank, strict=True):
        problem, time_us = (row["gemm"], row["tokens"]), float(row["time_us"])
        best[problem] = min(time_us, best.get(problem, np.inf))
        picked |= {problem: time_us} if rank == 0 else {}
    assert None not in predictions.rank and len(picked) == predictions.problems == 12
    assert np.exp(np.mean([np.log(best[each] / picked[each]) for each in best])) > least


def test_a_recorded_table_is_replayed(recorded):
    problem = GroupedGemm(512, 2048, 1024, 64, 8, product="down")
    with Selector.for_device(f"replay:{recorded}", store=False, hardware="h100") as selector:
        guided, full = selector.tune(problem, k=5), selector.tune(problem, mode="full")
    assert full.winner.time_us <= guided.winner.time_us < 1.03 * full.winner.time_us


def test_training_learns_what_the_analytical_model_cannot_know(recorded, tmp_path, hasty):
    rows = read_rows(recorded)
    for row in rows:
        row["time_us"] = float(row["time_us"]) * (1 if row["num_warps"] == "8" else 1.5)
    tc.train(write_rows(tmp_path / "t.csv", rows), "h100").model.save(tmp_path / "model.npz")
    problem = replace(LAYER, tokens=64)
    assert Selector("h100", model="none").find_best_solution(problem).config["num_warps"] == 4
    trained = Selector("h100", model=tmp_path / "model.npz")
    assert {each.config["num_warps"] for each in trained.find_top_solutions(problem, 5)} == {8}


@pytest.mark.parametrize("gpu", ["h100", "h200", "mi300x"])
def test_arrays_of_configs_get_the_times_that_a_lookup_gives(gpu):
    selector = Selector(gpu)
    found = selector.find_top_solutions(LAYER, 50)
    configs = {name: [each.config[name] for each in found] for name in found[0].config}
    times = ConfigRanker(selector.hardware, configs).times_us(LAYER)
    # One that missed the shortlist has its time raised, to come after the first eight.
    times[8:] = np.maximum(times[8:], times[7])
    assert times == pytest.approx([each.predicted_us for each in found], rel=1e-4)


def test_a_config_that_cannot_run_has_no_time_and_says_why():
    rows, ranker = arrays_for("h100", (64, 256), (256,), (128, 256), (1,), (8,), (2, 5))
    blocks = replace(LAYER, dtype="fp8", scaling="block128")
    assert np.isfinite(ranker.times_us(LAYER)).tolist() == [1, 0, 0, 0, 0, 0, 0, 0]
    assert np.isfinite(ranker.times_us(blocks)).tolist() == [1, 1, 0, 0, 1, 0, 0, 0]
    family, hardware = routed_family(load_hardware("h100")), load_hardware("h100")
    config = dict(zip(family.knobs, rows[2].tolist(), strict=True))
    assert "two block scales" in family.why_not(config, blocks, hardware)
    with pytest.raises(InvalidInputError, match="takes bf16, fp16 and fp8"):
        ranker.times_us(replace(LAYER, dtype="fp32"))


def test_on_amd_a_config_must_fit_lds_use_mfmas_and_not_spill():
    """What Triton 3.6 made of each of these for gfx942."""
    compiled = {
        (128, 128, 64, 1, 8, 2, 16, 0, 2): "fine",
        (256, 256, 128, 1, 8, 2, 16, 0, 2): "too much LDS",
        (256, 16, 32, 1, 8, 2, 32, 0, 1): "no MFMA",
        (128, 64, 128, 1, 8, 2, 16, 4, 1): "spills",
    }
    hardware = load_hardware("mi300x")
    ranker = ConfigRanker(
        hardware, dict(zip(knobs_for(hardware), zip(*compiled, strict=True), strict=True))
    )
    assert np.isfinite(ranker.times_us(LAYER)).tolist() == [x == "fine" for x in compiled.values()]
    assert ranker.resources(LAYER).shared_bytes[0] == 32768


def test_the_routing_decides_the_tile_and_the_time():
    selector = Selector("h100")
    even = selector.find_best_solution(replace(LAYER, tokens=256))
    hot = selector.find_best_solution(replace(LAYER, tokens=256, counts=[256] * 8 + [0] * 120))
    assert even.config["block_m"] <= 64 <= hot.config["block_m"]
    assert hot.predicted_us < even.predicted_us / 4
    split = selector.find_best_solution(replace(LAYER, tokens=256, local_experts=32))
    assert split.predicted_us == pytest.approx(even.predicted_us / 4, rel=0.3)


@pytest.mark.parametrize(
    "problem",
    [
        GroupedGemm(2**21, 1, 1, 512, 8, "fp16", skew=16),
        GroupedGemm(1, 2**20, 2**20, 1, 1, "fp8"),
        GroupedGemm(5, 17, 33, 4, 1, "bf16", local_experts=1, counts=[0, 9, 9, 9]),
    ],
    ids=str,
)
def test_extreme_problems_get_finite_times(problem):
    times = [each.predicted_us for each in Selector("h100").find_all_solutions(problem)]
    assert times and all(0 < each < np.inf for each in times)
