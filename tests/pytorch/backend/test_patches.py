"""A convolution over patches that do not overlap becomes a product."""

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Conv1d, Conv2d, Conv3d, ConvTranspose2d

import tilecast.torch as tt
from tilecast.torch.backend import rewriting

aten = torch.ops.aten


def rewritten(layer, x):
    """Returns the graph's operators. It must give the layer's result, with the same strides."""

    def function(x, weights):
        return torch.func.functional_call(layer, weights, x)

    weights = {name: each.detach() for name, each in layer.named_parameters()}
    traced = make_fx(function, select_decomp_table(), "fake")(x, weights)
    rewriting.rewrite(traced.graph, is_captured=True)
    traced.graph.lint()
    traced.recompile()
    got, strides = traced(x, weights), function(x, weights).stride()
    exact = function(x.double(), {name: each.double() for name, each in weights.items()})
    torch.testing.assert_close(got.double(), exact, rtol=1e-2, atol=1e-2)
    assert got.stride() == strides
    return [node.target for node in traced.graph.nodes]


@pytest.fixture
def measured(monkeypatch):
    """The device counts as one on which the rewrite is known to gain."""
    monkeypatch.setattr(rewriting, "predicted_us", lambda problem, place: (20.0, 20.0))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Conv2d(3, 16, 14, 14), (2, 3, 28, 42)),
        (Conv2d(3, 16, 4, 4, bias=False), (2, 3, 15, 9)),
        (Conv2d(4, 8, (2, 3), (2, 3)), (1, 4, 6, 6)),
        (Conv3d(3, 8, (2, 7, 7), (2, 7, 7)), (5, 3, 2, 7, 7)),
        (Conv1d(1, 8, 5, 5), (2, 1, 23)),
    ],
)
def test_it_becomes_a_product(measured, layer, shape):
    assert aten.convolution.default not in rewritten(
        layer.bfloat16(), torch.randn(shape).bfloat16()
    )


@pytest.mark.parametrize(("patch", "stays"), [((1, 3), True), ((2, 2), False)])
def test_a_patch_needs_four_pixels(measured, patch, stays):
    layer, x = Conv2d(3, 8, patch, patch).bfloat16(), torch.randn(1, 3, 12, 12).bfloat16()
    assert (aten.convolution.default in rewritten(layer, x)) == stays


def test_channels_last_stays_so(measured):
    x = torch.randn(2, 3, 8, 12).bfloat16().contiguous(memory_format=torch.channels_last)
    assert aten.addmm.default in rewritten(Conv2d(3, 8, 4, 4).bfloat16(), x)


@pytest.mark.parametrize(
    "layer",
    [
        Conv2d(3, 8, 4, 2),
        Conv2d(3, 8, 2, 4),
        Conv2d(3, 8, 1),
        Conv2d(3, 8, 4, 4, padding=1),
        Conv2d(3, 8, 2, 2, dilation=2),
        Conv2d(3, 6, 4, 4, groups=3),
        Conv2d(8, 8, 2, 2),
        ConvTranspose2d(3, 3, 4, 4),
    ],
)
def test_other_convolutions_stay(measured, layer):
    x = torch.randn(2, layer.in_channels, 8, 8).bfloat16()
    assert aten.convolution.default in rewritten(layer.bfloat16(), x)


def test_it_stays_in_fp32_where_the_library_may_use_tf32(measured):
    assert aten.convolution.default in rewritten(Conv2d(3, 8, 4, 4), torch.randn(2, 3, 8, 8))


def test_it_stays_where_no_gain_is_known():
    tt.configure()
    x = torch.randn(2, 3, 16, 16).bfloat16()
    assert aten.convolution.default in rewritten(Conv2d(3, 8, 16, 16).bfloat16(), x)


def test_inductor_compiles_it_for_any_batch_and_with_gradients(measured, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    made, as_product = [], rewriting.as_product
    monkeypatch.setattr(rewriting, "as_product", lambda *x: made.append(as_product(*x)))
    torch.compiler.reset()
    layer = Conv2d(3, 8, 3, 3).bfloat16()

    def embed(x):
        return layer(x).flatten(2).mT

    compiled = torch.compile(embed, backend="tilecast")
    with config.patch({"cpp.vec_isa_ok": False}):
        for batch in (2, 5):
            x = torch.randn(batch, 3, 7, 9).bfloat16()
            torch._dynamo.mark_dynamic(x, 0)
            got, expected = (
                (y, *torch.autograd.grad(y, layer.weight, torch.ones_like(y)))
                for y in (compiled(x), embed(x))
            )
            torch.testing.assert_close(got, expected, rtol=2e-2, atol=2e-2)
    assert len(made) == 1
