"""The convolution of last resort on a GPU."""

from __future__ import annotations

from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.conv.addressing import element, pair, tensor
from tilecast.kernels.conv.family import Stream, TritonConvFamily
from tilecast.kernels.conv.problem import FORWARD, Conv
from tilecast.kernels.family import Config
from tilecast.kernels.launch import Arguments, Launch, launch_of, number
from tilecast.kernels.tiling import Row, ceil_div, grid_shortfall

_BLOCK, _BLOCK_TERMS, _WARPS = 32, 32, 8
# Nearly all of it is 64-bit index arithmetic.
_FLOPS_PER_TERM = 200


class Naive(TritonConvFamily):
    algorithm = "naive"
    version = "6127982e8710"
    last_resort = True

    def refusal(self, problem: Conv, hardware: Hardware) -> str | None:
        if reason := grid_shortfall(_blocks(problem), _WARPS, hardware):
            return reason
        return super().refusal(problem, hardware)

    def streams(self, config: Row, problem: Conv, hardware: Hardware) -> list[Stream]:
        itemsize, blocks = element(problem).itemsize, _blocks(problem)
        steps = ceil_div(problem.terms, _BLOCK_TERMS)
        terms = float(blocks * _BLOCK * steps * _BLOCK_TERMS)
        moved = sum(problem.elements.values()) * itemsize
        loaded, flops = 2 * terms * itemsize, terms * _FLOPS_PER_TERM
        return [Stream(moved, loaded, flops, blocks, itemsize, steps)]

    def launches(
        self, config: Config, problem: Conv, hardware: Hardware, bias: bool = False
    ) -> list[Launch]:
        p, written = problem, problem.roles[2]
        counts = {"size": p.elements[written], "terms": p.terms, "groups": p.groups}
        counts |= {"channels": p.c // p.groups, "filters": p.k // p.groups}
        arguments: Arguments = {
            **{name: tensor(p, name) for name in "abc"},
            "bias": tensor(p, "bias") if bias and p.direction == FORWARD else None,
            **{name: number(count, "i64") for name, count in counts.items()},
            **pair("x", p.size, "i64"),
            **pair("y", p.out_size, "i64"),
            **pair("taps", p.filter, "i64"),
            **pair("stride", p.stride, "i64"),
            **pair("pad", p.padding, "i64"),
            **pair("gap", p.dilation, "i64"),
            "written": written,
            "last": p.layout == "NHWC",
            "block": _BLOCK,
            "block_terms": _BLOCK_TERMS,
        }
        return [launch_of("conv_naive.naive_conv", (_blocks(p), 1), arguments, _WARPS)]


def _blocks(problem: Conv) -> int:
    return int(ceil_div(problem.elements[problem.roles[2]], _BLOCK))
