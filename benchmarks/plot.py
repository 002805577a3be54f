"""The picture of how long each launcher takes to recover."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def recoveries(seconds: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """`seconds` is by model, and then by launcher. A bar is the median, and a line the range."""
    names = list(dict.fromkeys(name for by_name in seconds.values() for name in by_name))
    names.sort(key=lambda name: not name.startswith("perdure"))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(seconds), sharey=True, squeeze=False)[0]
    for axes, (model, by_name) in zip(panels, seconds.items(), strict=True):
        for name, samples in by_name.items():
            row, median = names.index(name), statistics.median(samples)
            axes.barh(row, median, color="#2a7ab9" if name.startswith("perdure") else "#b4bac1")
            axes.plot([min(samples), max(samples)], [row, row], color="#333", linewidth=1)
            axes.annotate(f"{median:.2f}", (max(samples), row), (4, -3), textcoords="offset points")
        axes.set(
            title=model, xlabel="seconds from a kill to the next step", yticks=range(len(names)), yticklabels=names
        )
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
