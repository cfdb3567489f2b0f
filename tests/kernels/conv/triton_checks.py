"""Checks that every Triton convolution family must pass."""

import importlib
import json
import pickle

import numpy as np

from tests.kernels.conv.geometries import conv_operands, interpreted
from tests.kernels.conv.staged import offered
from tests.operands import ERRORS
from tilecast import load_hardware
from tilecast.kernels.conv.problem import FORWARD

H100 = load_hardware("h100")
# One for each of sm_90, gfx90a, gfx942, gfx950, gfx1100 and gfx1201.
TARGETS = ("h100", "mi250x", "mi300x", "mi355x", "rx7900xtx", "rx9070xt")

_COMPILE = """
import json, pickle, sys
from pathlib import Path
from tilecast.bench.compile.binary_cache import BinaryCache
from tilecast.bench.compile.triton_compiler import TritonCompiler
found, cache = [], BinaryCache(Path(sys.argv[2]))
for kernel, hardware in pickle.loads(bytes.fromhex(sys.argv[1])):
    binary = TritonCompiler(hardware, cache).compile(kernel)
    found.append({"shared_bytes": binary.shared_bytes, "spills": binary.spills})
print(json.dumps(found))
"""


def configs(family, problem, hardware=H100):
    return offered(family, problem, hardware)


def operands(problem, bias):
    arrays, expected = conv_operands(problem)
    if bias and problem.direction == FORWARD:
        arrays["bias"] = np.linspace(1, 3, problem.k).astype(arrays["c"].dtype)
        shape = (-1, 1, 1) if problem.layout == "NCHW" else -1
        expected = expected + arrays["bias"].astype(float).reshape(shape)
    return arrays, expected


def assert_close(problem, got, expected, note):
    error = ERRORS[problem.dtype]
    np.testing.assert_allclose(
        got.astype(float), expected, error, error * problem.terms**0.5, err_msg=f"{problem} {note}"
    )


def assert_matches(family, config, problem, bias=False):
    assert family.why_not(config, problem, H100) is None
    arrays, expected = operands(problem, bias)
    kernel_takes_arguments_in_order(family.launches(config, problem, H100, "bias" in arrays))
    assert_close(problem, interpreted(family, config, problem, H100, arrays), expected, config)


def kernel_takes_arguments_in_order(launches):
    """The interpreter binds them by name, but a GPU binds them by place."""
    for kernel in (launch.kernel for launch in launches):
        module = importlib.import_module(f"tilecast.kernels.sources.{kernel.module}")
        names, constants = getattr(module, kernel.function).arg_names, dict(kernel.constants)
        assert [name for name in names if name not in constants] == [
            parameter.name for parameter in kernel.parameters
        ]


def compiled(python, tmp_path, jobs):
    """What each (kernel, hardware) uses. A process that interprets cannot compile."""
    arguments = (pickle.dumps(list(jobs)).hex(), tmp_path / "binaries")
    done = python("-c", _COMPILE, *arguments, TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
