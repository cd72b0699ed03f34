"""The KServe v2 RPCs, implemented on tritonclient's generated stubs."""

import importlib.metadata
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import grpc
import numpy as np
from tritonclient.grpc import model_config_pb2 as config_pb
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from inference_service.batching import Batcher
from inference_service.decoding import decode_request, get_shared_memory_slice
from inference_service.model_registry import ModelRegistry
from inference_service.shared_memory import SharedMemoryRegistry
from skysift_core.errors import InvalidTensorError, SkysiftError
from skysift_core.models.manifest import REPOSITORY_EXTENSION, Manifest
from skysift_core.models.tensor_contract import (
    INTEGER_OUTPUTS,
    MAX_BATCH_SIZE,
    TensorName,
    get_missing_capability,
    get_output_shapes,
)
from skysift_core.rpc.status import build_status

_PLATFORM = "skysift"
_MAX_PENDING_STREAM_REQUESTS = 16

type _Context = grpc.ServicerContext
type _PendingResponse = Callable[[], pb.ModelInferResponse]
"""Blocks until a queued request completes, and returns its response or raises its error."""


class _TensorSpec(NamedTuple):
    name: TensorName
    datatype: str
    tile_shape: list[int]
    """The shape without the batch dimension, with -1 for a variable dimension."""


