"""Patch embeddings of published models: cuDNN's time over that of a copy and a product.

python -m benchmarks.patch_embedding

Needs an NVIDIA GPU. Both end with a row for each patch, and cuDNN has the better of its two
layouts. These are eager operators, so the product pays for one copy that Inductor would fuse away.
"""

import itertools
import math

import torch
from torch.nn import functional

from benchmarks.cublaslt_speed import race

# The channels and sides of an input, those of a patch, and the filters.
LAYERS = {
    "ViT-B/16": ((3, 224, 224), (16, 16), 768),
    "ViT-H/14": ((3, 224, 224), (14, 14), 1280),
    "CLIP B/32": ((3, 224, 224), (32, 32), 768),
    "Swin-T": ((3, 224, 224), (4, 4), 96),
    "DiT-XL/2": ((4, 32, 32), (2, 2), 1152),
    "PatchTST": ((1, 512), (16,), 128),
    "VideoMAE": ((3, 16, 224, 224), (2, 16, 16), 768),
}


def speed(batch, shape, patch, filters):
    x = torch.randn(batch, *shape, device="cuda").bfloat16()
    weight = torch.randn(filters, shape[0], *patch, device="cuda").bfloat16()
    convolve = getattr(functional, f"conv{len(patch)}d")
    depth = shape[0] * math.prod(patch)

    def by_cudnn(x, weight):
        return convolve(x, weight, stride=patch).movedim(1, -1).reshape(-1, filters).contiguous()

    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def rows(tensor):
        flat = tensor.reshape(-1, depth)
        return functional.pad(flat, (0, -depth % 8)) if depth % 8 else flat

    def by_product(weight):
        sides = ((size // side, side) for size, side in zip(shape[1:], patch, strict=True))
        split = x.view(batch, shape[0], *itertools.chain(*sides))
        axes = range(split.dim())
        return rows(split.permute(*axes[::2], *axes[1::2])) @ rows(weight).T

    calls = {
        "product": by_product,
        "as stored": lambda weight: by_cudnn(x, weight),
        "channels last": lambda weight: by_cudnn(channels_last(x), channels_last(weight)),
    }
    times_us = race(calls, weight)
    return min(times_us["as stored"], times_us["channels last"]) / times_us["product"]


if __name__ == "__main__":
    for name, layer in LAYERS.items():
        print(name, *(f"batch {batch}: {speed(batch, *layer):.2f}" for batch in (1, 16)))
