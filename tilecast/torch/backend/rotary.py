"""Has Inductor store the tables of a rotary embedding, where it would compute them for each head.

Inductor copies an elementwise formula into every kernel that reads it. Sines and cosines are slow
enough that the kernels which rotate queries and keys then wait for arithmetic, and not for memory.
"""

from __future__ import annotations

from functools import cache

import torch
from torch._inductor import test_operators  # noqa: F401 - It defines the operator below.
from torch.fx import Graph, Node

from tilecast.torch.backend.formulas import CAST, as_seen, aten, value_of
from tilecast.torch.backend.sites import VIEWS, is_row_major, node_maker

# Inductor's only operator that means no more than "keep this in memory".
STORE = torch.ops._inductor_test.realize.default  # noqa: SLF001
# These rearrange or convert entries, and Inductor copies a formula through them.
_MOVES = (*VIEWS, CAST, aten.unsqueeze.default, aten.cat.default)
# A table takes a kernel of its own, so each entry must be read at least this often.
_LEAST_READS = 8


def store_tables(graph: Graph) -> None:
    tables = list(filter(_is_storable_table, graph.nodes))
    reads = _reads(graph) if tables else {}
    for table in tables:
        if reads[table] >= _LEAST_READS:
            readers = list(table.users)
            with graph.inserting_after(table):
                stored = node_maker(graph, table)(STORE, table)
            for reader in readers:
                reader.replace_input_with(table, stored)


def _is_storable_table(node: Node) -> bool:
    """Whether it is a sine or cosine that no reader could tell from a stored copy.

    Inductor computes in fp32, so a narrower type would add a rounding. It stores by rows, and the
    branches of a `cond` are compiled for the strides that were traced.
    """
    if node.target not in (aten.sin.default, aten.cos.default):
        return False
    return value_of(node).dtype == torch.float32 and is_row_major(value_of(node))


def _reads(graph: Graph) -> dict[Node, float]:
    """For each node, the most times that a formula which includes it would compute one entry."""
    reads, elements = dict.fromkeys(graph.nodes, 1.0), cache(_elements)
    for reader in reversed(graph.nodes):
        is_elementwise = torch.Tag.pointwise in getattr(reader.target, "tags", ())
        broadcasts = is_elementwise or reader.target == aten.expand.default
        # Any other operator, such as a product, reads its inputs from memory.
        if not broadcasts and reader.target not in _MOVES:
            continue
        for node in reader.all_input_nodes:
            growth = elements(reader) / elements(node) if broadcasts and elements(node) else 1
            reads[node] = max(reads[node], growth * reads[reader])
    return reads


def _elements(node: Node) -> int:
    """At the sizes that Dynamo saw. It is 0 if they depend on data."""
    value = value_of(node)
    seen = as_seen(value) if isinstance(value, torch.Tensor) else None
    return 0 if seen is None else seen.numel()
