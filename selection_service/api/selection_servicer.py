"""The skysift.v1.SelectionService servicer. `selection.proto` documents each RPC."""

from collections.abc import Iterator
from pathlib import Path
from typing import override

from google.longrunning import operations_pb2
from grpc import ServicerContext

from selection_service.api import requests, responses
from selection_service.api.detections import select_from_detection_stream
from selection_service.api.operations_servicer import build_operation_message
from selection_service.labels.pick_import import import_labels
from selection_service.ledger.batches import get_finished_batch
from selection_service.ledger.database import Connection, IdempotencyKey, Ledger, ResponseFields
from selection_service.ledger.picks import release_picks
from selection_service.operations import OperationManager
from selection_service.scenes.imagery_roots import ImageryRoots
from selection_service.scenes.registration import add_scenes
from selection_service.scenes.relocation import relocate_scenes
from selection_service.scoring.inference_client import InferenceClient
from selection_service.selection.stateless_features import select_from_features
from skysift_core.v1 import selection_pb2 as pb
from skysift_core.v1 import selection_pb2_grpc


class SelectionServicer(selection_pb2_grpc.SelectionServiceServicer):
    """Converts each request, calls the service's logic, and converts the result.

    `api.predictions` is imported on first use, because it loads scipy, which slows the start.
    """

    def __init__(
        self,
        ledger: Ledger,
        imagery_roots: ImageryRoots,
        operations: OperationManager,
        inference: InferenceClient,
        cache_directory: Path,
    ) -> None:
        self._ledger = ledger
        self._imagery_roots = imagery_roots
        self._operations = operations
        self._inference = inference
        self._cache_directory = cache_directory

    @override
    def AddScenes(
        self, stream: Iterator[pb.AddScenesRequest], context: ServicerContext
    ) -> pb.AddScenesResponse:
        command, key = requests.parse_add_scenes_stream(stream)
        return pb.AddScenesResponse(**add_scenes(self._ledger, self._imagery_roots, command, key))

    @override
    def ListScenes(
        self, request: pb.ListScenesRequest, context: ServicerContext
    ) -> pb.ListScenesResponse:
        return responses.build_scene_page(request, self._ledger)

    @override
    def RelocateScenes(
        self, request: pb.RelocateScenesRequest, context: ServicerContext
    ) -> pb.RelocateScenesResponse:
        fields = relocate_scenes(
            self._ledger, self._imagery_roots, request.old_folder, request.new_folder
        )
        return pb.RelocateScenesResponse(**fields)

    @override
    def Select(
        self, request: pb.SelectRequest, context: ServicerContext
    ) -> operations_pb2.Operation:
        options = requests.parse_select_request(request)
        batch = self._operations.start_selection(request.request_id, options)
        return build_operation_message(batch)

    @override
    def GetBatch(
        self, request: pb.GetBatchRequest, context: ServicerContext
    ) -> pb.GetBatchResponse:
        return responses.build_batch_page(request, self._ledger)

    @override
    def ReleaseBatch(
        self, request: pb.ReleaseBatchRequest, context: ServicerContext
    ) -> pb.ReleaseBatchResponse:
        def release_batch(connection: Connection) -> ResponseFields:
            batch = get_finished_batch(connection, request.id)
            return {"released": release_picks(connection, batch.id)}

        key = IdempotencyKey(request.request_id, f"release {request.id}")
        return pb.ReleaseBatchResponse(**self._ledger.write_once(key, release_batch))

    @override
    def StreamChips(
        self, request: pb.StreamChipsRequest, context: ServicerContext
    ) -> Iterator[pb.StreamChipsResponse]:
        return responses.stream_chips(request, self._ledger)

    @override
    def StreamPrefills(
        self, request: pb.StreamPrefillsRequest, context: ServicerContext
    ) -> Iterator[pb.StreamPrefillsResponse]:
        from selection_service.api.predictions import stream_prefills

        return stream_prefills(request, self._ledger, self._inference)

    @override
    def ExplainBatch(
        self, request: pb.ExplainBatchRequest, context: ServicerContext
    ) -> Iterator[pb.ExplainBatchResponse]:
        from selection_service.api.predictions import stream_diagnostics

        return stream_diagnostics(request, self._ledger, self._inference, self._cache_directory)

    @override
    def StreamPredictions(
        self, request: pb.StreamPredictionsRequest, context: ServicerContext
    ) -> Iterator[pb.StreamPredictionsResponse]:
        from selection_service.api.predictions import stream_predictions

        return stream_predictions(request, self._ledger, self._imagery_roots, self._inference)

    @override
    def SubmitLabels(
        self, stream: Iterator[pb.SubmitLabelsRequest], context: ServicerContext
    ) -> pb.SubmitLabelsResponse:
        command, key = requests.parse_submit_labels_stream(stream)
        fields = self._ledger.write_once(key, lambda connection: import_labels(connection, command))
        return pb.SubmitLabelsResponse(**fields)

    @override
    def StreamSnapshot(
        self, request: pb.StreamSnapshotRequest, context: ServicerContext
    ) -> Iterator[pb.StreamSnapshotResponse]:
        return responses.stream_snapshot(request, self._ledger)

    @override
    def GetStatus(
        self, request: pb.GetStatusRequest, context: ServicerContext
    ) -> pb.GetStatusResponse:
        return responses.build_status_response(request, self._ledger, self._inference)

    @override
    def SelectFromFeatures(
        self, stream: Iterator[pb.SelectFromFeaturesRequest], context: ServicerContext
    ) -> pb.SelectFromFeaturesResponse:
        request = requests.parse_feature_stream(stream)
        strategy, result = select_from_features(
            request.budget,
            request.strategy,
            request.seed,
            request.embeddings,
            request.uncertainties,
            request.labelled_embeddings,
        )
        return pb.SelectFromFeaturesResponse(
            rows=result.rows.tolist(),
            scores=result.scores.tolist(),
            strategy=strategy,
            notes=result.notes,
        )

    @override
    def SelectFromDetections(
        self, stream: Iterator[pb.SelectFromDetectionsRequest], context: ServicerContext
    ) -> pb.SelectFromDetectionsResponse:
        return select_from_detection_stream(stream)
