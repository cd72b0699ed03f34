"""Serves a trivial Python model with Triton, on loopback.

    python trivial_triton.py GRPC_PORT HTTP_PORT

It runs in Triton's own environment, and must be valid on Python 3.10.
"""

import sys

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig, TritonSecurityConfig

HOST = "127.0.0.1"


@batch
def infer_first_pixel(IMAGE: np.ndarray) -> dict[str, np.ndarray]:
    """Return the first pixel of each image. PyTriton passes each input by its tensor name."""
    return {"RESPONSE": IMAGE[:, 0, 0, :1].astype(np.float32)}


def main() -> None:
    grpc_port, http_port = map(int, sys.argv[1:])
    config = TritonConfig(
        grpc_address=HOST,
        grpc_port=grpc_port,
        http_address=HOST,
        http_port=http_port,
        metrics_address=HOST,
        allow_metrics=False,
    )
    # By default the shared-memory RPCs need a token.
    security_config = TritonSecurityConfig(restricted_endpoints=[])
    with Triton(config=config, security_config=security_config) as triton:
        triton.bind(
            "segment",
            infer_first_pixel,
            inputs=[Tensor(name="IMAGE", dtype=np.uint8, shape=(3, -1, -1))],
            outputs=[Tensor(name="RESPONSE", dtype=np.float32, shape=(1,))],
            config=ModelConfig(max_batch_size=64),
        )
        triton.serve()


if __name__ == "__main__":
    main()
