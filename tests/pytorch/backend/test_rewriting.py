"""The graph pass, on graphs that are traced with Inductor's decompositions and then run."""

import math
import operator

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.functional import gelu, linear, relu, silu

from tilecast import TilecastWarning
from tilecast.torch.backend import rewriting
from tilecast.torch.backend.operator import FUSED_PRODUCT


@pytest.fixture(autouse=True)
def prices(monkeypatch):
    """Every kernel halves PyTorch's time, and a fused one saves more, unless a test says not."""

    def set_prices(gain=lambda problem: 2.0, times_us=lambda problem: (200.0, 190.0)):
        monkeypatch.setattr(rewriting, "expected_gain", lambda problem, place: gain(problem))
        monkeypatch.setattr(rewriting, "predicted_us", lambda problem, place: times_us(problem))

    # These tests are not about products that run side by side.
    monkeypatch.setattr(rewriting, "may_take_over", lambda place: False)
    set_prices()
    return set_prices


def inputs(rows=5, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = ((2, rows, 16), (24, 16), (24, 16), (24,), (2, rows, 24))
    return [torch.randn(shape).to(dtype) for shape in shapes]


def rewritten(function, given, tracing="fake", is_captured=True):
    """Returns the graph, and the epilogue of each call of our operator in it."""
    traced = make_fx(function, select_decomp_table(), tracing)(*given)
    rewriting.rewrite(traced.graph, is_captured)
    traced.graph.lint()
    traced.recompile()
    return traced, [node.args[4] for node in traced.graph.nodes if node.target is FUSED_PRODUCT]


def assert_right(traced, function, given):
    expected = function(*(each.double() for each in given))
    torch.testing.assert_close(traced(*given), expected, check_dtype=False, rtol=2e-5, atol=2e-5)


def spelled_out(x, constant=(2 / math.pi) ** 0.5):
    return 0.5 * x * (1.0 + torch.tanh(constant * (x + 0.044715 * torch.pow(x, 3.0))))


def gated(gate, up):
    return silu(gate) * up


def twice(z, use):
    return use(z), z


def two_layers(x, w, u, b, r):
    return linear(relu(linear(relu(linear(x, w, b)), u.T)), w) + r


FUSED = {
    "": lambda x, w, u, b, r: linear(x, w),
    "bias": lambda x, w, u, b, r: x @ w.T + b,
    "bias,relu": lambda x, w, u, b, r: relu(linear(x, w, b)),
    "bias,gelu": lambda x, w, u, b, r: gelu(linear(x, w, b)),
    "gelu": lambda x, w, u, b, r: (z := linear(x, w)) * 0.5 * (1 + torch.erf(z / 2**0.5)),
    "gelu_tanh": lambda x, w, u, b, r: gelu(linear(x, w), approximate="tanh"),
    "bias,gelu_tanh": lambda x, w, u, b, r: spelled_out(linear(x, w, b), 0.7978845608),
    "silu": lambda x, w, u, b, r: (z := linear(x, w)) * z.sigmoid(),
    "swiglu_pair": lambda x, w, u, b, r: linear(x, u) * silu(linear(x, w)),
    "bias,swiglu": lambda x, w, u, b, r: gated(*linear(x, w, b).chunk(2, -1)),
    "swiglu": lambda x, w, u, b, r: gated((z := linear(x, w))[..., :12], z[..., 12:]),
    "bias,silu,residual": lambda x, w, u, b, r: r + silu(linear(x, w, b)),
    "residual": lambda x, w, u, b, r: torch.addmm(r[0], x[0], w.T),
}


@pytest.mark.parametrize("steps", FUSED)
def test_a_product_and_its_tail_become_one_call(steps):
    traced, found = rewritten(FUSED[steps], given := inputs())
    assert found == [steps]
    targets = {node.target for node in traced.graph.nodes if node.op == "call_function"}
    assert all(each is FUSED_PRODUCT or each.is_view for each in targets)
    assert_right(traced, FUSED[steps], given)


# Each has the number of its products.
UNFUSED = {
    "another constant": (1, lambda x, w, u, b, r: spelled_out(linear(x, w), 0.8)),
    "a clamp": (1, lambda x, w, u, b, r: silu(linear(x, w).clamp(max=1e3))),
    "the sums are needed": (1, lambda x, w, u, b, r: twice(linear(x, w), gelu)),
    "the gate is needed": (2, lambda x, w, u, b, r: ((g := silu(linear(x, w))) * linear(x, u), g)),
    "two inputs": (2, lambda x, w, u, b, r: gated(linear(x, w), linear(x.flip(0), u))),
    "halves the other way": (1, lambda x, w, u, b, r: gated(*linear(x, w).chunk(2, -1)[::-1])),
    "halves of the rows": (1, lambda x, w, u, b, r: gated(*linear(x, w).chunk(2, 0))),
    "one half": (1, lambda x, w, u, b, r: silu(linear(x, w)[..., :12])),
    "no gate": (2, lambda x, w, u, b, r: operator.mul(linear(x, w), linear(x, u))),
    "a scaled residual": (1, lambda x, w, u, b, r: torch.add(linear(x, w), r, alpha=2)),
    "a broadcast residual": (1, lambda x, w, u, b, r: linear(x, w) + r[0]),
    "Inductor fuses the sum": (1, lambda x, w, u, b, r: (linear(x, w) + r).softmax(-1)),
    "Inductor fuses the tail": (1, lambda x, w, u, b, r: gelu(linear(x, w)) * r),
}


@pytest.mark.parametrize("case", UNFUSED)
def test_any_other_tail_is_left_to_inductor(case):
    products, function = UNFUSED[case]
    traced, found = rewritten(function, given := inputs())
    assert found == [""] * products
    assert_right(traced, function, given)


def test_a_cast_to_a_narrower_type_is_not_fused_away():
    _, found = rewritten(lambda x, w, *_: relu(linear(x, w).half().float()), inputs())
    assert found == [""]


def test_a_product_is_not_moved_past_a_write():
    def function(x, w, *_):
        z = linear(x := x.clone(), w)
        x.zero_()
        return relu(z)

    traced, found = rewritten(function, given := inputs())
    assert found == [""]
    assert_right(traced, function, given)


@pytest.mark.parametrize("steps", ["bias,gelu", "swiglu_pair", "bias,swiglu", "bias,gelu_tanh"])
def test_the_casts_around_a_bf16_activation_are_fused_with_it(steps, monkeypatch):
    monkeypatch.setattr(rewriting, "is_served", lambda *_: True)
    assert rewritten(FUSED[steps], inputs(dtype=torch.bfloat16))[1] == [steps]


def test_each_call_may_feed_the_next():
    traced, found = rewritten(two_layers, given := [each / 4 for each in inputs()])
    assert found == ["bias,relu", "relu", "residual"]
    assert_right(traced, two_layers, given)


@pytest.mark.parametrize("steps", ["swiglu_pair", "bias,silu,residual"])
def test_a_graph_with_dynamic_shapes_serves_other_sizes(steps):
    traced, found = rewritten(FUSED[steps], inputs(), "symbolic")
    assert found == [steps]
    for rows in (3, 40):
        assert_right(traced, FUSED[steps], [each / 4 for each in inputs(rows)])


def test_a_training_step_keeps_the_sums_that_its_gradients_need():
    def step(x, w, u, b, r):
        leaves = [each.detach().requires_grad_() for each in (x, w, u)]
        y = gated(linear(leaves[0], leaves[1]), linear(leaves[0], leaves[2]))
        return y.detach(), *torch.autograd.grad(y, leaves, r)

    traced, found = rewritten(step, given := inputs())
    assert len(found) == 6
    assert set(found) <= {"", "residual"}
    assert_right(traced, step, given)


def test_nothing_is_rewritten_where_no_gain_is_expected(prices):
    prices(gain=lambda problem: 1.0)
    assert rewritten(two_layers, inputs())[1] == []


@pytest.mark.parametrize(("bare_us", "steps"), [(195.0, ["swiglu_pair"]), (185.0, ["", ""])])
def test_fusing_must_save_more_than_the_best_kernel_for_the_bare_products(prices, bare_us, steps):
    # Fusing saves 20 us. Each of the two bare products saves 5 us, or 15.
    prices(lambda problem: 1.05, lambda problem: (200.0, 400.0 if problem.epilogue else bare_us))
    assert rewritten(FUSED["swiglu_pair"], inputs())[1] == steps


def test_outside_a_cuda_graph_a_short_product_is_rewritten_only_to_save_launches(prices):
    prices(times_us=lambda problem: (10.0, 9.0))
    assert rewritten(FUSED[""], inputs(), is_captured=False)[1] == []
    assert rewritten(FUSED["gelu"], inputs(), is_captured=False)[1] == ["gelu"]


def test_an_operand_that_would_be_copied_stays_with_inductor():
    assert rewritten(lambda x, w, *_: x[0, :, :8] @ w[:, :8].T, inputs())[1] == []


def test_a_fault_in_the_choice_leaves_the_graph_as_it_was(prices):
    prices(gain=lambda problem: 1 / 0)
    with pytest.warns(TilecastWarning, match="left to Inductor: ZeroDivisionError"):
        traced, found = rewritten(two_layers, given := [each / 4 for each in inputs()])
    assert found == []
    assert_right(traced, two_layers, given)


@pytest.mark.parametrize("varies", [False, True])
def test_a_product_that_sums_over_a_varying_size_never_waits(prices, varies):
    prices(times_us=lambda problem: (400.0, 200.0))
    x, gradient = torch.randn(5, 16), torch.randn(5, 24)
    mode = FakeTensorMode(shape_env=ShapeEnv())
    rows = DimDynamic.DUCK if varies else DimDynamic.STATIC
    sizes = StatelessSymbolicContext([rows, DimDynamic.STATIC])
    given = [mode.from_tensor(each, symbolic_context=sizes) for each in (x, gradient)]
    traced, _ = rewritten(lambda x, g: g.T @ x, given, "symbolic", is_captured=False)
    waits = [node.args[5] for node in traced.graph.nodes if node.target is FUSED_PRODUCT]
    assert waits == [not varies]
