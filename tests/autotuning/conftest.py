import importlib.util

import pytest

from tests.conftest import NO_GPU

# These modules define kernels as they are imported.
if not all(map(importlib.util.find_spec, ("torch", "triton"))):
    collect_ignore = [f"test_{name}.py" for name in ("arguments", "decorator", "gpu", "learning")]


@pytest.fixture
def device():
    return "cpu" if NO_GPU else "cuda"
