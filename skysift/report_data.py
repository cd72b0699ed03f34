"""Collecting the data of a workspace's report from the selection service."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from skysift.connection import Connection
from skysift.report.workspace import (
    MAX_THUMBNAILS,
    BatchReportData,
    ModelReportData,
    WorkspaceReportData,
)
from skysift.results import BatchResult, EvaluateResult, ModelVersionResult
from skysift_core.errors import (
    BatchNotFoundError,
    FailedPreconditionError,
    SkysiftError,
    UnreadableSceneError,
)
from skysift_core.v1 import selection_pb2 as pb


def collect_report_data(
    connection: Connection,
    batch_id: str,
    list_versions: Callable[[], list[ModelVersionResult]],
    evaluate_model: Callable[[], EvaluateResult],
) -> WorkspaceReportData:
    """Collect what the report shows. A section that is unavailable is replaced by a note.

    Args:
        connection: The workspace's selection service.
        batch_id: The batch to show, or "" for the latest.
        list_versions: Returns all model versions. Called only if a model is served.
        evaluate_model: Returns the model's test metrics. Called only if a model is served.
    """
    data = WorkspaceReportData(connection.get_status())
    try:
        batch = connection.get_batch(batch_id)
    except BatchNotFoundError:
        if batch_id:
            raise
        data.notes.append("there is no batch yet; select one to see its picks here")
    else:
        data.batch = _collect_batch_data(connection, batch, data.notes)
    if data.status["models"]:
        try:
            data.model = ModelReportData(list_versions(), evaluate_model())
        except FailedPreconditionError as error:
            data.notes.append(f"the model is not evaluated: {error}")
    return data


def _collect_batch_data(
    connection: Connection, batch: BatchResult, notes: list[str]
) -> BatchReportData:
    data = BatchReportData(batch)
    pick_ids = [pick["id"] for pick in batch["picks"][:MAX_THUMBNAILS]]
    request = pb.ExplainBatchRequest(batch=batch["id"], maps=len(pick_ids))
    try:
        with connection.open_stub() as stub:
            header, *map_responses = stub.ExplainBatch(request)
    except SkysiftError as error:
        notes.append(f"the uncertainty maps and embeddings are unavailable: {error}")
    else:
        data.uncertainty_maps = {
            response.pick: np.frombuffer(response.uncertainty, "<f4").reshape(-1, response.width)
            for response in map_responses
        }
        data.projected_tiles = {
            group.kind: np.array([(point.x, point.y) for point in group.points]).reshape(-1, 2)
            for group in header.tiles
        }
    # The error is raised after the last readable chip, so those chips are kept.
    with suppress(UnreadableSceneError):
        for pick_id, png in connection.iter_chips(batch["id"], pick_ids, bands=()):
            data.add_chip(pick_id, png)
    return data
