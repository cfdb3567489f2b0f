"""Rewrites a graph before Inductor compiles it.

It has rotary tables stored and patch embeddings made into products. It then sends products to our
operator, where that is expected to gain.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from functools import cache

import torch
from torch.fx import Graph, Node

from tilecast.hardware_models.errors import describe_error, warn
from tilecast.kernels.gemm.problem import Gemm
from tilecast.torch.backend.formulas import as_seen, aten, value_of
from tilecast.torch.backend.operator import FUSED_PRODUCT, MOST_SIBLING_ROWS, problem_of
from tilecast.torch.backend.patches import as_product, patch_product
from tilecast.torch.backend.rotary import store_tables
from tilecast.torch.backend.siblings import join, sibling_groups
from tilecast.torch.backend.sites import Site, bare_site, fused_sites, node_maker, places_of
from tilecast.torch.planner import expected_gain, may_take_over, predicted_us
from tilecast.torch.stock import is_served

# Our operator takes more of the host's time than Inductor's call of PyTorch's. Outside a CUDA
# graph, that is hidden only if the GPU has about this much work for each product.
_LEAST_UNCAPTURED_US = 100


def rewrite(graph: Graph, is_captured: bool) -> None:
    """`is_captured` says whether Inductor will run the graph as a CUDA graph."""
    try:
        store_tables(graph)
        for node in list(graph.nodes):
            if (problem := patch_product(node)) and _is_known_gpu(problem, value_of(node).device):
                as_product(graph, node, problem)
        sites, groups = _worthwhile(graph, is_captured)
    # The graph is whole at each step, so the user's compile survives whatever went wrong.
    except Exception as error:
        warn(f"a graph's products are left to Inductor: {describe_error(error)}")
        return
    # The last site goes first, since a later one holds on to the end of an earlier one.
    places = places_of(graph)
    calls = {}
    for site in sorted(sites, key=lambda site: places[site.end], reverse=True):
        # The result's shape would not do: a weight's gradient sums over a varying count of tokens.
        factors = map(value_of, site.products[0].args[-2:])
        is_static = all(type(size) is int for each in factors for size in each.shape)
        calls[site.end] = _replace(graph, site, waits=is_captured or is_static)
        for node in sorted(site.nodes, key=places.__getitem__, reverse=True):
            graph.erase_node(node)
    for group in groups:
        join(graph, [calls[site.end] for site in group])


def _worthwhile(graph: Graph, is_captured: bool) -> tuple[list[Site], list[list[Site]]]:
    """The sites to replace, and the groups of them that run side by side."""
    gain, times_us, is_known_gpu = cache(expected_gain), cache(predicted_us), cache(_is_known_gpu)

    def bare_saving_us(problem: Gemm, place: torch.device) -> float:
        """What the best kernel saves on the products of a fused problem, without their tail."""
        count = 2 if problem.is_paired else 1
        bare = replace(problem, n=problem.n // count, epilogue=("bias",) * problem.has_bias)
        pytorch_us, best_us = times_us(bare, place)
        return count * (pytorch_us - best_us) if best_us < pytorch_us else 0.0

    def gains_by_fusing(problem: Gemm, place: torch.device) -> bool:
        if gain(problem, place) <= 1:
            return False
        saving_us = (gain(problem, place) - 1) * times_us(problem, place)[1]
        return saving_us >= bare_saving_us(problem, place)

    def gains_beside_siblings(problem: Gemm, place: torch.device) -> bool:
        if not is_captured or problem.m > MOST_SIBLING_ROWS:
            return False
        return gain(problem, place) == math.inf or is_known_gpu(problem, place)

    sites = [s for s in fused_sites(graph) if (job := _job(s)) and gains_by_fusing(*job)]
    fused = {node for site in sites for node in site.nodes}
    bare = [(s, job) for s in filter(None, map(bare_site, graph.nodes)) if (job := _job(s))]
    if bare and not is_captured:
        lengths = [times_us(*job)[0] for _, job in bare]
        mean = statistics.fmean(lengths)
        bare = [
            x for x, us in zip(bare, lengths, strict=True) if min(us, mean) >= _LEAST_UNCAPTURED_US
        ]
    bare = [(site, job) for site, job in bare if site.end not in fused]
    groups = sibling_groups(graph, [site for site, job in bare if gains_beside_siblings(*job)])
    grouped = {site.end for group in groups for site in group}
    return sites + [site for site, job in bare if site.end in grouped or gain(*job) > 1], groups


def _is_known_gpu(problem: Gemm, place: torch.device) -> bool:
    """Whether a rewrite that no model prices may be made here.

    Each rests on times from the kind of GPU whose library has a model.
    """
    return may_take_over(place) and math.isfinite(predicted_us(problem, place)[0])


def _job(site: Site) -> tuple[Gemm, torch.device] | None:
    """Returns the site's problem at the sizes that Dynamo saw, and its device."""
    a, b = map(value_of, site.products[0].args[-2:])
    if not is_served(a, b, None):
        return None
    seen_a, seen_b = as_seen(a), as_seen(b)
    if seen_a is None or seen_b is None:
        return None
    problem = problem_of(seen_a, seen_b.t(), site.epilogue, a.device)
    return (problem, a.device) if problem else None


def _replace(graph: Graph, site: Site, waits: bool) -> Node:
    source = site.products[0]
    call = node_maker(graph, source)
    with graph.inserting_before(site.end):
        weight, *up = (call(aten.permute.default, each.args[-1], [1, 0]) for each in site.products)
        operands = (source.args[-2], weight, site.bias, up[0] if up else site.residual)
        result = product = call(FUSED_PRODUCT, *operands, ",".join(site.epilogue), waits)
        if site.sizes:
            result = call(aten.reshape.default, result, site.sizes)
    site.end.replace_all_uses_with(result)
    return product
