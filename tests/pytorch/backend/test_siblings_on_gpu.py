"""Products of one input run as branches of a CUDA graph."""

import pytest

pytest.importorskip("torch")

import torch
from torch._dynamo.utils import counters

from tests.pytorch.backend.on_gpu import MARKS, layers, require_as_accurate, tokens

pytestmark = MARKS


class Projections(torch.nn.Module):
    """More products than there are streams, three times over, so that memory is reused."""

    def __init__(self):
        super().__init__()
        self.all = torch.nn.ModuleList(torch.nn.Linear(768, 768, bias=n % 2) for n in range(5))

    def forward(self, x):
        for _ in range(3):
            a, b, c, d, e = (layer(x) for layer in self.all)
            x = a + b * c - d * e
        return x


@pytest.mark.parametrize("with_gradients", [False, True])
def test_replays_of_the_branches_are_right(monkeypatch, tmp_path, with_gradients):
    layers(monkeypatch, tmp_path, always=False)
    model, skips = Projections().to("cuda", torch.bfloat16), counters["inductor"]["cudagraph_skips"]
    waits, wait = [], torch.cuda.Stream.wait_stream

    def noted_wait(stream, other):
        waits.append(torch.cuda.is_current_stream_capturing())
        wait(stream, other)

    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", noted_wait)
    compiled = torch.compile(model, backend="tilecast", mode="reduce-overhead", dynamic=True)
    with torch.set_grad_enabled(with_gradients):
        for rows in (16, 64, 16, 512, 64):
            require_as_accurate(compiled, model, tokens(rows))
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert any(waits) or torch.cuda.get_device_capability() != (9, 0)
