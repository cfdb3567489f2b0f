"""Sines and cosines that every head reads are computed once."""

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from tilecast.torch.backend.rotary import STORE, store_tables


def rotate(x, angles):
    """As in Hugging Face's decoders. `x` is batch by heads by tokens by width."""
    cos, sin = (wave(angles).to(x.dtype).unsqueeze(1) for wave in (torch.cos, torch.sin))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def stored(function, *inputs):
    traced = make_fx(function, select_decomp_table(), "symbolic")(*inputs)
    store_tables(traced.graph)
    traced.graph.lint()
    traced.recompile()
    assert torch.equal(traced(*inputs), function(*inputs))
    return sum(node.target == STORE for node in traced.graph.nodes)


@pytest.mark.parametrize(("heads", "tables"), [(8, 2), (7, 0)])
def test_a_table_is_stored_if_many_heads_read_it(heads, tables):
    assert stored(rotate, torch.randn(1, heads, 5, 4).bfloat16(), torch.randn(1, 5, 4)) == tables


def test_a_narrow_table_is_not_rounded():
    assert not stored(rotate, torch.randn(1, 8, 5, 4), torch.randn(1, 5, 4).bfloat16())


def test_what_only_a_product_reads_is_left_alone():
    assert not stored(lambda x, w: (x.sin() @ w).relu(), torch.randn(4, 4), torch.randn(4, 64))


def test_joining_many_tables_reads_each_once():
    assert not stored(lambda x: torch.cat([(x * i).sin() for i in range(9)]) / 2, torch.randn(4))


def test_a_branch_gets_a_table_with_the_strides_that_it_was_compiled_for(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def function(x, angles):
        sin = angles.sin()
        return x * sin, torch.cond(x.sum() > 0, lambda t: t + 1, lambda t: t * 2, (sin,))

    x = torch.randn(9, 5, 4)
    with config.patch({"cpp.vec_isa_ok": False}):
        for angles in (torch.randn(4, 5).t(), torch.randn(5, 4)):
            torch.compiler.reset()
            got = torch.compile(function, backend="tilecast")(x, angles)
            torch.testing.assert_close(got, function(x, angles))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_gives_the_same_bits_from_tables_in_both_passes(tmp_path, monkeypatch, dynamic):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, angles = torch.randn(2, 9, 5, 4, requires_grad=True), torch.randn(1, 5, 4)

    def step(backend):
        torch.compiler.reset()
        y = torch.compile(rotate, backend=backend, dynamic=dynamic)(x, angles)
        return y, *torch.autograd.grad(y, x, y.detach())

    with config.patch({"cpp.vec_isa_ok": False}):
        (ours, our_code), (theirs, their_code) = (
            run_and_get_code(step, each) for each in ("tilecast", "inductor")
        )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for with_tables, without in zip(our_code, their_code, strict=True):
        assert (
            with_tables.count("= empty_strided_cpu(") == without.count("= empty_strided_cpu(") + 2
        )
