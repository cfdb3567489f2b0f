"""The implicit GEMM: a tiled GEMM that gathers patches of the image as it loads them."""

from __future__ import annotations

import itertools
from operator import itemgetter
from types import MappingProxyType

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import (
    element,
    offset_refusal,
    scratch,
    sum_partials,
    tensor,
)
from tilecast.kernels.conv.choice import Choice
from tilecast.kernels.conv.family import (
    BestGemms,
    Configs,
    Offer,
    Product,
    Stream,
    TritonConvFamily,
)
from tilecast.kernels.conv.implicit_arguments import (
    convolve_arguments,
    correlate_arguments,
    operand_pointer,
    repack_launch,
)
from tilecast.kernels.conv.implicit_cost import (
    SHAPE,
    ImplicitConstants,
    amd_knobs,
    copying,
    shapes_of,
)
from tilecast.kernels.conv.implicit_plan import ImplicitPlan, plans_of
from tilecast.kernels.conv.implicit_space import MOST_SPLITS, is_thin, offered
from tilecast.kernels.conv.problem import BACKWARD_WEIGHTS, ROLES, Conv
from tilecast.kernels.family import Config
from tilecast.kernels.gemm.tiled_cost import KNOBS as GEMM_KNOBS
from tilecast.kernels.launch import Launch, launch_of
from tilecast.kernels.problem import MAX_ELEMENTS
from tilecast.kernels.tiling import (
    MAX_GRID_BLOCKS,
    MAX_WORKSPACE_BYTES,
    PARTIAL_SUM_BYTES,
    busy_splits,
    ceil_div,
    hardware_conditions,
    workspace_shortfall,
)

# Any number of splits is legal: all share one binary, and the best one just fills the device.
KNOBS = MappingProxyType(
    {name: GEMM_KNOBS[name] for name in SHAPE}
    | {"split_k": tuple(range(1, MOST_SPLITS + 1)), "repack": (0, 1)}
)
CONSTANTS = ImplicitConstants()


