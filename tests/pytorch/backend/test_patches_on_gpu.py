"""A patch embedding runs as a product in a CUDA graph."""

import pytest

pytest.importorskip("torch")

import torch

from tests.pytorch.backend.on_gpu import MARKS, layers, require_as_accurate
from tilecast.torch.backend import rewriting

pytestmark = MARKS


@pytest.mark.parametrize("patch", [14, 16])
def test_it_is_as_accurate_as_the_convolution(monkeypatch, tmp_path, patch):
    layers(monkeypatch, tmp_path)
    made, as_product = [], rewriting.as_product
    monkeypatch.setattr(rewriting, "as_product", lambda *x: made.append(as_product(*x)))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 768, patch, patch), torch.nn.Flatten(2))
    model = model.to("cuda", torch.bfloat16)
    compiled = torch.compile(model, backend="tilecast", mode="reduce-overhead")
    with torch.no_grad():
        for batch in (2, 5):
            images = torch.randn(batch, 3, 230, 224, device="cuda", dtype=torch.bfloat16)
            require_as_accurate(compiled, model, images)
    assert len(made) == 2 or torch.cuda.get_device_capability() != (9, 0)
