"""The commands, one module each. A module is imported only when its command runs.

A module defines `run`, whose signature declares the command's arguments and which returns a
`CommandOutput`. It may define `HELP_SECTIONS` for its help page. It imports heavy modules inside
`run`, so that the help stays fast.
"""

from typing import NamedTuple


class Command(NamedTuple):
    """The name of a command's module in this package, and its one-line description."""

    module: str
    summary: str


COMMANDS = {
    "add": Command("add", "Register scenes, optionally with their labels."),
    "train": Command("train", "Train on all labels, and publish a model version."),
    "select": Command("select", "Select the next batch to label."),
    "import": Command("import_labels", "Import the labels of a batch."),
    "export": Command("export", "Write all labels as COCO or as a GeoPackage."),
    "predict": Command("predict", "Write a model's predictions on whole scenes."),
    "relocate": Command("relocate", "Update the paths of scenes that were moved."),
    "evaluate": Command("evaluate", "Score a model version on the test scenes."),
    "simulate": Command("simulate", "Compare strategies on fully labelled scenes."),
    "report": Command("report", "Write an HTML report on a workspace or a study."),
    "status": Command("status", "Count the scenes, picks, labels and models."),
    "models": Command("models", "List, promote, roll back or import model versions."),
    "release": Command("release", "Return a batch's unlabelled picks to the pool."),
    "backup": Command("backup", "Copy the ledger and the models, also while serving."),
    "prune": Command("prune", "Remove old model versions and unused cached scores."),
    "serve": Command("serve", "Run one service until it is stopped."),
    "demo": Command("demo", "Run two rounds on synthetic scenes."),
}
