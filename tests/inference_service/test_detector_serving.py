from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from skysift_core.errors import MissingModelOutputError
from tests.inference_service.inference_support import expect_server_error
from tests.support import build_inputs, build_outputs, generate_texture

TILES = np.stack([generate_texture(64, 64, seed=seed) for seed in range(6)])


def run_detector(client, *output_names, **inputs):
    result = client.infer("detect", build_inputs(**inputs), outputs=build_outputs(*output_names))
    return {tensor.name: result.as_numpy(tensor.name) for tensor in result.get_response().outputs}


def test_outputs_match_the_metadata(triton_client):
    declared = {
        tensor.name: tensor for tensor in triton_client.get_model_metadata("detect").outputs
    }
    outputs = run_detector(triton_client, *declared, IMAGE=TILES)
    for name, values in outputs.items():
        assert np_to_triton_dtype(values.dtype) == declared[name].datatype
        for declared_length, length in zip(declared[name].shape, values.shape, strict=True):
            assert declared_length in (-1, length)
    assert outputs["FEATURES"].shape == (6, outputs["COUNT"].max(), 32)
    assert run_detector(triton_client, IMAGE=TILES).keys() == declared.keys() - {"FEATURES"}


def test_padding_is_independent_of_other_requests_in_the_batch(triton_client):
    def count_box_rows(tile):
        return run_detector(triton_client, "BOXES", IMAGE=tile[None])["BOXES"].shape[1]

    with ThreadPoolExecutor(len(TILES)) as executor:
        row_counts = list(executor.map(count_box_rows, TILES))
    assert row_counts == run_detector(triton_client, IMAGE=TILES)["COUNT"].tolist()


def test_tile_without_detections_has_empty_outputs(triton_client):
    valid = np.zeros((1, 64, 64), bool)
    outputs = run_detector(triton_client, "BOXES", "DISAGREEMENT", IMAGE=TILES[:1], VALID=valid)
    assert outputs["COUNT"] == [0]
    assert outputs["BOXES"].shape == (1, 0, 4)


def test_labeledness_requires_the_dmal_head(triton_client):
    with expect_server_error(MissingModelOutputError, match="dmal"):
        run_detector(triton_client, "LABELEDNESS", IMAGE=TILES)
