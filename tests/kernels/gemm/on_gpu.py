"""The fixture and the test that modules of GPU cases share.

Such a module lists its `CASES`, and the `CHECKED` problems that go through the testbed. It may list
`OTHER_LAUNCHES` to compile in the same batch.
"""

from functools import partial

import pytest

from tests.hopper import hopper_selector
from tests.kernels.gemm.fused import assert_right, operands
from tests.operands import launched
from tilecast import Gemm
from tilecast.bench.measure import gpu_testbed


def gemm(dtype, layout="NT", m=200, n=272, k=1008, **fields):
    return Gemm(m, n, k, dtype, layout, **fields)


def tiled(split_k=1, rows=64, columns=64):
    return "triton_tiled", {"block_m": rows, "block_n": columns, "split_k": split_k}


def specialised(rows=128, columns=128, swapped=0, split_k=1):
    knobs = {"block_m": rows, "block_n": columns, "swapped": swapped, "split_k": split_k}
    return "triton_specialised", knobs


def candidate_for(selector, case):
    problem, name, knobs = case
    offered = (each.candidate for each in selector.find_all_solutions(problem))
    matching = (c for c in offered if c.kernel == name and knobs.items() <= c.config.items())
    return min(matching, key=lambda candidate: candidate.values)


def assert_all_timed(selector, problem, cases, others=()):
    ids = {candidate_for(selector, case).id for case in cases if case[0] == problem} | set(others)
    trials = selector.tune(problem, mode="full", only=list(ids)).trials
    timed = {trial.candidate.id for trial in trials if trial.status == "timed"}
    assert timed == ids, [trial.reason for trial in trials if trial.candidate.id in ids]


def kernels_of(module, selector):
    kernels = [kernel for each in module.CHECKED for kernel in gpu_testbed.testbed_kernels(each)]
    launches = list(getattr(module, "OTHER_LAUNCHES", ()))
    for case in module.CASES:
        candidate = candidate_for(selector, case)
        launches += candidate.family.launches(candidate.config, case[0], selector.hardware)
    return list(dict.fromkeys([*(each.kernel for each in launches), *kernels]))


@pytest.fixture(scope="module")
def selector(tmp_path_factory, request):
    with hopper_selector(tmp_path_factory, partial(kernels_of, request.module)) as selector:
        yield selector


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", metafunc.module.CASES, ids=lambda x: " ".join(map(str, x)))


def test_a_kernel_matches_a_float64_product(selector, case):
    problem, candidate = case[0], candidate_for(selector, case)
    arrays, expected = operands(problem)
    got = launched(selector.engine.tuner.runtime, problem, candidate, arrays)
    assert_right(problem, got, expected)
