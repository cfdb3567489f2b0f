"""`conv2d` beside PyTorch's own: results, gradients, layouts, the compiler and tuning."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import tilecast.torch as tt
from tilecast import InvalidInputError
from tilecast.torch.recording import recorded

CLOSE = {"atol": 1e-3, "rtol": 1e-4}
CASES = [
    ((2, 4, 7, 6), (6, 4, 3, 3), {"padding": 1}),
    ((2, 4, 9, 8), (6, 2, 3, 2), {"stride": (2, 3), "padding": [2, 0], "groups": 2}),
    ((1, 5, 8, 8), (5, 1, 3, 3), {"dilation": (2,), "padding": "same", "groups": 5}),
    ((3, 4, 1, 1), (2, 4, 1, 1), {"padding": "valid"}),
    ((3, 6, 5), (2, 3, 2, 2), {"stride": 2}),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(images, filters, channels_last=False):
    x, w, bias = torch.randn(images), torch.randn(filters), torch.randn(filters[0])
    if channels_last:
        w = w.to(memory_format=torch.channels_last)
    return [each.requires_grad_() for each in (x, w, bias)]


def with_gradients(conv2d, given, **settings):
    y = conv2d(*given, **settings)
    return y, torch.autograd.grad(y.sin().sum(), given, create_graph=True)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2, groups=8, bias=False),
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("images", "filters", "settings"), CASES)
def test_results_layouts_and_gradients_are_pytorchs(
    images, filters, settings, channels_last, launches
):
    given = operands(images, filters, channels_last)
    ours, theirs = (with_gradients(f, given, **settings) for f in (tt.conv2d, torch.conv2d))
    assert_close(ours, theirs, **CLOSE)
    assert ours[0].is_contiguous() == theirs[0].is_contiguous()
    assert len({problem.direction for problem, _ in launches}) == len(launches) == 3


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(2, 1, 6, 5).expand(2, 3, 6, 5),
        torch.ones(6, 5, 3).permute(2, 0, 1),
        torch.ones(2, 6, 3, 5).permute(0, 2, 3, 1),
        torch.ones(2, 1, 6, 5).to(memory_format=torch.channels_last),
        torch.ones(2, 6, 5, 4).permute(0, 3, 1, 2)[:, :3, 1:],
        torch.ones(2, 1, 1, 1),
    ],
)
def test_the_result_of_a_view_has_pytorchs_strides(x):
    w = torch.randn(4, x.shape[-3], 3, 3)
    ours, theirs = (f(x, w, padding=2) for f in (tt.conv2d, torch.conv2d))
    assert_close(ours, theirs, check_stride=True, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_swapped_model_can_be_traced_for_any_size(jit):
    model, x = network(), torch.randn(3, 3, 9, 7)
    traced = jit.trace(tt.swap_conv2d(copy.deepcopy(model)), torch.randn(2, 3, 8, 8))
    assert_close(traced(x), model(x), **CLOSE)


def test_second_derivatives_and_strided_views():
    x, w, bias = given = operands((2, 8, 9, 7), (4, 4, 3, 3))

    def penalty_gradients(conv2d):
        _, (of_x, of_w, _) = with_gradients(conv2d, (x[:, ::2, 1:], w.mT, bias), stride=2)
        return torch.autograd.grad(of_x.square().mean() + of_w.square().mean(), given)

    assert_close(penalty_gradients(tt.conv2d), penalty_gradients(torch.conv2d), **CLOSE)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        (torch.ones(0, 2, 4, 4), torch.ones(3, 2, 3, 3), {}),
        (torch.ones(1, 2, 4, 4), torch.ones(3, 2, 2, 2), {"padding": "same"}),
        (torch.ones(1, 2, 4, 4).double(), torch.ones(3, 2, 3, 3).double(), {}),
    ],
)
def test_what_has_no_kernel_is_left_to_pytorch(x, w, settings, launches):
    assert_close(tt.conv2d(x, w, **settings), torch.conv2d(x, w, **settings))
    assert not launches


@pytest.mark.parametrize(
    "change",
    [
        {"groups": 2},
        {"stride": 0},
        {"padding": -1},
        {"dilation": 3},
        {"padding": "same", "stride": 2},
        {"bias": torch.ones(4)},
        {"bias": torch.ones(3).half()},
    ],
)
def test_mistakes_get_pytorchs_errors(change):
    with pytest.raises(RuntimeError):
        tt.conv2d(torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3), **change)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_operator_keeps_pytorchs_contract_and_refuses_a_wrong_shape(channels_last):
    given, operator = operands((2, 4, 5, 5), (6, 4, 3, 3)), torch.ops.tilecast.conv2d
    rest = ([1, 1], [0, 0], [1, 1], 1, channels_last)
    torch.library.opcheck(operator, (*given, "forward", [2, 6, 3, 3], *rest))
    with pytest.raises(InvalidInputError, match="no such convolution"):
        operator(*given, "forward", [2, 6, 4, 4], *rest)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_swapped_network_trains_as_before(compiled, launches):
    stock = network().to(memory_format=torch.channels_last)
    ours = tt.swap_conv2d(copy.deepcopy(stock))
    if compiled:
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 3, 8, 8), (3, 3, 9, 7)):
        x = torch.randn(shape)
        steps = [
            (y := f(x), torch.autograd.grad(y.sum(), [*f.parameters()])) for f in (ours, stock)
        ]
        assert_close(*steps, **CLOSE)
    # The first layer's input needs no gradient.
    assert len(launches) == 2 * 5


@pytest.mark.parametrize("backward", [False, True])
def test_the_recorded_convolutions_are_those_that_run(backward, launches):
    stock, x = network(), torch.randn(2, 3, 8, 8)
    ours = tt.swap_conv2d(copy.deepcopy(stock))
    found = [{p for _, p in recorded(model, x, backward)} for model in (stock, ours)]
    assert not launches
    y = ours(x)
    if backward:
        y.sum().backward()
    assert found == [{problem for problem, _ in launches}] * 2


def test_a_tuned_winner_runs_and_nearby_sizes_share_its_tuning(launches):
    tt.configure("guided", k=2)
    w = torch.randn(4, 3, 3, 3)
    (result,) = tt.tune(lambda x: tt.conv2d(x, w), torch.randn(1, 3, 20, 20), k=2)
    for side in (20, 21, 22):
        tt.conv2d(torch.randn(1, 3, side, side), w)
    assert launches[0][1] == result.winner.candidate
    assert tt.usage().tunings == 1
