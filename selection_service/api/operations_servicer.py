"""The google.longrunning.Operations servicer, for selections."""

from typing import override

import grpc
from google.longrunning import operations_pb2 as pb
from google.longrunning import operations_pb2_grpc
from google.protobuf.empty_pb2 import Empty

from selection_service.ledger.batches import Batch
from selection_service.operations import OperationManager, Progress
from skysift_core.enums import BatchState
from skysift_core.rpc.status import pack_status
from skysift_core.v1 import selection_pb2

_NAME_PREFIX = "operations/"
_MAX_WAIT_SECONDS = 10


def build_operation_message(batch: Batch) -> pb.Operation:
    """Return the operation of `batch`, with its progress and any result or error."""
    operation = pb.Operation(
        name=_NAME_PREFIX + batch.id, done=batch.state in (BatchState.FINISHED, BatchState.FAILED)
    )
    stage, done, total = batch.progress or Progress()
    operation.metadata.Pack(selection_pb2.SelectProgress(stage=stage, done=done, total=total))
    outcome = batch.outcome or {}
    if batch.state == BatchState.FINISHED:
        operation.response.Pack(selection_pb2.Batch(**outcome))
    elif batch.state == BatchState.FAILED:
        # A ledger written by an earlier release has no reason; the client then uses the code.
        reason = outcome.get("reason", "")
        operation.error.CopyFrom(pack_status(outcome["code"], outcome["message"], reason))
    return operation


class OperationsServicer(operations_pb2_grpc.OperationsServicer):  # type: ignore[misc]
    """Gets, waits for and cancels operations. Listing and deletion are unimplemented."""

    def __init__(self, operations: OperationManager) -> None:
        self._operations = operations

    @override
    def GetOperation(
        self, request: pb.GetOperationRequest, context: grpc.ServicerContext
    ) -> pb.Operation:
        batch_id = request.name.removeprefix(_NAME_PREFIX)
        return build_operation_message(self._operations.poll_selection(batch_id))

    @override
    def WaitOperation(
        self, request: pb.WaitOperationRequest, context: grpc.ServicerContext
    ) -> pb.Operation:
        batch_id = request.name.removeprefix(_NAME_PREFIX)
        timeout_seconds = request.timeout.ToNanoseconds() / 1e9
        if not 0 < timeout_seconds < _MAX_WAIT_SECONDS:
            timeout_seconds = _MAX_WAIT_SECONDS
        return build_operation_message(self._operations.poll_selection(batch_id, timeout_seconds))

    @override
    def CancelOperation(
        self, request: pb.CancelOperationRequest, context: grpc.ServicerContext
    ) -> Empty:
        self._operations.cancel_selection(request.name.removeprefix(_NAME_PREFIX))
        return Empty()