class ImplicitGemm(TritonConvFamily):
    """With the knob `repack`, operands that need narrow loads are first copied channels-last."""

    algorithm = "implicit_gemm"
    version = "c9e08801a3dc"
    knobs = KNOBS

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        if reason := super().refusal(problem, hardware) or offset_refusal(problem):
            return reason
        plan = plans_of(problem)[0]
        m, n, k = plan.sizes
        if plan.entries * max(m * k, n * k, m * n) > MAX_ELEMENTS:
            return "its patches would have over 2^40 elements"
        return None

    def offers(self, problem: Conv, hardware: Hardware, best_gemms: BestGemms) -> list[Offer]:
        in_place, repacked = plans_of(problem)
        copied = []
        if repacked.copies and not is_thin(in_place):
            copied = offered(repacked, shapes_of(self, repacked.loop, hardware, CONSTANTS), False)
        own = offered(in_place, shapes_of(self, in_place.loop, hardware, CONSTANTS), bool(copied))
        offers = _offers(own, in_place, in_place) if own else []
        return offers + _offers(copied, repacked, in_place) if copied else offers

    def described(self, configs: Configs, problem: Conv, hardware: Hardware) -> list[Offer]:
        plans, offers = plans_of(problem), []
        for repack, run in itertools.groupby(configs, itemgetter(-1)):
            plan, alike = plans[repack], list(run)
            shapes = shapes_of(self, plan.loop, hardware, CONSTANTS).of([e[:-2] for e in alike])
            choices = [shape[each[-2]] for shape, each in zip(shapes, alike, strict=True)]
            offers += _offers(choices, plan, plans[0])
        return offers

    def why_not(self, config: Config, problem: Conv, hardware: Hardware) -> str | None:
        if reason := self.refusal(problem, hardware):
            return reason
        plan, splits = plans_of(problem)[config["repack"]], config["split_k"]
        if config["repack"] and not plan.copies:
            return "repacking would widen none of its loads"
        steps = ceil_div(plan.sizes[2], config["block_k"])
        if (busy := busy_splits(steps, splits)) < splits:
            return f"the sum has work for only {busy} of its {splits} splits"
        if (tiles := plan.tiles(config["block_m"], config["block_n"])) > MAX_GRID_BLOCKS:
            return f"needs {tiles:,} blocks and a launch holds {MAX_GRID_BLOCKS:,}"
        shapes = shapes_of(self, plan.loop, hardware, CONSTANTS)
        (shape,) = shapes.of([tuple(config[name] for name in SHAPE)])
        reasons = [each.reason(0) for each in hardware_conditions(shape.tiling(splits), hardware)]
        needed_bytes = self.workspace_bytes(config, problem)
        reasons.append(workspace_shortfall(needed_bytes, MAX_WORKSPACE_BYTES))
        return "; ".join(filter(None, reasons)) or None

    def workspace_bytes(self, config: Config, problem: Conv) -> int:
        return int(plans_of(problem)[config["repack"]].workspace_bytes(config["split_k"]))

    def launches(
        self, config: Config, problem: Conv, hardware: Hardware, bias: bool = False
    ) -> list[Launch]:
        plan = plans_of(problem)[config["repack"]]
        p, splits = plan.problem, config["split_k"]
        c = scratch(plan.copied_bytes) if plan.has_reduction(splits) else tensor(p, "c")
        a, b = (operand_pointer(plan, name) for name in ROLES[p.direction][:2])
        if p.direction == BACKWARD_WEIGHTS:
            kernel = "correlate"
            arguments = {"x": a, "y": b, "c": c, **correlate_arguments(config, plan)}
        else:
            buffers = {"a": a, "b": b, "c": c, "bias": tensor(p, "bias") if bias else None}
            kernel, arguments = "convolve", {**buffers, **convolve_arguments(config, plan)}
        arguments |= {knob: config[knob] for knob in ("block_m", "block_n", "block_k")}
        grid = (int(plan.tiles(config["block_m"], config["block_n"])), splits)
        shape = (config["num_warps"], config["num_stages"], tuple(amd_knobs(hardware).items()))
        launches = [repack_launch(plan, name) for name in plan.copies]
        launches.append(launch_of(f"conv_implicit.{kernel}", grid, arguments, *shape))
        if plan.has_reduction(splits):
            padded = plan.channels * plan.loop.reorders
            launches.append(sum_partials(p, plan.partial_size, splits, plan.copied_bytes, padded))
        return launches


def _offers(choices: list[Choice], plan: ImplicitPlan, in_place: ImplicitPlan) -> list[Offer]:
    """The passes of a plan's choices. Both plans share the unpadded GEMM."""
    problem, gemm = plan.problem, in_place.gemm()
    image = problem.elements[ROLES[problem.direction][0]]
    if problem.direction == BACKWARD_WEIGHTS:
        a_distinct, b_distinct = 1.0, min(image / (gemm.batch * gemm.n * gemm.k), 1.0)
    else:
        a_distinct, b_distinct = min(image / (gemm.batch * gemm.m * gemm.k), 1.0), 1.0
    padding = plan.channels / in_place.channels
    product = Product(gemm, 1, False, True, a_distinct, b_distinct, padding)
    if not plan.copies:
        return [Offer(choices, (), product)]
    copies = [copying(plan, name, CONSTANTS) for name in plan.copies]
    if not plan.loop.reorders:
        return [Offer(choices, copies, product)]
    # With split-K, the GEMM's own model already counts the launch that reorders.
    moved = plan.partial_size * (PARTIAL_SUM_BYTES + element(problem).itemsize)
    return [
        Offer(list(run), copies if is_split else [*copies, Stream(moved, moved)], product)
        for is_split, run in itertools.groupby(choices, lambda each: each.candidate.values[-2] > 1)
    ]
