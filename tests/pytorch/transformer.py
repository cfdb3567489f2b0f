"""A small model with every kind of product, and a way to compare two of them."""

import copy

import torch
from torch import nn

import tilecast.torch


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.matmul = heads, torch.matmul
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (self.matmul(q, k.mT) * q.shape[-1] ** -0.5).softmax(-1)
        x = x + self.out(self.matmul(weights, v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm_2(x))))


def transformer(width=16, heads=2, layers=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width, heads) for _ in range(layers)))


def swapped(model, attention=True):
    model = tilecast.torch.swap_linear(copy.deepcopy(model))
    for block in model if attention else ():
        block.matmul = tilecast.torch.matmul
    return model


def step(model, x):
    """The output, and then the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]


def error(found, expected):
    """The worst of the tensors' errors, each relative to its norm. NaN if any is."""
    pairs = ((x.double(), y.double()) for x, y in zip(found, expected, strict=True))
    return torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max().item()


def require_as_accurate(label, found, stock, x):
    """Against float64, a step's results are at worst twice as far off as PyTorch's own."""
    exact, usual = step(copy.deepcopy(stock).double(), x.double()), step(stock, x)
    ours, theirs = error(found, exact), error(usual, exact)
    print(
        f"{label}: the output and {len(found) - 1} gradients are within {error(found, usual):.1e} "
        f"of PyTorch's; against float64, ours err by {ours:.1e} and PyTorch's by {theirs:.1e}",
        flush=True,
    )
    assert ours < 2 * theirs, f"{label}: an error of {ours:.1e}, where PyTorch has {theirs:.1e}"
