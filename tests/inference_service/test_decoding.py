"""Every request is either decoded correctly or rejected with a Skysift error."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from inference_service.decoding import decode_request
from inference_service.shared_memory import SharedMemoryRegistry
from skysift_core.enums import Task
from skysift_core.errors import SkysiftError
from skysift_core.models.manifest import ENCODER_MANIFEST

MANIFEST = replace(ENCODER_MANIFEST, task=Task.SEGMENT, classes=["plane"], dropout=0.2)
INTEGERS = st.integers(-1, 4) | st.integers(-(2**63), 2**63 - 1)
PARAMETERS = st.dictionaries(
    st.sampled_from(["seed", "mc_passes", "shared_memory_region", "shared_memory_offset"]),
    st.fixed_dictionaries({"int64_param": INTEGERS})
    | st.fixed_dictionaries({"double_param": st.floats()})
    | st.fixed_dictionaries({"string_param": st.text(max_size=4)})
    | st.just({}),
    max_size=2,
)
TENSOR_OVERRIDES = {
    "name": st.sampled_from(["VALID", "", "image"]),
    "datatype": st.sampled_from(["FP32", "BYTES", "BOOL", ""]),
    "shape": st.lists(INTEGERS, max_size=5),
    "parameters": PARAMETERS,
    "contents": st.fixed_dictionaries({"uint_contents": st.lists(st.integers(0, 300))}),
}


@settings(max_examples=400)
@given(
    shape=st.tuples(st.integers(1, 3), st.just(3), st.integers(1, 4), st.integers(1, 4)),
    overrides=st.fixed_dictionaries({}, optional=TENSOR_OVERRIDES),
    extra_byte_count=st.sampled_from([0, 0, 0, -1, 1, None]),  # None omits the raw contents.
    parameters=st.just({}) | PARAMETERS,
    output_names=st.lists(st.sampled_from(["RESPONSE", "SAMPLES", "BOXES", ""]), max_size=2),
)
def test_request_is_decoded_or_rejected(
    shape, overrides, extra_byte_count, parameters, output_names
):
    raw_bytes = np.random.default_rng(0).bytes(math.prod(shape) + (extra_byte_count or 0))
    request = service_pb2.ModelInferRequest(
        inputs=[{"name": "IMAGE", "datatype": "UINT8", "shape": shape} | overrides],
        raw_input_contents=[] if extra_byte_count is None else [raw_bytes],
        parameters=parameters,
        outputs=[{"name": name} for name in output_names],
    )
    try:
        image = decode_request(request, MANIFEST, SharedMemoryRegistry()).image
    except SkysiftError as error:
        unknown_outputs = {"BOXES", ""}.intersection(output_names)
        assert overrides or extra_byte_count != 0 or parameters or unknown_outputs, error
    else:
        tensor = request.inputs[0]
        expected = bytes(tensor.contents.uint_contents) if extra_byte_count is None else raw_bytes
        assert list(image.shape) == tensor.shape
        assert image.tobytes() == expected
