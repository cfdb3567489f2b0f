"""`enable` takes over operators, so whatever sits above them works as before."""

import copy
import threading
import warnings
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilecast.torch as tt
from tests.pytorch.transformer import error, step, transformer
from tilecast.torch import interception

PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]


def counted():
    return sum(row.calls for row in tt.report().rows)


def test_a_model_and_its_gradients_run_on_our_kernels_until_disable(launches):
    model, x = transformer(), torch.randn(2, 7, 16)
    expected, usual_capture = step(model, x), torch.cuda.CUDAGraph.capture_begin
    with warnings.catch_warnings(action="error"):
        tt.enable(), tt.enable()
    assert error(step(model, x), expected) < 1e-5
    assert len(launches) == counted() == 36
    tt.disable(), tt.disable()
    assert error(step(model, x), expected) == 0
    assert len(launches) == 36 and torch.cuda.CUDAGraph.capture_begin is usual_capture


def test_every_way_to_write_a_product_is_seen_on_any_thread(launches):
    a, b, bias = torch.randn(4, 5), torch.randn(5, 3), torch.randn(3)
    ways = [
        # As GPT-2's Conv1D does.
        lambda: torch.addmm(bias, a, b),
        lambda: a @ b,
        lambda: torch.einsum("mk,kn->mn", a, b),
        lambda: tt.linear(a, b.T, bias),
    ]
    expected, found = [way() for way in ways], []
    launches.clear(), tt.enable()
    thread = threading.Thread(target=lambda: found.extend(way() for way in ways))
    thread.start(), thread.join()
    assert_close(found, expected)
    assert len(launches) == 4


def test_what_no_kernel_takes_is_pytorchs_result_or_error(launches):
    a, bias = torch.randn(4, 4), torch.randn(4)
    ways = [
        lambda: torch.addmm(bias, a, a, beta=2),
        lambda: torch.addmm(bias, a, a, alpha=0.5),
        lambda: torch.addmm(a, a, a),
        lambda: a.cfloat().add(1j).conj() @ a.cfloat(),
        lambda: a.long() @ a.long(),
        lambda: a[:0] @ a,
        lambda: a.to_sparse() @ a,
        lambda: nn.functional.embedding(torch.tensor([1, 0]), a, padding_idx=0),
    ]
    expected = [way() for way in ways]
    tt.enable()
    assert_close([way() for way in ways], expected, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="must be a matrix"):
        torch.mm(a[None], a)
    with pytest.raises(RuntimeError, match="Expected size"):
        torch.bmm(a[None], a.expand(2, 4, 4))
    assert not launches and "no kernel for these operands" in str(tt.report())


@pytest.mark.parametrize("adopt", [lambda _: tt.enable(), tt.swap_linear], ids=["enable", "swap"])
def test_a_hook_that_keeps_the_old_forward_as_accelerates_do(adopt, launches):
    layer, x = nn.Linear(5, 3), torch.randn(4, 5)
    layer._old_forward = layer.forward
    layer.forward = lambda x: layer._old_forward(x)
    expected = layer(x)
    adopt(layer)
    assert_close(layer(x), expected)
    assert len(launches) == 1


@pytest.mark.parametrize("adopt", [lambda _: tt.enable(), tt.swap_linear], ids=["enable", "swap"])
def test_selective_checkpointing_computes_no_saved_product_again(adopt):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in PRODUCTS or func.namespace == "tilecast"
            return func(*args, **kwargs or {})

    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8, bias=False), nn.GELU())
    adopt(model)
    saving = partial(create_selective_checkpoint_contexts, PRODUCTS)
    y = checkpoint(model, torch.randn(4, 8), use_reentrant=False, context_fn=saving)
    with Counting() as backward:
        y.sum().backward()
    assert backward.count == 3


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_works_as_before():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    expected = torch.ao.quantization.quantize_dynamic(model)(x)
    tt.enable()
    quantised = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model))
    assert type(quantised[0]) is not nn.Linear and torch.equal(quantised(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_scripting_works_as_before(jit):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    expected = model(x)
    tt.enable()
    assert_close(jit.script(model)(x), expected)


def test_dynamo_does_not_compile_the_kernel_between_two_graphs(launches):
    graphs = []

    def eager_product(x):
        return x @ x

    torch._dynamo.eval_frame.skip_code(eager_product.__code__)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def broken(x):
        torch._dynamo.graph_break()
        return list(map(eager_product, [x]))

    tt.enable()
    assert_close(broken(torch.eye(4)), [torch.eye(4)])
    assert len(launches) == 1 and len(graphs) <= 1


def test_it_steps_aside_from_short_products_and_a_long_prompt_brings_it_back(monkeypatch):
    monkeypatch.setattr(interception, "REST_S", 0)
    tt.configure(), tt.enable()
    x = torch.randn(4, 4)
    expected = x @ x
    assert all(torch.equal(x @ x, expected) for _ in range(2000))
    assert (seen := counted()) < 500 and "stepped aside" in str(tt.report())
    for tokens, more in ((8, 0), (4096, 1)):
        nn.functional.embedding(torch.zeros(tokens, dtype=torch.long), x)
        x @ x
        assert counted() == seen + more


def test_guided_mode_tunes_from_inside_the_operator():
    tt.configure("guided", k=1), tt.enable()
    x = torch.randn(8, 8, requires_grad=True)
    (x @ x).sum().backward()
    assert_close(x.grad, x.sum(1)[None] + x.sum(0)[:, None])
    assert tt.usage().tunings == 3


def test_it_stays_while_it_gains(h100):
    tt.enable()
    x, weight, small = torch.randn(1024, 512), torch.randn(2048, 512), torch.randn(4, 4)
    h100.capturing = True
    for _ in range(1000):
        small @ small
    h100.capturing = False
    for _ in range(3):
        nn.functional.linear(x, weight)
    assert counted() == 1003 and len(h100.ran) == 3


def test_a_cpus_product_takes_the_overload_that_releases_the_gil():
    a, b = (torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    tt.enable()
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.mm(a, b)
    assert [len(each.input_shapes) for each in profile.events() if each.name == "aten::mm"] == [
        2,
        3,
    ]
    assert torch.autograd.gradcheck(
        torch.mm, (a, b), check_forward_ad=True, check_batched_grad=True
    )


def test_it_never_stays_aside_from_a_promised_kernel():
    def many_products():
        for _ in range(2 * interception.MOST_LOSS_US // interception._TOLL_US):
            torch.mm(a, a)
        return interception._active.is_aside

    a = torch.ones(2, 2, dtype=torch.float64)
    tt.configure(), tt.enable()
    assert many_products()
    tt.configure(always=True)
    assert not many_products()


def test_the_call_that_tune_makes_is_not_in_the_report():
    tt.configure()
    tt.enable()
    tt.tune(torch.nn.Linear(8, 8), torch.ones(4, 8), mode="predict")
    assert tt.report().rows == ()
