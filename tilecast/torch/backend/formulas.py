"""Reads the elementwise operators that follow products in a graph, and names their function.

By this stage an activation has been decomposed, in ways that differ between releases of PyTorch
and between models. So the operators are read into a formula, which is compared in a normal form.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)  # noqa: SLF001
CAST = torch.ops.prims.convert_element_type.default
PRODUCTS = (aten.mm.default, aten.addmm.default)
# No activation takes more operators, and the limit keeps the search short.
_MOST_NODES = 32


def _logistic(x: Any) -> Any:
    return 1 / (1 + sympy.exp(-x))


_RELU = sympy.Function("relu")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: lambda x, y: x + y,
    aten.mul.Tensor: lambda x, y: x * y,
    aten.div.Tensor: lambda x, y: x / y,
    aten.neg.default: lambda x: -x,
    aten.exp.default: sympy.exp,
    aten.erf.default: sympy.erf,
    aten.tanh.default: sympy.tanh,
    aten.sigmoid.default: _logistic,
    aten.relu.default: _RELU,
    aten.pow.Tensor_Scalar: lambda x, y: x**y,
}


class Sums(NamedTuple):
    """A product with its bias, or one half of its columns."""

    product: Node
    bias: Node | None
    half: int | None = None


class Formula(NamedTuple):
    """A node as an activation of one `Sums`, or as swiglu of a gate's and another."""

    # None if the node is just the sums.
    activation: str | None
    sums: tuple[Sums, ...]
    # The nodes that compute it, from the products on.
    nodes: frozenset[Node]
    # The node's shape as a reshape's argument, or None if it is a matrix like the product.
    sizes: list[Any] | None


def formula_of(node: Node) -> Formula | None:
    reader = _Reader(value_of(node).dtype)
    if (expression := reader.read(node)) is None:
        return None
    found, (x, y) = list(reader.symbols), sympy.symbols("x y")
    for sums in (found, found[::-1])[: len(found)] if len(found) <= 2 else ():
        names = {reader.symbols[each]: name for each, name in zip(sums, (x, y), strict=False)}
        if (form := sympy.expand(expression.xreplace(names))) in _known():
            if (len(sums) == 2) != (_known()[form] == "swiglu"):
                return None
            return Formula(_known()[form], tuple(sums), frozenset(reader.nodes), reader.sizes)
    return None


def value_of(node: Any) -> Any:
    """Returns a node's fake tensor or size, or None for an argument that is no node."""
    return node.meta.get("val") if isinstance(node, Node) else None


def as_seen(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a tensor with no data and the sizes' hints, or None if a size depends on data."""
    sizes, strides = (
        [x if type(x) is int else x.node.hint for x in each]
        for each in (tensor.shape, tensor.stride())
    )
    if None in sizes + strides:
        return None
    return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device="meta")


def is_equal(left: Any, right: Any) -> bool:
    """Whether two sizes or shapes are equal for every input. It adds no guard."""
    return bool(statically_known_true(sym_eq(left, right)))


def is_bias(node: Any, product: Node) -> bool:
    given, result = value_of(node), value_of(product)
    is_vector = isinstance(given, torch.Tensor) and is_equal(given.shape, result.shape[-1:])
    return is_vector and (given.dtype, given.device) == (result.dtype, result.device)


