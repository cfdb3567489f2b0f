"""A layer whose calls stay with PyTorch skips most of the way, and still notices a change."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch

import tilecast.torch as tt
from tilecast.torch import layer_shortcuts, layers


@pytest.fixture
def routed(monkeypatch):
    """The inputs of the calls that went the long way."""
    seen, route = [], layers.route
    monkeypatch.setattr(layers, "route", lambda *a, **k: seen.append(a[1]) or route(*a, **k))
    return seen


@pytest.fixture
def layer(routed):
    tt.configure()
    layer = tt.Linear(16, 8)
    with torch.no_grad():
        for _ in range(2):
            layer(torch.ones(4, 16))
        routed.clear()
        yield layer


def test_its_calls_are_counted_and_have_pytorchs_result(layer, routed):
    x = torch.randn(4, 16)
    assert torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    assert (routed, tt.report().rows[0].on_pytorch) == ([], 3)


def test_another_size_gradients_and_a_copy_go_the_long_way(layer, routed):
    layer(torch.ones(5, 16))
    with torch.enable_grad():
        layer(torch.ones(4, 16))
    pickle.loads(pickle.dumps(layer))(torch.ones(4, 16))
    assert len(routed) == 3


def test_new_settings_end_it(layer, launches):
    tt.configure(always=True)
    layer(torch.ones(4, 16))
    assert tt.report().rows[0].on_kernel == 1


def test_another_type_is_noticed_when_it_ends(layer):
    layer.double()
    for _ in range(layer_shortcuts.MOST_CALLS + 1):
        layer(torch.ones(4, 16).double())
    assert any("float64" in row.problem for row in tt.report().rows)


def test_another_threads_call_goes_the_long_way(layer, routed):
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.no_grad()(layer), torch.ones(4, 16)).result()
    assert len(routed) == 1


def test_like_blocks_share_what_dynamo_compiles():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for _ in range(3):
        block = torch.nn.Sequential(tt.Linear(8, 8), torch.nn.ReLU())
        compiled = torch.compile(block, backend=keep)
        compiled(torch.ones(4, 8))
    assert len(graphs) == 1
