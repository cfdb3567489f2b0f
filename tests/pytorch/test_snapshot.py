"""Tuning calls the model once, and nothing that the call changes may last."""

import copy
import random
import types

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

from tilecast.torch.recording import recorded


def in_place_model():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: {"given": [{"x": x}]}, lambda given: given[0]["x"]),
        (lambda x: (types.SimpleNamespace(x=x),), lambda given: given.x),
    ],
)
def test_inputs_and_a_module_behind_a_function_are_unchanged(wrap, unwrap, backward):
    models, x = [in_place_model()], torch.randn(6, 8)[:, ::2]
    before = copy.deepcopy((x, models[0].state_dict()))
    assert recorded(lambda given: models[0](unwrap(given)), wrap(x), backward)
    assert_close((x, models[0].state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize("backward", [False, True])
def test_a_backward_pass_that_is_still_to_come_is_unchanged(backward):
    leaf = torch.full((6, 4), -1.0, requires_grad=True)
    x = leaf * 2
    loss = x.square().sum() + x.sum()
    recorded(in_place_model(), x, backward)
    (loss + x.sum()).backward()
    assert_close(leaf.grad, torch.full((6, 4), -4.0))


def test_a_whole_training_step_is_undone():
    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model.weight.grad = torch.ones(4, 4)
    before = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimiser.step()
        optimiser.zero_grad()

    recorded(step, x, True)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.bias.grad is None and not optimiser.state
    assert_close(model.weight.grad, torch.ones(4, 4))


def test_attributes_caches_and_random_state_are_restored_after_an_error():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.total, self.noise = 0, torch.zeros(4), torch.Generator()
            self.links = nn.Buffer(torch.eye(4).to_sparse())

        def forward(self, x, cache):
            self.steps += 1
            self.total += x + torch.rand(4, generator=self.noise) + torch.rand(4)
            self.total.resize_(9)
            self.links.mul_(random.random() + np.random.rand())
            self.register_buffer("table", x)
            self.eval()
            cache.keys.append(x)
            raise KeyError

    def state():
        numbers = (random.getstate()[1], np.random.get_state()[1:3], torch.get_rng_state())
        return model.total, model.state_dict(), model.noise.get_state(), numbers

    model, cache = Restless(), types.SimpleNamespace(keys=[])
    before = copy.deepcopy(state())
    with pytest.raises(KeyError):
        recorded(model, (torch.ones(4), cache), False)
    assert (model.steps, model.training, cache.keys) == (0, True, [])
    assert_close(state(), before, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_scripted_module_is_restored(jit):
    model = jit.script(in_place_model())
    before = copy.deepcopy(model.state_dict())
    recorded(model, torch.randn(6, 4), False)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_lazy_module_is_still_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert recorded(model, torch.ones(2, 4), False)
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(torch.ones(2, 5)).shape == (2, 3)


def test_a_weight_that_is_loaded_only_for_the_call_can_be_recorded():
    model = nn.Linear(4, 4)
    storage = model.weight.untyped_storage()
    storage.resize_(0)
    model.register_forward_pre_hook(lambda *_: storage.resize_(64).fill_(0) and None)
    model.register_forward_hook(lambda *_: storage.resize_(0) and None)
    assert recorded(model, torch.ones(2, 4), False)
    assert storage.nbytes() == 0


def test_inference_tensors_and_compiled_modules_are_restored():
    with torch.inference_mode():
        model, x = torch.compile(in_place_model(), backend="eager"), -torch.ones(6, 4)
        assert recorded(model, x, False)
    assert x.eq(-1).all() and model.get_buffer("2.num_batches_tracked") == 0
