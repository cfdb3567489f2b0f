"""What the tests of the families around a GEMM, and of those in libraries, share."""

from functools import cache
from types import SimpleNamespace

import numpy as np

from tilecast import Gemm, Selector
from tilecast.kernels.conv.inner_configs import inner_choices
from tilecast.kernels.family import Buffers
from tilecast.kernels.tiling import Tiling


@cache
def _selector(hardware):
    return Selector(hardware, model="none")


def offered(family, problem, hardware):
    def best_gemms(family, gemm, count):
        best = [each.candidate for each in _selector(hardware).find_top_solutions(gemm, count)]
        return inner_choices(family, hardware, gemm.variant).around(best)

    offers = family.offers(problem, hardware, best_gemms)
    return [choice.candidate.config for each in offers for choice in each.choices]


def config_of(family, gemm, **knobs):
    defaults = {knob: values[0] for knob, values in family.gemms[gemm].knobs.items()}
    return dict.fromkeys(family.knobs, 0) | defaults | knobs | {"gemm": gemm}


def product(family, configs, problem, hardware):
    """The product that the configs share, with each one's tiling."""
    (offer,) = family.described([tuple(each.values()) for each in configs], problem, hardware)
    tilings = [Tiling(*np.frombuffer(each.tiling, "f4")) for each in offer.choices]
    return SimpleNamespace(**offer.product._asdict(), tilings=tilings)


def usual_tolerance(problem, factor=1.0):
    return Gemm(1, 1, problem.terms, problem.dtype).error_bound(factor)


def assert_right(problem, got, expected, factor=1.0):
    assert usual_tolerance(problem, factor).count_wrong(got, expected) == 0, str(problem)


def with_bias(problem, arrays, expected):
    bias = np.linspace(-1, 1, problem.k).astype(arrays["c"].dtype)
    spread = bias if problem.layout == "NHWC" else bias[:, None, None]
    return arrays | {"bias": bias}, expected + spread


def bound_to_tensors(family, problem, arrays, config=None):
    """The call of a family that uses PyTorch, on CPU tensors that share memory with `arrays`."""
    from tilecast.bench.arrays.tensors import bind_tensors

    workspace = np.full(family.workspace_bytes({}, problem), 0xFF, np.uint8)
    buffers = Buffers(**arrays, workspace=workspace)
    return bind_tensors(lambda tensors: family.bind(config or {}, problem, tensors), buffers)
