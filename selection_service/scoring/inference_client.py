"""The KServe v2 client, built on tritonclient, through which this service reaches every model."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import grpc
import numpy as np
from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from selection_service.scoring.model_metadata import ModelMetadata
from selection_service.scoring.shared_memory import SharedMemoryPool
from skysift_core.errors import (
    InferenceServiceUnreachableError,
    InferenceTokenRejectedError,
    InvalidModelOutputError,
    ModelIndexUnavailableError,
    ModelNotFoundError,
    NotFoundError,
    OverloadedError,
    SkysiftError,
    UnavailableError,
)
from skysift_core.models.manifest import (
    ENCODER_MODEL_NAME,
    REPOSITORY_EXTENSION,
    Manifest,
    parse_model_reference,
)
from skysift_core.models.tensor_contract import DEFAULT_PASSES, TensorName, concatenate_padded
from skysift_core.rpc.channel import CHANNEL_OPTIONS, describe_unreachable, read_status
from skysift_core.rpc.security import NO_CLIENT_SECURITY, ClientSecurity
from skysift_core.rpc.status import build_error
from skysift_core.runtime.cancellation import raise_if_cancelled
from skysift_core.runtime.logging_config import REQUEST_ID_HEADER, request_id

MONTE_CARLO_PARAMETERS = {"mc_passes": DEFAULT_PASSES, "seed": 0}
"""The parameters of every request. They are fixed, so that a ranking never mixes dropout masks."""

_METADATA_TIMEOUT_SECONDS = 10
_INFERENCE_TIMEOUT_SECONDS = 900
_BACKOFF_SECONDS = (0.1, 0.5, 1, 2, 4, 8)
_OVERLOAD_BACKOFF_RANGE_SECONDS = (0.1, 1)
_UNREACHABLE_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
_REPLICA_CHANNEL_OPTIONS = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # If a replica's host fails, its connection stays open, and only a ping timeout detects that.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _UnimplementedRpcError(InferenceServiceUnreachableError):
    """The server does not implement the RPC. Some implement only the core of the protocol."""


def require_finite(model: ModelMetadata, outputs: dict[str, np.ndarray]) -> None:
    """Raise `InvalidModelOutputError` if any of `outputs` contains NaN or infinity."""
    for name, values in outputs.items():
        if not np.isfinite(values).all():
            raise InvalidModelOutputError(
                f"model {model} returned NaN or infinity in {name}; "
                "check that the scenes declare their nodata value, or retrain"
            )


class InferenceClient:
    """A thread-safe client that balances its calls over all replicas that `address` resolves to.

    With `shared_memory`, input tensors bypass gRPC, which needs a service on the same host.
    """

    def __init__(
        self,
        address: str,
        shared_memory: bool = False,
        security: ClientSecurity = NO_CLIENT_SECURITY,
    ) -> None:
        self._address = address
        self._client = triton.InferenceServerClient(
            address,
            creds=security.build_channel_credentials(address),
            channel_args=[*CHANNEL_OPTIONS, *_REPLICA_CHANNEL_OPTIONS],
        )
        self._client.register_plugin(
            lambda call: call.headers.update(
                security.build_headers(), **{REQUEST_ID_HEADER: request_id.get()}
            )
        )
        self._shared_memory = SharedMemoryPool(self._client) if shared_memory else None

    def close(self) -> None:
        """Release the shared-memory regions, and close the channel."""
        if self._shared_memory:
            self._shared_memory.close()
        self._client.close()

    def list_served_models(self) -> list[ModelMetadata]:
        """Return the served version of each model other than the encoder, sorted by name.

        Raises:
            ModelIndexUnavailableError: The server is reachable, but does not list its models.
        """
        try:
            with self._translate_errors():
                index = self._client.get_model_repository_index(
                    client_timeout=_METADATA_TIMEOUT_SECONDS
                )
        except UnavailableError:  # Triton also returns UNAVAILABLE if its index is restricted.
            self.get_repository_directory()  # This raises if the server itself is unreachable.
            raise ModelIndexUnavailableError(
                "the inference server does not list its models; set `model`"
            ) from None
        served_models = []
        for name in sorted({model.name for model in index.models} - {ENCODER_MODEL_NAME}):
            # A model is not found if it has no promoted version, or does not take tiles.
            with suppress(NotFoundError):
                served_models.append(self.get_model(name))
        return served_models

    def get_model(self, reference: str) -> ModelMetadata:
        """Return the metadata of NAME:VERSION, or of the served version of NAME."""
        name, requested_version = parse_model_reference(reference)
        version = "" if requested_version is None else str(requested_version)
        manifest = None
        with suppress(_UnimplementedRpcError), self._translate_errors():
            parameters = self._client.get_model_config(
                name, version, client_timeout=_METADATA_TIMEOUT_SECONDS
            ).config.parameters
            if "manifest" in parameters:
                version = parameters["version"].string_value
                manifest_json = parameters["manifest"].string_value
                manifest = Manifest.from_json(manifest_json, f"{name}'s manifest")
        with self._translate_errors():
            metadata = self._client.get_model_metadata(
                name, version, client_timeout=_METADATA_TIMEOUT_SECONDS
            )
        image_inputs = [
            tensor
            for tensor in metadata.inputs
            if tensor.name == TensorName.IMAGE and len(tensor.shape) == 4
        ]
        if not image_inputs:
            raise NotFoundError(f"model {name} has no input IMAGE [N, bands, H, W]; add that input")
        # Sorting by length first puts decimal versions in numerical order.
        latest_version = max(metadata.versions, key=lambda text: (len(text), text), default="")
        return ModelMetadata(
            name=name,
            version=version or latest_version,
            dtype=np.dtype(triton_to_np_dtype(image_inputs[0].datatype)).name,
            inputs={tensor.name: list(tensor.shape[1:]) for tensor in metadata.inputs},
            outputs={tensor.name: list(tensor.shape[1:]) for tensor in metadata.outputs},
            manifest=manifest,
        )

    def get_repository_directory(self) -> str:
        """Return the path of the served model repository, or "" if the server reports none."""
        with self._translate_errors():
            metadata = self._client.get_server_metadata(client_timeout=_METADATA_TIMEOUT_SECONDS)
        for extension in metadata.extensions:
            if extension.startswith(REPOSITORY_EXTENSION):
                return str(extension.removeprefix(REPOSITORY_EXTENSION))
        return ""

    def infer(
        self, model: ModelMetadata, pixels: np.ndarray, valid: np.ndarray, outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return `outputs` as float32 arrays [n, ...], for `pixels` [n, bands, height, width].

        `valid` [n, height, width] is false at nodata pixels. An external model receives one tile
        in each request, padded to its input size if that is fixed.
        """
        tensors: dict[str, np.ndarray]
        if model.manifest:
            tensors = {TensorName.IMAGE: pixels}
            if not valid.all():
                tensors[TensorName.VALID] = valid
            return self._infer_batch(model, tensors, outputs)
        sizes = zip(model.inputs[TensorName.IMAGE][1:], valid.shape[1:], strict=True)
        padding = [(0, max(0, input_size - tile_size)) for input_size, tile_size in sizes]
        results = []
        for image, mask in zip(pixels, valid, strict=True):
            tensors = {TensorName.IMAGE: np.pad(image, [(0, 0), *padding])[None]}
            if TensorName.VALID in model.inputs:
                tensors[TensorName.VALID] = np.pad(mask, padding)[None]
            results.append(self._infer_batch(model, tensors, outputs))
        return {name: concatenate_padded([result[name] for result in results]) for name in outputs}

    def _infer_batch(
        self, model: ModelMetadata, tensors: dict[str, np.ndarray], outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        response = self._send_with_retries(model, tensors, outputs)
        results = {name: _decode_output(response, name) for name in outputs}
        tile_count = len(tensors[TensorName.IMAGE])
        for name, values in results.items():
            if values.shape[:1] != (tile_count,):
                raise InvalidModelOutputError(
                    f"model {model} returned {name} as {list(values.shape)} for {tile_count} "
                    "tile(s); return one entry for each tile"
                )
        return results

    def _send_with_retries(
        self, model: ModelMetadata, tensors: dict[str, np.ndarray], outputs: Sequence[str]
    ) -> triton.InferResult:
        """Retry while the service is overloaded, and with backoff while it restarts."""
        inputs = [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            for name, array in tensors.items()
        ]
        remaining_backoffs = list(_BACKOFF_SECONDS)
        deadline = time.monotonic() + _INFERENCE_TIMEOUT_SECONDS
        while True:
            try:
                with self._translate_errors(), self._bind_inputs(inputs, list(tensors.values())):
                    return self._client.infer(
                        model.name,
                        inputs,
                        model.version,
                        [triton.InferRequestedOutput(name) for name in outputs],
                        client_timeout=_INFERENCE_TIMEOUT_SECONDS,
                        parameters=MONTE_CARLO_PARAMETERS,
                    )
            except (UnavailableError, OverloadedError, NotFoundError) as error:
                raise_if_cancelled()
                if isinstance(error, OverloadedError) and time.monotonic() < deadline:
                    time.sleep(random.uniform(*_OVERLOAD_BACKOFF_RANGE_SECONDS))
                elif remaining_backoffs and self._is_transient(error):
                    time.sleep(remaining_backoffs.pop(0))
                else:
                    raise

    def _is_transient(self, error: SkysiftError) -> bool:
        if isinstance(error, NotFoundError):
            # A restarted server has lost the shared-memory regions, and a retry registers new ones.
            return self._shared_memory is not None and not isinstance(error, ModelNotFoundError)
        return True

    def _bind_inputs(
        self, inputs: list[triton.InferInput], arrays: list[np.ndarray]
    ) -> AbstractContextManager[None]:
        if self._shared_memory:
            return self._shared_memory.bind_inputs(inputs, arrays)
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.set_data_from_numpy(array)
        return nullcontext()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions of tritonclient to Skysift's errors."""
        try:
            yield
        except InferenceServerException as error:
            code = grpc.StatusCode[(error.status() or "UNKNOWN").removeprefix("StatusCode.")]
            unreachable_message = describe_unreachable("inference", self._address)
            if code == grpc.StatusCode.UNIMPLEMENTED:
                raise _UnimplementedRpcError(unreachable_message) from None
            if code in _UNREACHABLE_CODES:
                raise InferenceServiceUnreachableError(unreachable_message) from None
            # The rejected token is this service's, so its caller must not get UNAUTHENTICATED.
            if code == grpc.StatusCode.UNAUTHENTICATED:
                raise InferenceTokenRejectedError(
                    "the inference service rejected the selection service's token; "
                    "restart the selection service with the correct inference token file"
                ) from None
            # tritonclient drops the status details, but raises while it handles the gRPC error.
            if isinstance(error.__context__, grpc.RpcError):
                raise build_error(read_status(error.__context__)) from None
            raise SkysiftError(error.message()) from None


def _decode_output(response: triton.InferResult, name: str) -> np.ndarray:
    """Return the output `name` as float32, or an empty array if `response` lacks it."""
    tensor = response.get_output(name)
    if tensor is None:
        return np.empty(0)
    if response.get_response().raw_output_contents:
        return np.asarray(response.as_numpy(name), np.float32)
    # tritonclient decodes only raw contents, but other servers can send typed contents.
    values = [value for _, field in tensor.contents.ListFields() for value in field]
    return np.array(values, np.float32).reshape(tuple(tensor.shape))
