"""Plots the mean learning curves of a study as an SVG file."""

import argparse
import json
from pathlib import Path
from urllib.request import urlopen

from skysift.report.charts import Chart, open_axes
from skysift.simulation.config import UNLIMITED
from skysift.simulation.statistics import tabulate_runs
from skysift.simulation.study import RESULTS_FILE_NAME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study_directory", type=Path)
    parser.add_argument("output_path", type=Path)
    options = parser.parse_args()
    study = json.loads((options.study_directory / RESULTS_FILE_NAME).read_bytes())
    costs = tabulate_runs(study["runs"], "cost")
    chart = Chart("")
    with open_axes(chart, f"{study['unit']} spent", "mean test AP50") as axes:
        for strategy, ap50 in tabulate_runs(study["runs"], "ap50").items():
            if strategy == UNLIMITED:
                axes.axhline(ap50[:, -1].mean(), color="grey", linestyle=":", label=strategy)
            else:
                axes.plot(costs[strategy].mean(0), ap50.mean(0), marker="o", label=strategy)
    with urlopen(chart.data_url) as svg:
        options.output_path.write_bytes(svg.read())


if __name__ == "__main__":
    main()