class InferenceServicer(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    """Serves the models of a registry to any KServe v2 gRPC client."""

    def __init__(
        self, registry: ModelRegistry, batcher: Batcher, shared_memory: SharedMemoryRegistry
    ) -> None:
        self._registry = registry
        self._batcher = batcher
        self._shared_memory = shared_memory

    def ServerLive(self, request: pb.ServerLiveRequest, context: _Context) -> pb.ServerLiveResponse:
        """Report that the server is live."""
        return pb.ServerLiveResponse(live=True)

    def ServerReady(
        self, request: pb.ServerReadyRequest, context: _Context
    ) -> pb.ServerReadyResponse:
        """Report that the server is ready. It always is, because models load on demand."""
        return pb.ServerReadyResponse(ready=True)

    def ModelReady(self, request: pb.ModelReadyRequest, context: _Context) -> pb.ModelReadyResponse:
        """Load the model if necessary, and report whether that succeeded."""
        try:
            self._registry.get_runner(self._registry.resolve_model(request.name, request.version))
        except SkysiftError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: _Context
    ) -> pb.ServerMetadataResponse:
        """Return the server's version and extensions, one of which names the repository."""
        repository_extension = f"{REPOSITORY_EXTENSION}{self._registry.repository.root}"
        extensions = ["model_repository", "model_configuration", "parameters", repository_extension]
        if self._shared_memory.key_prefix is not None:
            extensions.append("system_shared_memory")
        return pb.ServerMetadataResponse(
            name=_PLATFORM, version=importlib.metadata.version("skysift"), extensions=extensions
        )

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: _Context
    ) -> pb.RepositoryIndexResponse:
        """List all versions of all models. The reason of a served version is "served"."""
        response = pb.RepositoryIndexResponse()
        for name in self._registry.list_names():
            served_version = self._registry.get_served_version(name)
            for version in self._registry.list_versions(name):
                reason = "served" if version == served_version else "loads on demand"
                response.models.add(name=name, version=str(version), state="READY", reason=reason)
        return response

    def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: _Context
    ) -> pb.ModelMetadataResponse:
        """Return a model's versions, its inputs, and the outputs that it can compute."""
        model = self._registry.resolve_model(request.name, request.version)
        versions = map(str, self._registry.list_versions(model.name))
        response = pb.ModelMetadataResponse(name=model.name, versions=versions, platform=_PLATFORM)
        for name, datatype, tile_shape in _get_input_specs(model.manifest):
            response.inputs.add(name=name, datatype=datatype, shape=[-1, *tile_shape])
        for name, datatype, tile_shape in _get_output_specs(model.manifest):
            response.outputs.add(name=name, datatype=datatype, shape=[-1, *tile_shape])
        return response

    def ModelConfig(
        self, request: pb.ModelConfigRequest, context: _Context
    ) -> pb.ModelConfigResponse:
        """Return a Triton model configuration whose parameters include the manifest."""
        model = self._registry.resolve_model(request.name, request.version)
        config = config_pb.ModelConfig(
            name=model.name, platform=_PLATFORM, max_batch_size=MAX_BATCH_SIZE, dynamic_batching={}
        )
        for name, datatype, tile_shape in _get_input_specs(model.manifest):
            config.input.add(
                name=name,
                data_type=f"TYPE_{datatype}",
                dims=tile_shape,
                optional=name != TensorName.IMAGE,
            )
        for name, datatype, tile_shape in _get_output_specs(model.manifest):
            config.output.add(name=name, data_type=f"TYPE_{datatype}", dims=tile_shape)
        config.parameters["version"].string_value = str(model.version)
        config.parameters["content_hash"].string_value = model.manifest.content_hash
        config.parameters["manifest"].string_value = model.manifest.to_json()
        return pb.ModelConfigResponse(config=config)

    def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, context: _Context
    ) -> pb.SystemSharedMemoryRegisterResponse:
        """Register a shared-memory region for inputs and outputs."""
        self._shared_memory.register_region(
            request.name, request.key, request.offset, request.byte_size
        )
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, context: _Context
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        """Unregister the named region, or all regions if the name is empty."""
        self._shared_memory.unregister_region(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, context: _Context
    ) -> pb.SystemSharedMemoryStatusResponse:
        """Describe the named region, or all regions if the name is empty."""
        if request.name:
            regions = {request.name: self._shared_memory.get_region(request.name)}
        else:
            regions = dict(self._shared_memory.regions_by_name)
        return pb.SystemSharedMemoryStatusResponse(
            regions={
                name: {
                    "name": name,
                    "key": region.key,
                    "offset": region.offset,
                    "byte_size": region.size_bytes,
                }
                for name, region in regions.items()
            }
        )

    def ModelInfer(self, request: pb.ModelInferRequest, context: _Context) -> pb.ModelInferResponse:
        """Run a model on the tiles of one request."""
        wait_for_response = self._submit_request(request, context)
        return wait_for_response()

    def ModelStreamInfer(
        self, requests: Iterator[pb.ModelInferRequest], context: _Context
    ) -> Iterator[pb.ModelStreamInferResponse]:
        """Yield a response or an error message for each request, in order.

        A thread reads ahead, so that the requests of one stream can share batches.
        """
        pending: queue.SimpleQueue[tuple[str, _PendingResponse] | None] = queue.SimpleQueue()
        pending_slots = threading.Semaphore(_MAX_PENDING_STREAM_REQUESTS)
        context.add_callback(pending_slots.release)  # Unblock the reader when the call ends.

        def read_requests() -> None:
            try:
                for request in requests:
                    pending_slots.acquire()
                    try:
                        pending.put((request.id, self._submit_request(request, context)))
                    except Exception as error:
                        pending.put((request.id, partial(_raise_error, error)))
            except grpc.RpcError:
                pass  # The client disconnected.
            finally:
                pending.put(None)

        threading.Thread(target=read_requests, daemon=True).start()
        for request_id, wait_for_response in iter(pending.get, None):
            try:
                yield pb.ModelStreamInferResponse(infer_response=wait_for_response())
            except Exception as error:
                yield pb.ModelStreamInferResponse(
                    error_message=build_status(error).message, infer_response={"id": request_id}
                )
            pending_slots.release()

    def _submit_request(self, request: pb.ModelInferRequest, context: _Context) -> _PendingResponse:
        model = self._registry.resolve_model(request.model_name, request.model_version)
        decoded_request = decode_request(request, model.manifest, self._shared_memory)
        output_slices = {
            output.name: get_shared_memory_slice(output, self._shared_memory)
            for output in request.outputs
        }
        future = self._batcher.submit_request(
            self._registry.get_runner(model), decoded_request, context.is_active
        )
        response = pb.ModelInferResponse(
            model_name=model.name, model_version=str(model.version), id=request.id
        )

        def wait_for_response() -> pb.ModelInferResponse:
            for name, values in future.result().items():
                datatype = np_to_triton_dtype(values.dtype)
                response.outputs.add(name=name, datatype=datatype, shape=values.shape)
                memory_slice = output_slices.get(name)
                if memory_slice is None:
                    response.raw_output_contents.append(values.tobytes())
                    continue
                if values.nbytes > memory_slice.size_bytes:
                    raise InvalidTensorError(
                        f"{name} has {values.nbytes} bytes, but its shared_memory_byte_size is "
                        f"{memory_slice.size_bytes}; increase it"
                    )
                memory_slice.region.write(memory_slice.offset, values)
                response.raw_output_contents.append(b"")
            return response

        return wait_for_response


def _get_input_specs(manifest: Manifest) -> list[_TensorSpec]:
    image_datatype = np_to_triton_dtype(np.dtype(manifest.dtype))
    return [
        _TensorSpec(TensorName.IMAGE, image_datatype, [manifest.bands, -1, -1]),
        _TensorSpec(TensorName.VALID, "BOOL", [-1, -1]),
    ]


def _get_output_specs(manifest: Manifest) -> list[_TensorSpec]:
    return [
        _TensorSpec(name, "INT32" if name in INTEGER_OUTPUTS else "FP32", tile_shape)
        for name, tile_shape in get_output_shapes(manifest).items()
        if not get_missing_capability(manifest, name)
    ]


def _raise_error(error: Exception) -> NoReturn:
    raise error
