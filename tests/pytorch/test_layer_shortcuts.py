"""A layer whose calls stay with PyTorch skips most of the way, and still notices a change."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch

import tilecast.torch as tt
from tilecast.torch import layer_shortcuts, layers
from tilecast.torch.snapshot import changes_undone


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


def test_a_parametrized_copy_goes_the_long_way(layer, routed):
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Identity())
    copy.deepcopy(layer)(torch.ones(4, 16))
    assert len(routed) == 1


def test_a_whole_layer_loads_safely(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([tt.Linear]):
        loaded = torch.load(file)
    assert torch.equal(loaded(torch.ones(4, 16)), layer(torch.ones(4, 16)))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_it_can_be_traced(layer):
    x = torch.randn(4, 16)
    assert torch.allclose(torch.jit.trace(layer, x)(x), layer(x))
    assert torch.allclose(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_it_can_be_traced_in_a_model_that_exports_a_method(layer):
    class Model(torch.nn.Sequential):
        @torch.jit.export
        def width(self) -> int:
            return 8

    x = torch.randn(4, 16)
    traced = torch.jit.trace(Model(layer), x)
    assert torch.allclose(traced(x), layer(x))
    assert traced.width() == 8


def test_undoing_it_never_leaves_the_layer_bare_for_another_thread():
    tt.configure()
    layer, was_whole = tt.Linear(16, 8), set()
    try:
        with changes_undone(layer), ThreadPoolExecutor(1) as other:
            for _ in range(3):
                other.submit(torch.no_grad()(layer), torch.ones(4, 16)).result()
            assert layer._shortcut
            # This looks at the layer around every call, where another thread could run.
            sys.setprofile(lambda *_: was_whole.add("_parameters" in vars(layer)))
    finally:
        sys.setprofile(None)
    assert (was_whole, layer._shortcut) == ({True}, None)


def test_it_keeps_no_layer_alive():
    tt.configure()
    layer = tt.Linear(16, 8)
    with torch.no_grad():
        for _ in range(3):
            layer(torch.ones(4, 16))
    assert layer._shortcut
    left, layer = weakref.ref(layer), None
    gc.collect()
    assert left() is None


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
        with torch.no_grad():
            for run in (compiled, block, block, block, compiled):
                run(torch.ones(4, 8))
    assert len(graphs) == 1
