"""Serve a Skysift U-Net through NVIDIA's Triton Inference Server, on loopback.

nvidia-pytriton needs Python 3.12 or older, so this script has a separate environment, and imports
`skysift_core` from the repository root:

    make build/triton/installed && . build/triton/bin/activate
    python -m examples.triton_server MODEL_REPOSITORY GRPC_PORT HTTP_PORT

If libpython is outside the loader's search path, add its directory to LD_LIBRARY_PATH.
"""

import sys
from pathlib import Path

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

from skysift_core.models.model_repository import ModelRepository
from skysift_core.models.tensor_contract import DEFAULT_PASSES, MAX_BATCH_SIZE, TensorName
from skysift_core.networks.device import Device
from skysift_core.networks.runners.loading import load_runner

LOOPBACK_HOST = "127.0.0.1"
OUTPUT_WIDTHS = {TensorName.RESPONSE: 1, TensorName.UNCERTAINTY: 1, TensorName.EMBEDDING: 128}


def serve_model(repository, grpc_port, http_port):
    """Serve the promoted version of the only model in `repository`, until interrupted."""
    model_name, version = repository.resolve_reference(None)
    manifest = repository.load_manifest(model_name, version)
    runner = load_runner(manifest, repository.load_weights(model_name, version), Device.detect())

    def infer_request(request):
        parameters = request.parameters or {}
        outputs = runner.run(
            request[TensorName.IMAGE],
            request.data.get(TensorName.VALID),
            OUTPUT_WIDTHS,
            passes=int(parameters.get("mc_passes", DEFAULT_PASSES)),
            seed=int(parameters.get("seed", 0)),
        )
        return {str(name): values.reshape(len(values), -1) for name, values in outputs.items()}

    def infer_requests(requests):
        return [infer_request(request) for request in requests]

    config = TritonConfig(
        grpc_address=LOOPBACK_HOST,
        grpc_port=grpc_port,
        http_address=LOOPBACK_HOST,
        http_port=http_port,
        metrics_address=LOOPBACK_HOST,
        allow_metrics=False,
    )
    image_dtype = np.dtype(manifest.dtype).type
    with Triton(config=config) as triton:
        triton.bind(
            model_name,
            infer_requests,
            inputs=[
                Tensor((manifest.bands, -1, -1), image_dtype, str(TensorName.IMAGE)),
                Tensor((-1, -1), np.bool_, str(TensorName.VALID), optional=True),
            ],
            outputs=[
                Tensor((width,), np.float32, str(name)) for name, width in OUTPUT_WIDTHS.items()
            ],
            config=ModelConfig(max_batch_size=MAX_BATCH_SIZE),
        )
        triton.serve()


if __name__ == "__main__":
    serve_model(ModelRepository(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
