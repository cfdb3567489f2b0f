"""The C core's general parts, against numpy and against values that are worked out by hand."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.logic import document, solution, write
from tilecast import Conv, Gemm, GroupedGemm, Selector, covering_problems, load_library, load_model
from tilecast.kernels.conv.family import packed
from tilecast.kernels.grouped.routing import Routing, expected_load
from tilecast.predictor import selection
from tilecast.predictor.analytical.conv import ConvCosts
from tilecast.predictor.correction import Corrections, Inputs, rough_log2
from tilecast.predictor.network import Network, Uncertainty
from tilecast.predictor.program import Program, log2, stacked
from tilecast.predictor.residual.ranker import corrected
from tilecast.predictor.selection import Answers, fastest, spread_twins
from tilecast.predictor.shortlist import Shortlist


@pytest.fixture(params=["compiled", "numpy"])
def either(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(selection, "core", None)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("count", [1, 17, 32, 33, 49, 64, 200])
def test_a_program_gives_the_bits_of_its_model(either, count):
    rng = np.random.default_rng(count)
    tile, cost, given = rng.integers(1, 9, (3, count)).astype(np.float32)

    def model(m, k, splits):
        tiles, shared = np.ceil(m / tile), np.sqrt(k * k + 1)
        time = tiles * cost * shared + np.square(np.square(splits / 3)) - np.floor(k / cost)
        is_odd = ((tiles > 3) & (splits <= cost)) | ~(tile != splits) | (m < tile) | (k >= 9)
        chosen = np.where(is_odd, np.clip(time, 2, k * 99), np.square(time))
        return [chosen, log2(tiles), shared, tile, 7, tiles == 2]

    program, rows = Program(model, count, 2, 1), rng.integers(0, count, 70)
    for sizes in ((5, 3), (17, 8.5), (2**33 + 1, 11)):
        expected = stacked(model(*floats(*sizes), given), count)
        assert np.array_equal(program.run(sizes, None, given), expected)
        assert np.array_equal(program.run(sizes, rows, given[rows]), expected[:, rows])


def test_candidates_that_are_alike_each_get_their_result(either):
    tile = np.arange(150, dtype=np.float32) // 2 % 70
    program = Program(lambda m: [m + tile, m * tile], 150, 1)
    assert program.run((3,), None, None).tolist() == [(3 + tile).tolist(), (3 * tile).tolist()]
    assert program.run((3,), np.array([149, 5]), None).tolist() == [[7, 5], [12, 6]]


def test_a_program_with_no_columns_serves_any_number_of_packed_candidates(either):
    program = Program(lambda m, first, second, third: [m * first + second, third], 1, 1, 3)
    for count in (1, 33, 70):
        given = np.arange(3 * count, dtype=np.float32).reshape(3, count)
        expected = [(2 * given[0] + given[1]).tolist(), given[2].tolist()]
        assert program.run((2,), None, None, list(map(packed, given.T))).tolist() == expected
        assert (
            program.run((2,), None, given[:1], list(map(packed, given[1:].T))).tolist() == expected
        )


def test_the_core_refuses_a_packed_candidate_of_another_length():
    program = Program(lambda m, first, second: [m * first + second], 1, 1, 2)
    with pytest.raises(ValueError, match="do not fit"):
        program.run((1,), None, None, [packed((1, 2)), packed((1,))])


def test_a_model_that_branches_on_a_size_is_refused():
    with pytest.raises(TypeError, match="must not branch"):
        Program(lambda m: [max(m, 2)], 1, 1)


def test_the_core_refuses_a_row_that_it_lacks():
    program = Program(lambda m: [m * floats(1, 2)], 2, 1)
    with pytest.raises(ValueError, match="do not fit"):
        program.run((1,), np.array([2]), None)


def test_the_fastest_are_finite_and_ties_go_to_the_earlier(either):
    times = floats(3, np.inf, 1, 3, 2)
    assert fastest(times, 3).tolist() == [2, 4, 0]
    assert fastest(times, 2**62).tolist() == [2, 4, 0, 3]
    assert fastest(floats(np.inf, np.inf), 1).tolist() == fastest(floats(), 1).tolist() == []
    many = np.random.default_rng(0).integers(1, 50, 3000).astype(np.float32)
    assert fastest(many, 300).tolist() == np.argsort(many, kind="stable")[:300].tolist()


@pytest.mark.parametrize("count", [31, 32, 47, 128, 497, 2000])
def test_the_fastest_are_found_wherever_they_lie(count):
    places, rng = np.arange(count), np.random.default_rng(count)
    # The core deals the times into piles, and leaves the last few out of them.
    patterns = [rng.permutation(count), places, places[::-1], places % 16, places % 64, places * 0]
    patterns += [np.where(places % period, np.inf, places) for period in (3, 16, 64)]
    for pattern, k in itertools.product(patterns, (1, 5, 6, 7, 24, 48, 96, 97)):
        times = np.float32(1 + pattern)
        expected = [at for at in np.argsort(times, kind="stable")[:k] if times[at] < np.inf]
        assert fastest(times, k).tolist() == expected


def test_twins_give_way_to_others(either):
    times, twins = floats(10, 10, 10, 12, 10, 90), np.array([0, 0, 0, 1, 0, 1])
    spread_twins(times, twins, floats(1, 1.125, 1.25), 4)
    assert (order := fastest(times, 4)).tolist() == [0, 1, 3, 2]
    assert times[order].tolist() == [10, 11.25, 12, 12.5]


@pytest.mark.parametrize("hidden", [(5, 3), (24, 40), (64, 32), (96, 56)])
def test_a_correction_of_any_widths_is_its_networks(hidden, monkeypatch):
    rng, widths, count = np.random.default_rng(0), (7, *hidden, 1), 45
    layers = itertools.pairwise(widths)
    weights = [rng.normal(0, 0.2, (3, *layer)).astype(np.float32) for layer in layers]
    biases = tuple(rng.normal(0, 0.2, (3, width)).astype(np.float32) for width in widths[1:])
    # An input and two units that have no effect.
    weights[0][:, 3] = weights[1][:, 1] = weights[2][:, 2] = 0
    ends = np.ones(7, np.float32)
    networks = [Network(tuple(weights), biases, -ends, ends, (), Uncertainty(0.01, 2.0))] * 2
    features = rng.normal(0, 1, (7, count)).astype(np.float32)
    features[[0, 6]] = [[3], [0.5]]
    inputs = Inputs((0, 6), (1, 3, 4), (2, 5), floats(1, 0, 0, 0, 0, 0, 1))
    times, rows = rng.uniform(1, 9, count).astype(np.float32), rng.permutation(count)

    def applied(*finalists):
        corrections = Corrections.trimmed(networks, inputs, 0.3, features[[2, 5]].T)
        given = np.array(corrections.inputs(times, features[:, rows]))
        return corrections.apply(given, rows, *finalists)

    found = applied()
    assert np.allclose(found, corrected(times, 0.3, networks, features.T[rows], inputs.reach), 1e-4)
    # The finalists are the first members' best, and get the whole correction.
    firsts = [
        n._replace(weights=[w[:1] for w in n[0]], biases=[b[:1] for b in n[1]]) for n in networks
    ]
    best = corrected(times, 0.3, firsts, features.T[rows], inputs.reach)[0].argsort()[:6]
    screened = np.full_like(found, np.inf)
    screened[:, best] = found[:, best]
    assert np.array_equal(screened, applied(6)) and np.array_equal(found, applied(99))
    monkeypatch.setattr(selection, "core", None)
    assert np.array_equal(found, applied()) and np.array_equal(screened, applied(6))


def distilled_by_hand():
    """Of one input x in [0, 1]: it doubles a time x times, with a deviation of 0.1 + 0.2 x."""
    weights = (floats([[1]]), floats([[1]]), floats([[1, 0.2]]))
    biases = (floats([0]), floats([0]), floats([0, 0.1]))
    return Network(weights, biases, floats(0), floats(1), (), Uncertainty(0.16, 1.0))


@pytest.mark.parametrize("finalists", [(), (2,)])
def test_a_second_output_is_the_deviation_of_an_ensemble(either, finalists):
    network, inputs = distilled_by_hand(), Inputs((), (0,), (), floats(0))
    found = Corrections.trimmed([network], inputs, 0.9).apply(
        floats([10, 10], [0, 1]), None, *finalists
    )
    assert found == pytest.approx(floats([10, 20], [0.17**0.5, 0.5]))
    assert np.allclose(network.predict(floats([1])), [[1], [0.09]])
    assert np.allclose(network.scaled(0.5, about=3).predict(floats([1])), [[2], [0.0225]])


def test_a_shortlist_is_the_model_s_best_and_the_finalists_are_the_network_s(either):
    times, doubling = floats(8, 5, np.inf, 6, 7, 9), floats(0, 1, 0, 1, 0, 0)
    candidates = Selector("h100").candidates[:6]
    inputs = Inputs((), (0,), (), floats(0))
    shortlist = Shortlist(
        Program(lambda m: [m * times], 6, 1),
        Program(lambda m: [m * times, doubling], 6, 1),
        Corrections([distilled_by_hand()], inputs, 0.9, np.empty((6, 0), np.float32)),
        Answers(candidates, [0] * 6),
        length=4,
        finalists=3,
    )
    assert sorted(shortlist.finalists((2,))) == [0, 1, 4]
    found = [(candidates.index(e.candidate), e.predicted_us) for e in shortlist.top(None, 5, (2,))]
    assert found == [(4, 14), (0, 16), (1, 20)]


def test_the_logarithm_is_exact_at_powers_of_two():
    assert rough_log2(floats(0.25, 1, 4096)).tolist() == [-2, 0, 12]


def logic_file(tmp_path):
    changes = [
        {},
        {"AssertSummationElementMultiple": 32},
        {"AssertFree0ElementMultiple": 8, "StreamK": 3},
        {"AssertSizeLessThan": {1: 500}, "GlobalSplitU": 4},
        {"AssertAIGreaterThanEqual": 90},
        {"AssertBetaValue": 1},
    ]
    tiles = [(side, 128) for side in (32, 64, 256) for _ in changes]
    solutions = [solution(at, tile, **changes[at % 6]) for at, tile in enumerate(tiles)]
    return write(tmp_path / "l.yaml", document(solutions, (), "gfx950", DataType=7))


@pytest.mark.parametrize("model", [None, "none"])
def test_a_logic_file_s_lookup_is_the_start_of_its_whole_order(either, tmp_path, model):
    selector = Selector("mi355x", library=load_library(logic_file(tmp_path)), model=model)
    ranker, counts = selector.engine.candidates.rankers["gemm"], set()
    sizes = [(3, 100, 72), (900, 4096, 4096), (499, 1001, 8192), (2**24 + 1, 8, 32)]
    problems = [Gemm(*size, "bf16", beta=beta) for size in sizes for beta in (0.0, 1.0)]
    for problem in [*problems, Gemm(512, 64, 64, "bf16", lda=2**25)]:
        rows, times = (each.tolist() for each in ranker.ranked_rows(problem))
        counts.add(len(rows))
        for k in (1, 4, 99):
            found = [(e.config["index"], e.predicted_us) for e in ranker.rank(problem, k)]
            assert found == list(zip(rows, times, strict=True))[:k]
    assert len(counts) > 3


def test_cublaslt_s_lookup_agrees_with_numpy_and_with_its_tables(monkeypatch):
    problems = [Gemm(7, 4096, 14336, "bf16"), Gemm(3000, 5120, 1280, "bf16")]

    def answers():
        selector = Selector("h100", library="cublaslt")
        return selector, [selector.find_top_solutions(problem, 20) for problem in problems]

    selector, compiled = answers()
    ranker = selector.engine.candidates.rankers["gemm"]
    for problem, top in zip(problems, compiled, strict=True):
        assert [ranker.solution(problem, each.candidate) for each in top] == list(top)
        estimates = ranker.predict(problem, [each.candidate for each in top])
        assert [e.predicted_us for e in estimates] == pytest.approx([e.predicted_us for e in top])
    monkeypatch.setattr(selection, "core", None)
    assert answers()[1] == compiled


@pytest.mark.parametrize(
    "layer", [(8, 2, 8), (128, 8, 128), (256, 8, 32), (4, 4, 4), (4096, 1, 64)]
)
def test_the_core_s_load_is_the_expected_one(layer):
    for tokens in (1, 2, 9, 100, 255, 4096, 7777, 10**6):
        rows, active, tiles, deviations = expected_load(Routing(tokens, *layer, 0.0, ()))
        found = selection.core.uniform_load(tokens, *layer)
        assert found[:7] == pytest.approx([rows, active, *tiles], rel=1e-10)
        assert found[7:] == pytest.approx(deviations, rel=1e-9, abs=1e-6)


def test_a_grouped_lookup_is_the_start_of_its_whole_order_and_agrees_with_numpy(monkeypatch):
    problems = [GroupedGemm(m, 1536, 2048, 128, 8, "bf16") for m in (1, 70, 9000)]
    problems.append(GroupedGemm(300, 2048, 768, 64, 6, "fp8_e4m3", product="down", skew=1))
    compiled = list(map(Selector("h100").find_all_solutions, problems))
    assert [each[:5] for each in compiled] == Selector("h100").find_top_solutions_many(problems)
    monkeypatch.setattr(selection, "core", None)
    assert [each[:5] for each in compiled] == Selector("h100").find_top_solutions_many(problems)


@pytest.mark.parametrize("count", [1, 7, 9, 13, 33])
def test_a_short_gemm_lookup_is_the_start_of_a_long_one_and_agrees_with_numpy(count, monkeypatch):
    problems = [Gemm(m, 3072, 768, "bf16") for m in (1, 200, 10**6)]
    candidates = [each.candidate for each in Selector("h200").find_all_solutions(problems[1])]

    def answers(k):
        return Selector("h200", candidates=candidates[:count]).find_top_solutions_many(problems, k)

    whole = answers(40)
    assert answers(8) == [each[:8] for each in whole]
    monkeypatch.setattr(selection, "core", None)
    assert answers(40) == whole


def test_a_model_may_have_four_ensembles_of_eight_for_a_kind(tmp_path):
    shipped, problem = Selector("h100").model, Gemm(300, 4096, 1024, "tf32")
    network = next(each for each in shipped.networks if each.kind == "32-bit").scaled(1 / 4)
    first = [
        tuple(layer[[0] * members] for layer in part) for members in (1, 8) for part in network[:2]
    ]
    times = []
    for weights, biases in (first[:2], first[2:]):
        networks = (network._replace(weights=weights, biases=biases),) * 4
        replace(shipped, networks=networks).save(path := tmp_path / f"{len(times)}.npz")
        top = Selector("h100", model=load_model(path)).find_top_solutions(problem)
        times.append([each.predicted_us for each in top])
    assert times[1] == pytest.approx(times[0], rel=1e-5)


def test_a_convolution_s_lookup_is_the_start_of_its_whole_order_and_agrees_with_numpy(monkeypatch):
    problems = covering_problems("h100", 30, dtypes=["fp16"], layouts=["NHWC", "NCHW"], seed=3)
    selector = Selector("h100")
    firsts = [each[:8] for each in map(selector.find_all_solutions, problems)]
    assert firsts == selector.find_top_solutions_many(problems, 8)
    monkeypatch.setattr(selection, "core", None)
    monkeypatch.setattr("tilecast.predictor.residual.conv.costs_on", ConvCosts)
    assert firsts[:4] == Selector("h100").find_top_solutions_many(problems[:4], 8)


def test_a_convolution_s_long_shots_come_after_the_first_picks():
    problem = Conv(64, 64, 56, 64, 3, padding=1, dtype="fp16", layout="NHWC")
    every = [
        each.candidate.family.algorithm for each in Selector("h100").find_all_solutions(problem)
    ]
    assert set(every[:8]) == {"implicit_gemm"}
    assert set(every[8:]) >= {"gemm", "winograd", "fft", "direct"}
