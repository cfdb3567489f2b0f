"""Products of one input become one call, where a CUDA graph will run them."""

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import linear

import tilecast.torch as tt
from tilecast.torch.backend import inductor, rewriting
from tilecast.torch.backend.operator import SIBLING_PRODUCTS


def inputs(rows=4):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in ((2, rows // 2, 16), (24, 16), (8, 16), (16, 16), (8,))]


def attention(x, q, k, v, bias):
    return linear(x, q).cos(), linear(x, k, bias).sin(), linear(x, v)


def groups(function, given, is_captured=True):
    """The number of products in each call. The graph must still give the function's result."""
    traced = make_fx(function, select_decomp_table(), "fake")(*given)
    rewriting.rewrite(traced.graph, is_captured)
    traced.graph.lint()
    traced.recompile()
    copies = [each.clone() for each in given]
    torch.testing.assert_close(traced(*given), function(*copies), rtol=1e-5, atol=1e-5)
    return [len(node.args[1]) for node in traced.graph.nodes if node.target is SIBLING_PRODUCTS]


def test_they_are_joined_though_no_kernel_gains(h100):
    assert groups(attention, inputs()) == [3]


def test_they_stay_apart_with_many_rows_or_no_graph(h100):
    assert groups(attention, inputs(rows=130)) == []
    assert groups(attention, inputs(), is_captured=False) == []


def test_they_stay_apart_where_no_gain_is_known():
    tt.configure()
    assert groups(attention, inputs()) == []


def test_they_stay_apart_under_deterministic_algorithms(h100):
    torch._C._set_deterministic_algorithms(True)
    try:
        assert groups(attention, inputs()) == []
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_one_whose_weight_or_bias_comes_later_waits_for_it(h100):
    def function(x, q, k, v, bias):
        first = linear(x, q)
        return linear(x, k, first[0, 0, :8].cos()), linear(x, first.view(6, 16)), linear(x, v)

    # The first and the last run together, and then the two that need the first's result.
    assert groups(function, inputs()) == [2, 2]


def test_none_moves_across_a_write(h100):
    def function(x, q, k, v, bias):
        first = linear(x, q)
        k.mul_(2)
        return first, linear(x, k), linear(x, v)

    assert groups(function, inputs()) == [2]


def test_one_group_may_feed_another(h100):
    def function(x, q, k, v, bias):
        *others, y = attention(x, q, k, v, bias)
        return *others, *attention(y, q, k, v, bias)

    assert groups(function, inputs()) == [3, 3]


def test_inductor_compiles_the_call_for_any_size(tmp_path, monkeypatch):
    def function(x, q, k, v, bias):
        return linear(x, q), linear(x, k, bias), linear(x, v)

    def as_if_captured(graph, is_captured):
        rewriting.rewrite(graph, True)
        seen.extend(node.target for node in graph.nodes)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(inductor, "rewrite", as_if_captured)
    tt.configure(always=True)
    torch.compiler.reset()
    compiled, seen = torch.compile(function, backend="tilecast", dynamic=True), []
    with config.patch({"cpp.vec_isa_ok": False}):
        for rows in (6, 200):
            given = inputs(rows)
            torch.testing.assert_close(compiled(*given), function(*given), rtol=1e-4, atol=1e-4)
    assert seen.count(SIBLING_PRODUCTS) == 1
