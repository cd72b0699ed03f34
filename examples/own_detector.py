"""A minimal KServe v2 server for a detector that Skysift can select with.

    python examples/own_detector.py 127.0.0.1:8001

Replace the body of `detect_objects` with your model. This one detects bright connected components.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from scipy import ndimage
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

BRIGHTNESS_THRESHOLD = 127
# The shapes for one tile. -1 is the detection count.
OUTPUT_SHAPES = {
    "COUNT": [],
    "BOXES": [-1, 4],
    "SCORES": [-1],
    "CLASS_PROBABILITIES": [-1, 2],
    "FEATURES": [-1, 3],
    "EMBEDDING": [3],
}


def detect_objects(image):
    """Return the outputs in `OUTPUT_SHAPES` for one uint8 tile [3, height, width]."""
    component_ids, _ = ndimage.label(image.max(0) > BRIGHTNESS_THRESHOLD)
    slices = ndimage.find_objects(component_ids)
    boxes = [(cols.start, rows.start, cols.stop, rows.stop) for rows, cols in slices]
    mean_colors = np.reshape([image[:, rows, cols].mean((1, 2)) for rows, cols in slices], (-1, 3))
    scores = mean_colors.max(1) / 255
    return {
        "COUNT": len(boxes),
        "BOXES": np.reshape(boxes, (-1, 4)),
        "SCORES": scores,
        "CLASS_PROBABILITIES": np.column_stack([1 - scores, scores]),
        "FEATURES": mean_colors,
        "EMBEDDING": image.mean((1, 2)),
    }


class DetectorServicer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """The three RPCs that Skysift requires. Each inference request contains one tile."""

    def ServerMetadata(self, request, context):
        return pb.ServerMetadataResponse(name="example detector")

    def ModelMetadata(self, request, context):
        response = pb.ModelMetadataResponse(name=request.name)
        response.inputs.add(name="IMAGE", datatype="UINT8", shape=[1, 3, -1, -1])
        for name, shape in OUTPUT_SHAPES.items():
            response.outputs.add(name=name, datatype="FP32", shape=[1, *shape])
        return response

    def ModelInfer(self, request, context):
        pixels = np.frombuffer(request.raw_input_contents[0], np.uint8)
        image = pixels.reshape(request.inputs[0].shape[1:])
        response = pb.ModelInferResponse(model_name=request.model_name)
        for name, values in detect_objects(image).items():
            tensor = np.asarray(values, np.float32)[None]
            response.outputs.add(name=name, datatype="FP32", shape=tensor.shape)
            response.raw_output_contents.append(tensor.tobytes())
        return response


def start_server(address, servicer):
    """Start a gRPC server for `servicer` on `address`, and return the server and its port."""
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port(address)
    server.start()
    return server, port


if __name__ == "__main__":
    server, _ = start_server(sys.argv[1], DetectorServicer())
    server.wait_for_termination()
