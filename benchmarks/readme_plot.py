"""The README's plot: how near a full search the first k picks come, on recorded H100 times.

python -m benchmarks.readme_plot
"""

from __future__ import annotations

import matplotlib as mpl
from matplotlib.figure import Figure

import tilecast
from benchmarks.tables import DATA

KS = range(1, 11)
LABELS = {"model": "tilecast", "analytical only": "its analytical model alone", "random": "random"}

if __name__ == "__main__":
    evaluation = tilecast.evaluate(DATA / "live_h100.csv.gz", "h100")
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilecast"})
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label in LABELS.items():
        axes.plot(KS, [evaluation.rankings[name].efficiency[k] for k in KS], ".-", label=label)
    axes.set(xlabel="candidates timed", ylabel="share of a full search's speed", xticks=KS)
    axes.set_title(f"{len(evaluation.problems)} GEMMs that training never saw, on an H100")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(DATA.parent / "docs" / "efficiency.svg", metadata={"Date": None})
