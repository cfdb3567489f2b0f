"""The products under PyTorch's compiler, tracers, transforms and autocast."""

import copy
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilecast.torch as tt
from tests.pytorch.transformer import error, step, swapped, transformer
from tilecast import InvalidInputError


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def operators_in(graph):
    return {str(node.target) for node in graph.nodes if "tilecast" in str(node.target)}


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("matmul", (leaf(2, 1, 4, 5), leaf(3, 6, 5).mT.detach().requires_grad_())),
        ("matmul", (leaf(5), leaf(5, 3))),
        ("bmm", (leaf(2, 4, 5), leaf(2, 5, 3))),
        ("linear", (leaf(2, 4, 5), leaf(3, 5), leaf(3))),
        ("linear", (leaf(0, 5), leaf(3, 5), None)),
    ],
)
def test_the_operators_keep_pytorchs_contract(name, operands):
    torch.library.opcheck(getattr(torch.ops.tilecast, name), operands)


def test_the_scaled_product_compiles():
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((2, 4, 8), (8, 3)))
    operands = (a, b, torch.rand(2, 4, 1), torch.rand(()), torch.randn(3).bfloat16())
    # PyTorch's check of the schema compares the operands, which it cannot do in fp8.
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(torch.ops.tilecast.scaled_matmul, operands, test_utils=checks)
    compiled = torch.compile(tt.scaled_matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(*operands), tt.scaled_matmul(*operands))


def test_a_swapped_transformer_has_the_same_outputs_and_gradients(launches):
    model, x = transformer(), torch.randn(2, 7, 16)
    assert error(step(swapped(model), x), step(model, x)) < 1e-5
    # Two layers of six products, each with two more for its gradients.
    assert len(launches) == 36
    assert tt.usage().tunings == 0


def test_it_compiles_once_for_every_length(launches):
    model = transformer(layers=1)
    compiled = torch.compile(swapped(model), backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((7, "default"), (11, "fail_on_recompile")):
        x = torch.randn(3, length, 16)
        with torch.compiler.set_stance(stance):
            assert error(step(compiled, x), step(model, x)) < 1e-5
    assert len(launches) == 36


@pytest.mark.parametrize("strict", [True, False])
def test_export_sees_the_operator(strict):
    layer, x = tt.Linear(5, 3), torch.randn(4, 5)
    program = torch.export.export(layer, (x,), strict=strict)
    assert operators_in(program.graph) == {"tilecast.linear.default"}
    assert_close(program.module()(x), layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_records_the_product_and_not_its_result(jit):
    layer, x = tt.Linear(5, 3), torch.randn(4, 5)
    with torch.no_grad():
        assert_close(jit.trace(layer, x)(2 * x), layer(2 * x))


def test_fx_records_the_product():
    layer, x = tt.Linear(5, 3), torch.randn(4, 5)
    with torch.no_grad():
        assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))


@pytest.mark.parametrize("how", ["direct", "operator", "compiled"])
def test_autocast_casts_as_it_does_for_pytorch(how):
    linear = {
        "direct": tt.linear,
        "operator": torch.ops.tilecast.linear,
        "compiled": torch.compile(tt.linear, backend="aot_eager", fullgraph=True),
    }[how]
    operands = leaf(4, 5), leaf(3, 5), leaf(3)
    with torch.autocast("cpu"):
        found, expected = linear(*operands), nn.functional.linear(*operands)
        assert linear(*(x.double() for x in operands)).dtype == torch.float64
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sum(), operands) for y in (found, expected)))


def test_function_transforms_and_forward_gradients():
    a, b = torch.randn(4, 5), torch.randn(5, 3)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(tt.matmul)(a, b), transform(torch.matmul)(a, b))
    by_rows = torch.vmap(tt.matmul, (0, None))
    assert_close(torch.compile(by_rows, backend="aot_eager", fullgraph=True)(a, b), a @ b)
    with torch.autograd.forward_ad.dual_level():
        dual = tt.matmul(torch.autograd.forward_ad.make_dual(a, 2 * a), b)
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * a @ b)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(tt.matmul, (a, b), vectorize=True), jacobian(torch.matmul, (a, b)))


def test_checkpointing_inference_mode_and_a_default_device(launches):
    layer, x = tt.Linear(5, 3), leaf(4, 5)
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, layer.weight.sum(0).expand(4, 5))
    launches.clear()
    for context in (torch.inference_mode(), torch.device("cpu")):
        with context:
            assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    # A default device is a mode, under which PyTorch's own operator runs.
    assert len(launches) == 1


def test_swapping_keeps_state_ties_hooks_and_subclasses():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x, calls = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Doubled(4, 4)), leaf(4), []
    model[1].weight = model[0].weight
    state, expected = copy.deepcopy(model.state_dict()), model(x)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert tt.swap_linear(model) is model
    assert [type(layer) for layer in model] == [tt.Linear, tt.Linear, Doubled]
    assert_close((model.state_dict(), model(x)), (state, expected))
    assert model[1].weight is model[0].weight and calls == [1]
    assert type(pickle.loads(pickle.dumps(model[1]))) is tt.Linear
    with pytest.raises(InvalidInputError, match="the model is a list"):
        tt.swap_linear([model])
