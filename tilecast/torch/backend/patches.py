"""Turns a vision model's patch embedding into a product.

It is a convolution whose windows do not overlap, so each output is one patch times one filter.
cuDNN pads an image's three channels to eight for the tensor cores, and so mostly multiplies zeros.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch.fx import Graph, Node

from tilecast.kernels.gemm.problem import VECTOR_BYTES, Gemm
from tilecast.torch.backend.formulas import aten, value_of
from tilecast.torch.backend.sites import node_maker

# With more channels cuDNN wastes little, and copying the patches might cost more than it saves.
# No smaller patch has been timed.
_MOST_CHANNELS, _LEAST_PIXELS = 4, 2 * 2


def patch_product(node: Node) -> Gemm | None:
    """Returns the product for one image, or None if the node is no patch embedding."""
    if node.target != aten.convolution.default:
        return None
    image, weight = map(value_of, node.args[:2])
    stride, padding, dilation, is_transposed, _, groups = node.args[3:]
    if not all(type(size) is int and size for size in (*image.shape[1:], *weight.shape)):
        return None
    filters, channels, *patch = weight.shape
    is_plain = groups == 1 and not (is_transposed or any(padding)) and set(dilation) == {1}
    is_image = channels <= _MOST_CHANNELS and weight.dtype in (torch.float16, torch.bfloat16)
    if not (is_plain and is_image and list(stride) == patch and math.prod(patch) >= _LEAST_PIXELS):
        return None
    depth = channels * math.prod(patch)
    padded = depth + -depth % (VECTOR_BYTES // weight.itemsize)
    return Gemm(math.prod(value_of(node).shape[2:]), filters, padded, weight.dtype)


def as_product(graph: Graph, convolution: Node, problem: Gemm) -> None:
    """Inductor makes one copy of the slices, reshapes and padding that gather the patches."""
    image, weight, bias = convolution.args[:3]
    _, channels, *patch = value_of(weight).shape
    counts, call = value_of(convolution).shape[2:], node_maker(graph, convolution)
    depth, sides = channels * math.prod(patch), list(zip(counts, patch, strict=True))

    def as_rows(tensor: object) -> Node:
        rows = call(aten.reshape.default, tensor, [-1, depth])
        extra = problem.k - depth
        return call(aten.constant_pad_nd.default, rows, [0, extra]) if extra else rows

    with graph.inserting_before(convolution):
        # The convolution leaves out any pixels after the last whole patch.
        for axis, (count, size) in enumerate(sides, 2):
            image = call(aten.slice.Tensor, image, axis, 0, count * size)
        split = call(aten.reshape.default, image, [-1, channels, *itertools.chain(*sides)])
        axes = range(value_of(split).dim())
        patches = call(aten.permute.default, split, [*axes[::2], *axes[1::2]])
        factors = as_rows(patches), call(aten.permute.default, as_rows(weight), [1, 0])
        if bias is None:
            rows = call(aten.mm.default, *factors)
        else:
            rows = call(aten.addmm.default, bias, *factors)
        result = call(aten.reshape.default, rows, [-1, *counts, problem.n])
        result = call(aten.permute.default, result, [0, len(patch) + 1, *range(1, len(patch) + 1)])
        # Later nodes were traced with the convolution's strides. Inductor fuses this copy away.
        if value_of(convolution).is_contiguous():
            result = call(aten.clone.default, result, memory_format=torch.contiguous_format)
    convolution.replace_all_uses_with(result)
    graph.erase_node(convolution)
