"""Matplotlib charts, rendered to SVG data URLs."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # Class and scene names may contain "$".
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_FIGURE_INCHES = (5.6, 3.8)
_MAX_LEGEND_ENTRIES = 12
_MAX_CATEGORIES = 30
_MAX_TICK_LABEL_LENGTH = 30


@dataclass
class Chart:
    """A titled figure. `open_axes` sets its `data_url`."""

    title: str
    caption: str = ""
    data_url: str = ""


class Curve(NamedTuple):
    """A metric between 0 and 1 as a function of `x`. All arrays are [point_count]."""

    x: np.ndarray
    y: np.ndarray
    confidence_band: tuple[np.ndarray, np.ndarray] | None = None
    """The lower and upper bounds of `y`, which are NaN where they are undefined."""


def to_data_url(content: bytes, media_type: str) -> str:
    """Encode `content` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@contextmanager
def open_axes(chart: Chart, x_label: str = "", y_label: str = "") -> Iterator[Axes]:
    """Yield empty axes, and render them to `chart.data_url` when the block exits."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure(_FIGURE_INCHES, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        yield axes
        _, legend_labels = axes.get_legend_handles_labels()
        if 0 < len(legend_labels) <= _MAX_LEGEND_ENTRIES:
            axes.legend(fontsize="small")
        figure.savefig(svg, format="svg")
    chart.data_url = to_data_url(svg.getvalue(), "image/svg+xml")


def plot_learning_curves(
    chart: Chart, x_label: str, y_label: str, curves: Mapping[str, Curve]
) -> Chart:
    """Draw each named curve with a marker at every point, and return `chart`."""
    with open_axes(chart, x_label, y_label) as axes:
        _draw_curves(axes, curves, marker="o")
    return chart


def plot_precision_recall(chart: Chart, curves: Mapping[str, Curve]) -> Chart:
    """Draw each named curve of precision against recall, and return `chart`."""
    with open_axes(chart, "recall", "precision") as axes:
        _draw_curves(axes, curves, marker="")
        axes.set_ylim(0, 1.02)
    return chart


def _draw_curves(axes: Axes, curves: Mapping[str, Curve], marker: str) -> None:
    for name, curve in curves.items():
        [line] = axes.plot(curve.x, curve.y, marker=marker, label=name)
        if curve.confidence_band is not None:
            low, high = np.clip(curve.confidence_band, 0, 1)
            axes.fill_between(curve.x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def plot_bars(chart: Chart, x_label: str, series: Mapping[str, Mapping[str, float]]) -> Chart:
    """Draw grouped horizontal bars, and return `chart`.

    `series` maps each legend label to a value per category. All have the same categories.
    """
    categories = list(next(iter(series.values())))
    if len(categories) > _MAX_CATEGORIES:
        chart.caption += f" The first and last of {len(categories)} classes."
        categories = categories[: _MAX_CATEGORIES // 2] + categories[-_MAX_CATEGORIES // 2 :]
    group_height = 0.8
    bar_height = group_height / len(series)
    with open_axes(chart, x_label) as axes:
        for index, (label, values) in enumerate(series.items()):
            centres = np.arange(len(categories)) + (index + 0.5) * bar_height - group_height / 2
            lengths = [values[category] for category in categories]
            axes.barh(centres, lengths, bar_height, label=label)
        tick_labels = [category[:_MAX_TICK_LABEL_LENGTH] for category in categories]
        axes.set_yticks(range(len(categories)), tick_labels, fontsize="small")
        # List from the top, and reserve four rows so that a single bar does not fill the figure.
        axes.set_ylim(max(4, len(categories)) - 0.5, -0.5)
    return chart
