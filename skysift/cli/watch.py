"""The loop of `skysift train --watch`, which retrains whenever there are enough new labels."""

import logging
import time
from dataclasses import asdict
from typing import NoReturn

from prometheus_client import Counter, Gauge

from skysift.cli.messages import format_error
from skysift.client import Client
from skysift_core.errors import (
    ConflictError,
    ResourceExhaustedError,
    SkysiftError,
    UnavailableError,
)
from trainer.options import TrainingOptions

log = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 900
_TRANSIENT_ERRORS = UnavailableError, ResourceExhaustedError, ConflictError

_TRAINING_RUNS = Counter("skysift_trainer_fits", "Training runs, by outcome.", ["outcome"])
_NEW_LABELS = Gauge(
    "skysift_trainer_new_answers", "Picks and scenes labelled since the last version."
)


def watch_labels(
    client: Client, options: TrainingOptions, min_new: int, poll_seconds: float
) -> NoReturn:
    """Poll every `poll_seconds`, and train once `min_new` picks or scenes are newly labelled.

    After a failed training run, the next one starts when the count of new labels changes, or after
    `_RETRY_INTERVAL_SECONDS`. After a transient error, it starts at the next poll.
    """
    for outcome in ("served", "kept", "failed"):
        _TRAINING_RUNS.labels(outcome)  # Exports each series at 0, so that increases are visible.
    log.info("watching for %d newly labelled picks or scenes", min_new)
    failed_label_count = None
    retry_time = 0.0
    while True:
        try:
            label_count = client.count_new_labels(options.name or options.task)
            _NEW_LABELS.set(label_count)
            is_backing_off = label_count == failed_label_count and time.monotonic() <= retry_time
            if label_count >= min_new and not is_backing_off and not _try_training(client, options):
                failed_label_count = label_count
                retry_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
        except (SkysiftError, OSError) as error:
            log.warning("waiting: %s", format_error(error, "train"))
        time.sleep(poll_seconds)


def _try_training(client: Client, options: TrainingOptions) -> bool:
    """Train, and return whether a version was published. Only transient errors propagate."""
    try:
        result = client.train(**asdict(options))
    except _TRANSIENT_ERRORS:
        raise
    except Exception as error:
        _TRAINING_RUNS.labels("failed").inc()
        is_unexpected = not isinstance(error, SkysiftError)
        log.error("training failed: %s", format_error(error, "train"), exc_info=is_unexpected)
        return False
    _TRAINING_RUNS.labels("served" if result["served"] else "kept").inc()
    log.info("published %s:%d", result["model"], result["version"], extra={"fields": result})
    return True
