"""Finds products of one input, such as attention's queries, keys and values, to run together."""

from __future__ import annotations

from collections.abc import Sequence
from operator import getitem
from typing import Any

from torch.fx import Graph, Node, map_arg

from tilecast.torch.backend.formulas import CAST, value_of
from tilecast.torch.backend.operator import SIBLING_PRODUCTS
from tilecast.torch.backend.sites import VIEWS, Site, is_same, places_of, regions_of


def sibling_groups(graph: Graph, sites: Sequence[Site]) -> list[list[Site]]:
    """Groups bare sites, which come in the graph's order. All of a group can run at its first."""
    places, regions = places_of(graph), regions_of(graph)

    def is_ready(node: Node, first: Node) -> bool:
        if places[node] < places[first]:
            return True
        is_movable = node.target in (*VIEWS, CAST) and regions[node] == regions[first]
        return is_movable and all(is_ready(each, first) for each in node.all_input_nodes)

    def may_join(site: Site, first: Node) -> bool:
        given = filter(None, (site.end.args[-1], site.bias))
        return (
            regions[site.end] == regions[first]
            and is_same(site.end.args[-2], first.args[-2])
            and all(is_ready(each, first) for each in given)
        )

    groups: list[list[Site]] = []
    for site in sites:
        if group := next((each for each in groups if may_join(site, each[0].end)), None):
            group.append(site)
        else:
            groups.append([site])
    return [each for each in groups if len(each) > 1]


def join(graph: Graph, calls: Sequence[Node]) -> None:
    """Replaces a group's calls of the fused product by one call, where the first one stood."""
    first, places = calls[0], places_of(graph)

    def bring_forward(node: Node) -> None:
        if places[node] > places[first]:
            map_arg(node.args, bring_forward)
            first.prepend(node)
            places[node] = places[first]

    weights, biases = ([each.args[at] for each in calls] for at in (1, 2))
    map_arg((weights, biases), bring_forward)
    with graph.inserting_before(first):
        arguments: Any = (first.args[0], weights, biases)
        joined = graph.call_function(SIBLING_PRODUCTS, arguments)
        joined.meta = first.meta | {"val": [value_of(each) for each in calls]}
        for place, call in enumerate(calls):
            result = graph.call_function(getitem, (joined, place))
            call.replace_all_uses_with(result, propagate_meta=True)
    for call in calls:
        graph.erase_node(call)
