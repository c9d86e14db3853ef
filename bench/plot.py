"""Step memory against step time, one panel for each case."""

import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.rows import Row
from bench.tables import Results, ratios, with_figures

_STYLES = {  # label, colour, marker
    "eager": ("eager", "#333333", "s"),
    "checkpoint": ("checkpoint on every block", "#009e73", "^"),
    "compile": ("torch.compile, across budgets", "#e69f00", "D"),
    "reduce-overhead": ("torch.compile, reduce-overhead", "#d55e00", "P"),
    "memopt": ("memopt, across budgets", "#0072b2", "o"),
}
_COLUMNS = 4


def _panel(axes: Axes, case: str, rows: dict[str, Row]) -> None:
    eager = rows["eager"]
    for name, (label, colour, marker) in _STYLES.items():
        points = [ratios(row, eager) for key, row in rows.items() if key.partition("@")[0] == name]
        if points:
            memory, time = zip(*sorted(points))
            axes.plot(memory, time, color=colour, marker=marker, markersize=5, label=label)
    axes.axhline(1, color="#bbbbbb", linewidth=0.8, zorder=0)
    axes.set_title(f"{case.partition(':')[0]}, batch {eager['batch']}", fontsize=10)
    axes.set_xlim(0, max(1.08, axes.get_xlim()[1]))
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    columns = min(_COLUMNS, len(results))
    lines = math.ceil(len(results) / columns)
    figure = Figure(figsize=(max(7, 2.9 * columns), 2.4 * lines + 0.9), layout="constrained")
    legend = {}
    for number, (case, rows) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        _panel(axes, case, with_figures(rows))
        legend |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    card = next(iter(results.values()))["eager"]["card"]
    figure.supxlabel(f"step memory, as a ratio to eager's ({card})", fontsize=10)
    figure.supylabel("step time, as a ratio to eager's", fontsize=10)
    figure.legend(
        handles=list(legend.values()),
        loc="outside upper center",
        ncols=5,
        frameon=False,
        fontsize=9,
    )
    with rc_context({"svg.hashsalt": "memopt"}):  # so that equal rows give an equal file
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
