"""Installs tilecast as a user would, from a wheel and from a git URL, and runs the main job.

python -m benchmarks.fresh_install

It installs the committed HEAD. It exits with an error if anything is not as promised.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
INSPECT = """
import json, importlib.metadata as metadata, tilecast.predictor._core
assert tilecast.Selector("h100").model.id != "analytical", "the shipped model is missing"
tops = {file.parts[0] for file in metadata.files("tilecast")}
print(json.dumps(sorted(top for top in tops if top != ".." and not top.endswith(".dist-info"))))
"""


def run(folder: Path, *command: object) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    private = {"TILECAST_STORE": f"{folder}/store", "TILECAST_CACHE": f"{folder}/cache"}
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=folder, env=inherited | private, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def try_install(folder: Path, how: str) -> None:
    run(folder, sys.executable, "-m", "venv", "venv")
    programs = folder / "venv" / "bin"
    source = f"git+{CHECKOUT.as_uri()}"
    if how == "wheel":
        # By way of a source distribution, which shows that it holds every file too.
        run(folder, "git", "clone", CHECKOUT, "clone")
        run(folder, sys.executable, "-m", "venv", "builder")
        run(folder, folder / "builder/bin/pip", "install", "build")
        run(folder, folder / "builder/bin/python", "-m", "build", "--outdir", "dist", "clone")
        (source,) = (folder / "dist").glob("*.whl")
    run(folder, programs / "pip", "install", source)

    installed = json.loads(run(folder, programs / "python", "-c", INSPECT))
    print(f"from a {how}: site-packages gains {installed}, with the C core and the shipped model")
    if installed != ["tilecast"]:
        sys.exit("only tilecast may be installed")
    for expected in ("measured", "stored"):
        start = time.perf_counter()
        command = programs / "tilecast", "tune", "512x512x512", "--device", "cpu", "--json"
        result = json.loads(run(folder, *command))
        winner, seconds = result["winner"], time.perf_counter() - start
        print(
            f"  {result['source']} in {seconds:.2f} s: {winner['id']}, {winner['time_us']:.0f} us"
        )
        if result["source"] != expected:
            sys.exit(f"the answer should have been {expected}")


if __name__ == "__main__":
    for each in ("wheel", "git URL"):
        with tempfile.TemporaryDirectory() as temporary:
            try_install(Path(temporary), each)
