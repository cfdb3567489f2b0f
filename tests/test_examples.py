import re

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_the_examples_run(python, example):
    done = python("-m", f"examples.{example.stem}")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_readmes_python_runs(python):
    # The others are single lines, for the user's own programs.
    program, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    done = python("-c", program)
    assert (done.returncode, done.stderr) == (0, "")
