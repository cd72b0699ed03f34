"""The report on a study."""

from dataclasses import dataclass

from skysift.report.charts import (
    Chart,
    Curve,
    plot_bars,
    plot_learning_curves,
    plot_precision_recall,
)
from skysift.report.page import Page
from skysift.results import StudyResult

LEARNING_CURVE_AXES = {
    "tiles": "tiles labelled",
    "objects": "objects labelled",
    "area": "fraction of the area reviewed",
}
"""The axis label for each key of `StudyRunResult` that has a learning curve."""

_BAND_CAPTION = "The mean over seeds, with its 95% confidence interval."


@dataclass
class StudyReportData:
    """A study with its statistics. Curves and fractions are means over the seeds."""

    study: StudyResult
    table: list[list[str]]
    """The header, then one row per strategy."""
    learning_curves: dict[str, dict[str, Curve]]
    """For each key of `LEARNING_CURVE_AXES`, each strategy's test AP50."""
    precision_curves: dict[str, Curve]
    """Each strategy's precision against recall after its last round."""
    labelled_fractions: dict[str, dict[str, float]]
    """For each strategy, the labelled fraction of each class after its last round."""


def build_study_page(data: StudyReportData) -> Page:
    """Build the page with the results table and the charts."""
    config = data.study["design"]
    summary = {name: str(config[name]) for name in ("task", "start", "rounds", "seeds")}
    summary["budget per round"] = f"{config['budget']:,} {data.study['unit']}"
    charts = [
        plot_learning_curves(
            Chart(f"Learning curve by {key}", _BAND_CAPTION),
            axis_label,
            "test AP50",
            data.learning_curves[key],
        )
        for key, axis_label in LEARNING_CURVE_AXES.items()
    ]
    charts += [
        plot_precision_recall(
            Chart("Precision and recall", f"After the last round. {_BAND_CAPTION}"),
            data.precision_curves,
        ),
        plot_bars(
            Chart("Labelled objects per class", "After the last round."),
            "fraction labelled",
            data.labelled_fractions,
        ),
    ]
    return Page("Skysift study", summary, charts, data.table, notes=data.study["notes"])
