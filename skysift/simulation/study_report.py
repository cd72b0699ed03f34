"""Computing the data of a finished study's report."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from skysift.formats.readers.parsing import load_json, translate_parse_errors
from skysift.report.charts import Curve
from skysift.report.study import LEARNING_CURVE_AXES, StudyReportData, build_study_page
from skysift.results import ReportResult, StudyResult, StudyRunResult
from skysift.simulation.config import UNLIMITED
from skysift.simulation.statistics import compute_interval, format_study_table, tabulate_runs
from skysift.simulation.study import RESULTS_FILE_NAME
from skysift_core.errors import StudyIncompleteError


def write_study_report(study_directory: Path, out: Path) -> ReportResult:
    """Write the report on the study in `study_directory` to the HTML file `out`.

    Raises:
        StudyIncompleteError: The directory has no results file.
        MalformedFileError: The results file cannot be parsed.
        OutputExistsError: `out` exists and is not a Skysift report.
    """
    results_path = study_directory / RESULTS_FILE_NAME
    if not results_path.exists():
        raise StudyIncompleteError(
            f"{study_directory} contains no finished study; run the study to completion first"
        )
    study = load_json(results_path)
    with translate_parse_errors(results_path, "top level"):
        page = build_study_page(_compute_report_data(study))
    return page.write(out)


def _compute_report_data(study: StudyResult) -> StudyReportData:
    runs = study["runs"]
    final_runs = _group_final_runs(runs)
    return StudyReportData(
        study=study,
        table=format_study_table(study),
        learning_curves={key: _compute_learning_curves(runs, key) for key in LEARNING_CURVE_AXES},
        precision_curves={
            strategy: _compute_precision_curve(seed_runs)
            for strategy, seed_runs in final_runs.items()
        },
        # "unlimited" labels every object, so it is shown only if it is the only strategy.
        labelled_fractions={
            strategy: _average_labelled_fractions(seed_runs)
            for strategy, seed_runs in final_runs.items()
            if strategy != UNLIMITED or len(final_runs) == 1
        },
    )


def _group_final_runs(runs: list[StudyRunResult]) -> dict[str, list[StudyRunResult]]:
    """Return each strategy's last run per seed. `runs` lists the rounds in ascending order."""
    last_runs = {(run["strategy"], run["seed"]): run for run in runs}
    runs_by_strategy = defaultdict(list)
    for run in last_runs.values():
        runs_by_strategy[run["strategy"]].append(run)
    return runs_by_strategy


def _compute_learning_curves(runs: list[StudyRunResult], x_key: str) -> dict[str, Curve]:
    """Return each strategy's AP50 against the mean over seeds of the runs' value for `x_key`."""
    ap50 = tabulate_runs(runs, "ap50")
    x_values = tabulate_runs(runs, x_key)
    curves = {
        strategy: _average_over_seeds(x_values[strategy].mean(axis=0), ap50[strategy])
        for strategy in ap50
        if strategy != UNLIMITED
    }
    if UNLIMITED in ap50:
        # Its cost would compress the other curves, so it is a horizontal line across their range.
        x = np.concatenate([curve.x for curve in curves.values()] or [x_values[UNLIMITED][0]])
        final_ap50 = ap50[UNLIMITED][:, [-1, -1]]
        curves[UNLIMITED] = _average_over_seeds(np.array([x.min(), x.max()]), final_ap50)
    return curves


def _compute_precision_curve(seed_runs: list[StudyRunResult]) -> Curve:
    """Return precision against recall, averaged over the classes and then over the seeds."""
    precisions = np.array(
        [np.mean(list(run["precision_by_recall"].values()), axis=0) for run in seed_runs]
    )
    return _average_over_seeds(np.linspace(0, 1, precisions.shape[1]), precisions)


def _average_labelled_fractions(seed_runs: list[StudyRunResult]) -> dict[str, float]:
    return {
        class_name: float(np.mean([run["found"][class_name] for run in seed_runs]))
        for class_name in seed_runs[0]["found"]
    }


def _average_over_seeds(x: np.ndarray, y_by_seed: np.ndarray) -> Curve:
    """Return the mean of `y_by_seed` [seed_count, point_count], with its confidence band."""
    mean, low, high = np.array([compute_interval(column) for column in y_by_seed.T], float).T
    return Curve(x, mean, confidence_band=(low, high))