class _Reader:
    """Walks back from a node of type `dtype` to the products. It gives None for anything else."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.symbols: dict[Sums, sympy.Symbol] = {}
        self.nodes: set[Node] = set()
        self.sizes: list[Any] | None = None
        self._expressions: dict[Node, Any] = {}

    def read(self, node: Any) -> Any:
        if type(node) in (int, float):
            return _number(node) if math.isfinite(node) else None
        if not isinstance(value_of(node), torch.Tensor) or len(self.nodes) > _MOST_NODES:
            return None
        if node not in self._expressions:
            self._expressions[node] = self._expression(node)
        return self._expressions[node]

    def _expression(self, node: Node) -> Any:
        if sums := self._sums(node):
            return self.symbols.setdefault(sums, sympy.Dummy())
        # A cast to a narrower type would be part of the function.
        if node.kwargs or value_of(node).dtype not in (self._dtype, torch.float32):
            return None
        self.nodes.add(node)
        if node.target == CAST or self._is_reshape(node):
            return self.read(node.args[0])
        given = [each for each in map(value_of, node.args) if isinstance(each, torch.Tensor)]
        if node.target not in _FUNCTIONS or not all(
            is_equal(each.shape, value_of(node).shape) for each in given
        ):
            return None
        if node.target == aten.pow.Tensor_Scalar and node.args[1] not in (2, 3):
            return None
        if node.target == aten.div.Tensor and type(node.args[1]) in (int, float) and node.args[1]:
            # Rounded, the inverse of a constant is not the constant of the inverse.
            operands, function = [node.args[0], 1 / node.args[1]], _FUNCTIONS[aten.mul.Tensor]
        else:
            operands, function = node.args, _FUNCTIONS[node.target]
        read = [self.read(each) for each in operands]
        return None if any(each is None for each in read) else function(*read)

    def _sums(self, node: Any) -> Sums | None:
        """Returns the sums that the node is, through reshapes, an added bias and a halving."""
        value, found = value_of(node), None
        if not isinstance(value, torch.Tensor) or value.dtype != self._dtype or node.kwargs:
            return None
        sizes = self.sizes
        if node.target == aten.mm.default:
            found = Sums(node, None)
        elif node.target == aten.addmm.default and is_bias(node.args[0], node):
            found = Sums(node, node.args[0])
        elif self._is_reshape(node):
            found = self._sums(node.args[0])
        elif node.target == aten.add.Tensor:
            found = self._biased(*node.args) or self._biased(*node.args[::-1])
        elif halved := _halved(node):
            whole, half, between = halved
            if (found := self._sums(whole)) and found.half is not None:
                return None
            found = found and found._replace(half=half)
            self.nodes.update(between)
        if found:
            self.nodes.add(node)
        else:
            self.sizes = sizes
        return found

    def _biased(self, node: Any, bias: Any) -> Sums | None:
        # Only a vector can be a bias, and asking that first keeps a long chain of sums short.
        if not (isinstance(value_of(bias), torch.Tensor) and value_of(bias).dim() == 1):
            return None
        sums = self._sums(node)
        is_bare = sums and sums.bias is None and sums.half is None
        return (
            sums._replace(bias=bias) if sums and is_bare and is_bias(bias, sums.product) else None
        )

    def _is_reshape(self, node: Node) -> bool:
        """Whether it is a reshape that keeps the columns. The first that is met gives `sizes`."""
        if node.target not in RESHAPES:
            return False
        if keeps := is_equal(value_of(node).shape[-1:], value_of(node.args[0]).shape[-1:]):
            self.sizes = self.sizes or list(node.args[1])
        return keeps


def _halved(node: Node) -> tuple[Node, int, tuple[Node, ...]] | None:
    """If the node is a half of another's columns: that one, which half, and any node between."""
    source: Any = node.args[0] if node.args else None
    between: tuple[Node, ...]
    splits = (aten.split.Tensor, aten.split_with_sizes.default)
    if node.target is getitem and source.target in splits and len(value_of(source)) == 2:
        whole, half, between = source.args[0], node.args[1], (source,)
    elif node.target == aten.slice.Tensor and len(node.args) == 4:
        whole, half, between = source, int(node.args[2] not in (0, None)), ()
    else:
        return None
    *rows, columns = value_of(whole).shape
    if type(columns) is not int or columns % 2:
        return None
    if node.target == aten.slice.Tensor and half and node.args[2] != columns // 2:
        return None
    is_half = is_equal(tuple(value_of(node).shape), (*rows, columns // 2))
    return (whole, half, between) if is_half else None


def _number(value: float) -> sympy.Rational:
    """Rounds to the digits of fp32, since models write the same constant to different lengths."""
    return sympy.Rational(f"{value:.7g}")


@cache
def _known() -> dict[Any, str | None]:
    x, y = sympy.symbols("x y")
    inner = _number(math.sqrt(2 / math.pi)) * (x + _number(0.044715) * x**3)
    forms = {
        None: x,
        "relu": _RELU(x),
        "gelu": x / 2 * (1 + sympy.erf(_number(math.sqrt(0.5)) * x)),
        "gelu_tanh": x / 2 * (1 + sympy.tanh(inner)),
        "silu": x * _logistic(x),
        "swiglu": x * _logistic(x) * y,
    }
    return {sympy.expand(form): name for name, form in forms.items()}
