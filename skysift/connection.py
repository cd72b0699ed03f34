"""The channel to the selection service, and the calls that poll, paginate or reassemble."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import grpc
from google.longrunning import operations_pb2, operations_pb2_grpc

from skysift.message_conversion import to_pick_result, to_result
from skysift.results import BatchResult, PickResult, StatusResult
from skysift.workspace import Workspace
from skysift_core.errors import UnreadableSceneError
from skysift_core.rpc.channel import open_channel, translate_selection_errors
from skysift_core.rpc.messages import build_message
from skysift_core.rpc.security import ClientSecurity
from skysift_core.runtime.progress import ProgressCallback
from skysift_core.v1 import selection_pb2 as pb
from skysift_core.v1.selection_pb2_grpc import SelectionServiceStub

_SHORT_CALL_TIMEOUT_SECONDS = 60
_POLL_TIMEOUT = {"nanos": 250_000_000}


class Connection:
    """A channel that opens on the first call.

    Without a `server` address, that call starts the embedded services on `workspace` and
    `models_directory`.
    """

    def __init__(
        self,
        workspace: Workspace,
        server: str | None,
        models_directory: Path | None,
        security: ClientSecurity,
    ) -> None:
        self._workspace = workspace
        self._server = server
        self._models_directory = models_directory
        self._security = security
        self._exit_stack = ExitStack()

    def close(self) -> None:
        """Close the channel, and stop the embedded services if they run."""
        self._exit_stack.close()

    @cached_property
    def _channel(self) -> grpc.Channel:
        address = self._server
        if address is None:
            from skysift.embedded import run_embedded_services

            assert self._models_directory is not None
            address = self._exit_stack.enter_context(
                run_embedded_services(self._workspace, self._models_directory)
            )
        return self._exit_stack.enter_context(open_channel(address, self._security))

    @contextmanager
    def open_stub(self) -> Iterator[SelectionServiceStub]:
        """Yield a stub, and translate gRPC errors in the block to `SkysiftError`s."""
        with translate_selection_errors(self._server or "its private socket"):
            yield SelectionServiceStub(self._channel)

    def wait_for_operation(
        self, operation: operations_pb2.Operation, progress: ProgressCallback
    ) -> operations_pb2.Operation:
        """Poll a selection's `operation` until it is done, and return its final state."""
        with self.open_stub():
            stub = operations_pb2_grpc.OperationsStub(self._channel)
            while not operation.done:
                operation = stub.WaitOperation(
                    operations_pb2.WaitOperationRequest(name=operation.name, timeout=_POLL_TIMEOUT)
                )
                metadata = pb.SelectProgress.FromString(operation.metadata.value)
                progress(metadata.stage, metadata.done, metadata.total)
        return operation

    def get_status(self, since_revision: int = 0) -> StatusResult:
        """Return the status, in which `new_answers` counts the labels after `since_revision`."""
        request = pb.GetStatusRequest(since_revision=since_revision)
        with self.open_stub() as stub:
            return to_result(StatusResult, stub.GetStatus(request, _SHORT_CALL_TIMEOUT_SECONDS))

    def get_first_scene(self) -> pb.Scene | None:
        """Return the first registered scene, or None if there is none."""
        with self.open_stub() as stub:
            page = stub.ListScenes(pb.ListScenesRequest(page_size=1), _SHORT_CALL_TIMEOUT_SECONDS)
        return next(iter(page.scenes), None)

    def iter_scenes(self, batch_id: str = "") -> Iterator[pb.Scene]:
        """Yield all scenes, or those on which the batch `batch_id` has picks."""
        request = pb.ListScenesRequest(batch=batch_id)
        with self.open_stub() as stub:
            while True:
                page = stub.ListScenes(request)
                yield from page.scenes
                if not page.next_page_token:
                    return
                request.page_token = page.next_page_token

    def get_batch(self, batch_id: str) -> BatchResult:
        """Return a batch with all its picks. An empty `batch_id` means the latest batch."""
        request = pb.GetBatchRequest(id=batch_id)
        picks: list[PickResult] = []
        with self.open_stub() as stub:
            while True:
                page = stub.GetBatch(request)
                picks.extend(map(to_pick_result, page.picks))
                if not page.next_page_token:
                    break
                request.id = page.batch.id  # The latest batch can change between pages.
                request.page_token = page.next_page_token
        batch = to_result(BatchResult, page.batch)
        batch["picks"] = picks
        return batch

    def iter_chips(
        self, batch_id: str, pick_ids: Sequence[str], bands: Sequence[int]
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the id and the PNG image of each pick in `pick_ids`, or of all if it is empty.

        Raises:
            UnreadableSceneError: Some chips cannot be rendered. The others are yielded first.
        """
        request = build_message(pb.StreamChipsRequest, batch=batch_id, picks=pick_ids, bands=bands)
        png = b""
        error_messages = []
        with self.open_stub() as stub:
            for response in stub.StreamChips(request):
                png += response.png
                if response.error:
                    error_messages.append(response.error)
                elif response.last_part:
                    yield response.pick, png
                    png = b""
        if error_messages:
            raise UnreadableSceneError(
                f"{len(error_messages)} pick(s) have no chip: {error_messages[0]}"
            )
