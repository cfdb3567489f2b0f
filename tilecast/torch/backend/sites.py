"""Finds the parts of a graph that one call of our operator could replace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from tilecast.torch.backend.formulas import (
    CAST,
    PRODUCTS,
    RESHAPES,
    Formula,
    aten,
    formula_of,
    is_bias,
    is_equal,
    value_of,
)

VIEWS = (*RESHAPES, aten.permute.default)
# These need their operands in memory, so Inductor fuses nothing across them.
_OPAQUE = (*PRODUCTS, aten.bmm.default, aten.baddbmm.default, aten.convolution.default)


class Site(NamedTuple):
    """The nodes that compute `end`, as a product and an epilogue."""

    end: Node
    nodes: frozenset[Node]
    # One, or the gate's and the other of a pair.
    products: tuple[Node, ...]
    epilogue: tuple[str, ...] = ()
    bias: Node | None = None
    residual: Node | None = None
    # The shape of `end` as a reshape's argument, or None if it is a matrix like the product.
    sizes: list[Any] | None = None


def bare_site(node: Node) -> Site | None:
    """Returns a product with nothing but its own bias, or None if the node is no such product."""
    if node.target not in PRODUCTS or node.kwargs:
        return None
    site = Site(node, frozenset([node]), (node,))
    if node.target == aten.mm.default:
        return site
    added = node.args[0]
    return site._replace(epilogue=("bias",), bias=added) if is_bias(added, node) else None


def fused_sites(graph: Graph) -> Iterator[Site]:
    """Yields the products with a tail that would otherwise take a kernel of its own.

    No two share a node. A value that anything else reads is never fused away, and so neither is
    one that a backward pass needs.
    """
    regions = regions_of(graph)
    taken: set[Node] = set()
    for end in reversed(graph.nodes):
        is_tensor = end.op == "call_function" and isinstance(value_of(end), torch.Tensor)
        if not is_tensor or end in taken or end.target in VIEWS:
            continue
        site = _added_into(end) or (_is_stored(end) and (_with_residual(end) or _activated(end)))
        if not site or (site.nodes == {end} and not site.residual):
            continue
        is_closed = all(site.nodes.issuperset(each.users) for each in site.nodes - {end})
        is_apart = not site.nodes & {*taken, site.bias, site.residual, *_factors(site)}
        if is_closed and is_apart and len({regions[each] for each in site.nodes}) == 1:
            taken |= site.nodes
            yield site


def node_maker(graph: Graph, source: Node) -> Callable[..., Node]:
    """Returns a function that adds a call to the graph, as a part of what replaces `source`."""
    # Where a node came from stays with it, for profilers, but not what its inputs were.
    meta = {name: x for name, x in source.meta.items() if name != "eager_input_vals"}

    def call(target: Any, *arguments: Any, **keywords: Any) -> Node:
        node = graph.call_function(target, arguments, keywords)
        with value_of(source).fake_mode:
            node.meta = meta | {"val": target(*map_arg(arguments, value_of), **keywords)}
        return node

    return call


def places_of(graph: Graph) -> dict[Node, int]:
    return {node: place for place, node in enumerate(graph.nodes)}


def regions_of(graph: Graph) -> dict[Node, object]:
    """Work may move only within a region: among nodes on one stream, with no write between."""
    writes = itertools.accumulate(map(_is_mutation, graph.nodes))
    return {n: (w, repr(n.meta.get("custom"))) for n, w in zip(graph.nodes, writes, strict=True)}


def _activated(end: Node, node: Node | None = None) -> Site | None:
    """Returns the site if `node`, which by default is `end`, is an activation of a product."""
    if not (formula := formula_of(node or end)):
        return None
    if (steps := _steps(formula)) is None:
        return None
    sizes, products = formula.sizes, tuple(dict.fromkeys(each.product for each in formula.sums))
    if sizes and "swiglu" in steps:
        sizes = [*sizes[:-1], value_of(end).shape[-1]]
    return Site(end, formula.nodes | {end}, products, steps, formula.sums[0].bias, None, sizes)


def _steps(formula: Formula) -> tuple[str, ...] | None:
    """Returns the epilogue, or None if no kernel takes these sums together."""
    first, *others = formula.sums
    steps = tuple(filter(None, (first.bias and "bias", formula.activation)))
    if not others:
        return steps if first.half is None else None
    (up,) = others
    if first.half == 0 and up == first._replace(half=1):
        return steps
    if any(each.bias or each.half is not None for each in formula.sums):
        return None
    (a, gate_weight), (other_a, up_weight) = first.product.args, up.product.args
    x, y = value_of(gate_weight), value_of(up_weight)
    is_alike = is_equal(x.shape, y.shape) and is_equal(x.stride(), y.stride())
    return ("swiglu_pair",) if is_alike and is_same(a, other_a) else None


def _with_residual(end: Node) -> Site | None:
    if end.target != aten.add.Tensor or end.kwargs:
        return None
    for node, residual in (end.args, end.args[::-1]):
        if not (_is_like(node, end) and _is_like(residual, end) and _is_in_memory(residual)):
            continue
        site = _activated(end, node)
        if site and not any(step.startswith("swiglu") for step in site.epilogue):
            return site._replace(epilogue=(*site.epilogue, "residual"), residual=residual)
    return None


def _added_into(node: Node) -> Site | None:
    """An `addmm` of a whole matrix, which PyTorch computes by copying that matrix first."""
    if node.target != aten.addmm.default or node.kwargs or not _is_like(node.args[0], node):
        return None
    return Site(node, frozenset([node]), (node,), ("residual",), residual=node.args[0])


def _factors(site: Site) -> list[Node]:
    return [factor for product in site.products for factor in product.args[-2:]]


def _is_like(node: Any, result: Node) -> bool:
    given, wanted = value_of(node), value_of(result)
    if not isinstance(given, torch.Tensor):
        return False
    is_same_kind = (given.dtype, given.device) == (wanted.dtype, wanted.device)
    return is_same_kind and is_equal(given.shape, wanted.shape) and is_row_major(given)


def is_row_major(tensor: torch.Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (is_equal(size, 1) or is_equal(stride, step)):
            return False
        step *= size
    return True


def is_same(left: Any, right: Any) -> bool:
    """Whether two nodes have one value. Each layer reshapes and casts its input for itself."""
    if left is right:
        return True
    if left.target != right.target or left.target not in (*RESHAPES, CAST):
        return False
    x, y = value_of(left), value_of(right)
    return (
        x.dtype == y.dtype and is_equal(x.shape, y.shape) and is_same(left.args[0], right.args[0])
    )


def _is_stored(node: Node) -> bool:
    """Whether nothing that reads the node could share a kernel with it."""
    readers = (each for each in node.users if each.op != "output")
    return all(_is_stored(x) if x.target in VIEWS else x.target in _OPAQUE for x in readers)


def _is_in_memory(node: Node) -> bool:
    """Whether the node is stored anyway, so that reading it costs Inductor no fusion."""
    if node.target in VIEWS:
        return _is_in_memory(node.args[0])
    return node.op == "placeholder" or node.target in _OPAQUE


def _is_mutation(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable)
