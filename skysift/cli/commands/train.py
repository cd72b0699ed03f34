"""The `train` command."""

import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from skysift.cli.options import (
    DEFAULT_CONNECTION_OPTIONS,
    DEFAULT_MONITORING_OPTIONS,
    ConnectionOptions,
    JsonFlag,
    MonitoringOptions,
    TaskOption,
)
from skysift.cli.output import CommandOutput, format_count
from skysift.cli.session import open_client
from skysift_core.enums import Task
from skysift_core.errors import (
    require_range,
)
from skysift_core.runtime.allocator import reuse_large_buffers
from skysift_core.runtime.progress import ignore_progress
from trainer.options import TRAINING_CHOICES, TrainingOptions

if TYPE_CHECKING:
    from skysift.client import Client
    from skysift.results import TrainResult, TrainSkippedResult

_DEFAULT_WATCH_MIN_NEW = 20


def run(
    *,
    task: TaskOption = Task.SEGMENT,
    name: Annotated[
        str | None, Parameter(metavar="NAME", help="The model's name. Default: the task.")
    ] = None,
    backbone: Annotated[
        str | None,
        Parameter(
            metavar="NAME",
            choices=TRAINING_CHOICES["backbone"],
            help="The encoder: by default the served version's, or the best for the device.",
        ),
    ] = None,
    recipe: Annotated[
        str,
        Parameter(
            metavar="NAME",
            choices=TRAINING_CHOICES["recipe"],
            help="The hyperparameters: Skysift's own, or those of Imbert et al. (segment) "
            "or Laielli et al. (detect).",
        ),
    ] = "default",
    max_minutes: Annotated[
        float | None, Parameter(metavar="M", help="The time limit of the whole command.")
    ] = None,
    max_steps: Annotated[
        int | None, Parameter(metavar="N", help="The limit on optimizer steps.")
    ] = None,
    seed: Annotated[int, Parameter(metavar="N", help="The random seed.")] = 0,
    from_scratch: Annotated[
        bool, Parameter(help="Start from the pretrained encoder, not from the served version.")
    ] = False,
    dmal: Annotated[
        bool, Parameter(help="Train a detector on unlabelled tiles too, by D-MAL.")
    ] = False,
    min_new: Annotated[
        int | None,
        Parameter(
            metavar="N",
            help="Train only if this many picks or scenes are newly labelled. "
            f"Default with --watch: {_DEFAULT_WATCH_MIN_NEW}.",
        ),
    ] = None,
    watch: Annotated[
        bool, Parameter(help="Keep running, and retrain whenever --min-new is reached.")
    ] = False,
    poll_seconds: Annotated[
        float, Parameter(metavar="S", help="The polling interval of --watch.")
    ] = 30,
    as_json: JsonFlag = False,
    monitoring: MonitoringOptions = DEFAULT_MONITORING_OPTIONS,
    connection: ConnectionOptions = DEFAULT_CONNECTION_OPTIONS,
) -> CommandOutput:
    """Train once, or with `watch` until SIGTERM or SIGINT. Both signals keep the checkpoint."""
    require_range("--poll-seconds", poll_seconds, 0.1, 10**6)
    if min_new is not None:
        require_range("--min-new", min_new, 1, 10**9)
    options = TrainingOptions(
        task=task,
        name=name,
        backbone=backbone,
        recipe=recipe,
        max_minutes=max_minutes,
        max_steps=max_steps,
        seed=seed,
        from_scratch=from_scratch,
        dmal=dmal,
    )
    reuse_large_buffers()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_client(connection) as client:
        if watch:
            _start_monitoring(monitoring, allow_remote=connection.security.insecure)
            _watch_until_interrupted(
                client, options, min_new or _DEFAULT_WATCH_MIN_NEW, poll_seconds
            )
            return _build_skipped_output("stopped watching", as_json)
        if min_new and (label_count := client.count_new_labels(name or task)) < min_new:
            note = f"only {label_count} pick(s) or scene(s) are newly labelled"
            return _build_skipped_output(note, as_json)
        result = client.train(**asdict(options))
    return CommandOutput(result, _format_result(result), as_json)


def _start_monitoring(monitoring: MonitoringOptions, *, allow_remote: bool) -> None:
    from skysift.cli.metrics_server import start_metrics_server
    from skysift_core.runtime.logging_config import start_logging

    start_logging("trainer", monitoring.log_level)
    if monitoring.metrics:
        start_metrics_server(monitoring.metrics, allow_remote=allow_remote)


def _watch_until_interrupted(
    client: Client, options: TrainingOptions, min_new: int, poll_seconds: float
) -> None:
    from skysift.cli.watch import watch_labels

    client.progress = ignore_progress
    with suppress(KeyboardInterrupt):
        watch_labels(client, options, min_new, poll_seconds)


def _build_skipped_output(note: str, as_json: bool) -> CommandOutput:
    result: TrainSkippedResult = {"trained": False, "notes": [note]}
    return CommandOutput(result, ["No new version."], as_json)


def _format_result(result: TrainResult) -> Iterator[str]:
    reference = f"{result['model']}:{result['version']}"
    objects = format_count(result["objects"], "object")
    tiles = format_count(result["tiles"], "tile")
    duration = f"{result['steps']} steps, {result['seconds']:.0f} s"
    yield f"Trained {reference} on {objects} in {tiles}: {duration}."
    if not result["served"]:
        yield f"It is not served. To serve it anyway, run `skysift models promote {reference}`."
