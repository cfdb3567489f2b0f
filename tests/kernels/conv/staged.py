"""What the tests of the families around a GEMM, and of those in libraries, share."""

from functools import cache

import numpy as np

from tilecast import Gemm, Selector
from tilecast.kernels.family import Buffers
from tilecast.kernels.tiling import Tiling


@cache
def _selector(hardware):
    return Selector(hardware, model="none")


def best_gemms_on(hardware):
    def best(gemm, count):
        return [each.candidate for each in _selector(hardware).find_top_solutions(gemm, count)]

    return best


def offered(family, problem, hardware):
    rows = family.space(problem, hardware, best_gemms_on(hardware))
    return [dict(zip(family.knobs, row, strict=True)) for row in rows]


def config_of(family, gemm, **knobs):
    defaults = {knob: values[0] for knob, values in family.gemms[gemm].knobs.items()}
    return dict.fromkeys(family.knobs, 0) | defaults | knobs | {"gemm": gemm}


def product(family, configs, problem, hardware):
    (passes,) = family.passes_of([tuple(each.values()) for each in configs], problem, hardware)
    made = passes[-1]
    return made._replace(tilings=[Tiling(*np.frombuffer(each, "f4")) for each in made.tilings])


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
