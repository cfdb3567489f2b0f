"""`tune` must find the very problems that the model will compute."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import tilecast.torch as tt
from tests.pytorch.transformer import step, swapped, transformer
from tilecast.torch.recording import recorded


class Around(nn.Module):
    """Gives a function a layer's parameters."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def linear(function):
    return lambda: Around(nn.Linear(8, 6), function)


def found(model, x, backward=False):
    return {problem for _, problem in recorded(model, x, backward)}


MODELS = {
    "GPT-2's Conv1D": linear(lambda f, x: torch.addmm(f.bias, x.flatten(0, 1), f.weight.T)),
    "einsum": linear(lambda f, x: torch.einsum("bmk,nk->bmn", x, f.weight) + f.bias),
    "tensordot": linear(lambda f, x: torch.tensordot(x, f.weight.T, 1) + f.bias),
    "a strided input, whose bias PyTorch adds apart": linear(lambda f, x: f(x.transpose(0, 1))),
    "attention": lambda: Around(nn.MultiheadAttention(8, 2), lambda f, x: f(x, x, x)[0]),
    "recurrent": lambda: Around(nn.GRU(8, 6), lambda f, x: f(x)[0]),
    "exported": lambda: torch.export.export(nn.Linear(8, 6), (torch.ones(3, 5, 8),)).module(),
    "a view of a parameter": linear(lambda f, x: x @ f.weight.chunk(2)[0].T + f.bias[0]),
    "swapped": lambda: tt.swap_linear(nn.Sequential(nn.Linear(8, 6))),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("backward", [False, True])
def test_the_recorded_shapes_are_those_that_run(batch, backward, launches):
    stock, x = transformer(layers=1), torch.randn(batch, 7, 16, requires_grad=True)
    ours = swapped(stock)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    problems = [found(model, x, backward) for model in (stock, ours, compiled)]
    assert not launches
    step(ours, x) if backward else ours(x)
    assert problems == [{problem for problem, _ in launches}] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
@pytest.mark.parametrize("name", MODELS)
def test_under_enable_they_are_those_of_atens_operators(name, mode, launches):
    model, backward = MODELS[name](), mode is nullcontext
    tt.enable()
    with mode():
        x = torch.randn(3, 5, 8, requires_grad=backward)
        problems = found(model, x, backward)
        launches.clear()
        step(model, x) if backward else model(x)
    assert problems and problems == {problem for problem, _ in launches}


def test_tuning_may_come_before_enable():
    model, x = MODELS["GPT-2's Conv1D"](), torch.randn(3, 5, 8)
    tt.configure()
    assert [str(each.winner.problem) for each in tt.tune(model, x, k=1)] == [
        "15x6x8 fp32 NT epilogue=bias"
    ]
    tt.enable()
    model(x)
    (row,) = tt.report().rows
    assert "tune it" not in row.reason


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operator_that_turns_autocast_off_is_recorded_in_its_own_type(mode):
    x = torch.randn(2, 30, 16)
    tt.enable()
    with mode(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
        problems = found(lambda q: nn.functional.scaled_dot_product_attention(q, q, q), x)
    assert set(map(str, problems)) == {"30x30x16 fp32 NT batch=2", "30x16x30 fp32 NN batch=2"}


@pytest.mark.parametrize("always", [False, True])
def test_a_product_whose_operand_needs_a_copy_is_tuned_only_if_its_kernel_would_run(always):
    tt.configure(always=always)
    problems = found(lambda x: (x[:, ::2] @ x[:4], x @ x.T), torch.randn(6, 8))
    assert set(map(str, problems)) == {"6x6x8 fp32 NT", *["6x8x4 fp32 NN"] * always}


def test_recording_ends_the_step_aside_and_does_not_bring_it_on():
    def many(x):
        for _ in range(500):
            x @ x.T
        return torch.einsum("mk,mn->kn", x, x)

    x = torch.randn(4, 8)
    tt.configure()
    tt.enable()
    many(x)
    assert tt.report().notes
    assert len(found(many, x)) == 2


def test_another_thread_keeps_its_kernels_and_is_not_recorded(launches):
    def model(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.mm, x, x.T).result()

    tt.enable()
    assert not found(model, torch.randn(4, 8))
    assert len(launches) == 1


def test_keywords_and_the_operator_sign_are_recorded():
    def model(x, w):
        nn.functional.linear(x, weight=w, bias=w[:, 0])
        return x[:2] @ w.T, x.double() @ w.double().T, torch.matmul(other=x.T, input=w)

    problems = [str(p) for _, p in recorded(model, (torch.ones(4, 5), torch.ones(3, 5)), False)]
    assert problems == ["4x3x5 fp32 NT epilogue=bias", "2x3x5 fp32 NT", "3x4x5 fp32 NT"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: torch.addmm(f.bias, x, f.weight.T, alpha=2),
        lambda f, x: x.to_sparse() @ f.weight.T,
        lambda f, x: f(torch.nested.nested_tensor([x, x[:2]])),
        lambda f, x: f(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)),
        lambda f, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda f, x: flex_attention(*[x[None, None]] * 3),
    ],
)
def test_unusual_calls_run_and_give_only_what_a_kernel_takes(function, mode, launches):
    model, x = linear(function)(), torch.randn(4, 8)
    tt.enable()
    with mode():
        problems = found(model, x)
        assert not launches
        model(x)
    assert problems == {problem for problem, _ in launches}


def test_a_gradient_by_torch_func_is_recorded():
    model = linear(lambda f, x: torch.func.grad(lambda y: f(y).square().sum())(x))()
    tt.enable()
    problems = set(map(str, found(model, torch.randn(4, 8))))
    assert problems == {"4x6x8 fp32 NT epilogue=bias", "4x8x6 fp32 NN"}
