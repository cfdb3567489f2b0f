"""An evaluation as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import numpy as np

from tilecast.hardware_models.errors import UnavailableError
from tilecast.learning import scorecard
from tilecast.predictor.evaluation import KS, MODEL, RANDOM, Evaluation

try:
    from matplotlib.figure import Figure
except ImportError:
    raise UnavailableError(
        "the report's plots need matplotlib, which is not installed; "
        "install tilecast with its report extra"
    ) from None

_INCHES, _DOTS_PER_INCH = (5.6, 4.2), 160
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums;
        display: block; overflow-x: auto; }
th, td { padding: .25rem .75rem; text-align: right; border-bottom: 1px solid #d8dee4; }
th:first-child, td:first-child { text-align: left; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); }
figure { margin: 1rem .5rem; } img { width: 100%; } figcaption, .note { color: #57606a; }
"""
Draw = Callable[[Any, Evaluation], None]


def report_html(evaluation: Evaluation, tables: Sequence[str]) -> str:
    title = escape(f"tilecast evaluation: {', '.join(tables)}")
    plots: list[tuple[Draw, str]] = [
        (_efficiency, "Efficiency against k. Random is drawn as far as it is in range."),
        (_times, "Predicted against measured time, for each problem's first 8 picks."),
        (_error_plane, "The median time error of those picks, over the shape plane."),
        (_efficiency_plane, "Efficiency at 1, over the shape plane."),
    ]
    figures = "".join(_figure(evaluation, draw, caption) for draw, caption in plots)
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{title}</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style></head>
<body><h1>{title}</h1><p>{escape(scorecard.heading(evaluation))}</p>
{_table(scorecard.ranking_rows(evaluation))}<p class="note">{escape(scorecard.LEGEND)}</p>
<div class="plots">{figures}</div>
{_table(scorecard.worst_rows(evaluation))}</body></html>
"""
    return _printable(page)


def _printable(text: str) -> str:
    """A table in another encoding may have left undecodable bytes in a name."""
    return text.encode(errors="replace").decode()


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _figure(evaluation: Evaluation, draw: Draw, caption: str) -> str:
    figure, image = Figure(_INCHES, layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    draw(axes, evaluation)
    figure.savefig(image, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    return (
        f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'
    )


def _efficiency(axes: Any, evaluation: Evaluation) -> None:
    rankings = evaluation.rankings
    for name, ranking in rankings.items():
        style = {"linewidth": 2.5, "zorder": 3} if name == MODEL else {"linewidth": 1.2}
        axes.plot(KS, list(ranking.efficiency.values()), ".-", label=name, **style)
    least = min(each.efficiency[1] for name, each in rankings.items() if name != RANDOM)
    axes.set(xlabel="k: candidates timed", ylabel="efficiency", xticks=[1, 3, 5, 8, 12, 16])
    axes.set_ylim(min(least, rankings[RANDOM].efficiency[KS[-1]]) - 0.02, 1.004)
    axes.legend(loc="lower right")


def _times(axes: Any, evaluation: Evaluation) -> None:
    if picks := [pick for problem in evaluation.problems for pick in problem.outcome.picks]:
        predicted, measured, _ = np.array(picks).T
        span = [min(predicted.min(), measured.min()), max(predicted.max(), measured.max())]
        axes.scatter(measured, predicted, s=8, alpha=0.4, linewidths=0)
        axes.loglog(span, span, color="black", linewidth=0.6)
    axes.set(xlabel="measured (µs)", ylabel="predicted (µs)")


def _error_plane(axes: Any, evaluation: Evaluation) -> None:
    errors = [
        np.median([100 * (pick.predicted_us / pick.measured_us - 1) for pick in picks] or [0])
        for picks in (problem.outcome.picks for problem in evaluation.problems)
    ]
    limit = max(float(np.quantile(np.abs(errors), 0.98)), 1.0)
    scale = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    _plane(axes, evaluation, errors, "predicted over measured (%)", scale)


def _efficiency_plane(axes: Any, evaluation: Evaluation) -> None:
    scores = [problem.outcome.efficiencies[0] for problem in evaluation.problems]
    scale = {"cmap": "magma", "vmin": min(*scores, 0.95), "vmax": 1}
    _plane(axes, evaluation, scores, "efficiency at 1", scale)


def _plane(
    axes: Any, evaluation: Evaluation, values: Sequence[Any], label: str, scale: dict[str, Any]
) -> None:
    """Over the two sizes that take the most values. The worst problems are drawn on top."""
    sizes = [problem.sizes for problem in evaluation.problems]
    names = [name for name in sizes[0] if all(name in each for each in sizes)]
    varied = sorted(names, key=lambda name: -len({each[name] for each in sizes}))[:2]
    chosen = names[:2] if names == ["M", "N", "K"] else [name for name in names if name in varied]
    columns = [(name, [each[name] for each in sizes]) for name in chosen]
    columns += [("problem", list(range(len(sizes))))] * 2
    for axis, (name, column) in zip("xy", columns, strict=False):
        getattr(axes, f"set_{axis}label")(_printable(name), parse_math=False)
        getattr(axes, f"set_{axis}scale")("log" if min(column) > 0 else "linear")
    x, y = (column[::-1] for _, column in columns[:2])
    dots = axes.scatter(x, y, c=values[::-1], s=26, edgecolors="#888", linewidths=0.4, **scale)
    axes.figure.colorbar(dots, label=label)
