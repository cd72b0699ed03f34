import threading
from contextlib import closing

import numpy as np
import pytest

from inference_service.batching import Batcher
from inference_service.decoding import BatchKey, InferenceRequest
from skysift_core.errors import CancelledError, OverloadedError
from skysift_core.models.tensor_contract import TensorName

FAILING_SEED = 13


class BlockingSumRunner:
    """Returns the seed plus the sum of each tile's valid pixels, once `may_return` is set."""

    run_pixels = 4 * 2 * 2

    def __init__(self):
        self.batch_sizes = []
        self.has_started = threading.Event()
        self.may_return = threading.Event()

    def run(self, image, valid, output_names, pass_count, seed):
        self.batch_sizes.append(len(image))
        self.has_started.set()
        self.may_return.wait(30)
        if seed == FAILING_SEED:
            raise RuntimeError("injected failure")
        pixels = image[:, 0] if valid is None else image[:, 0] * valid
        return {TensorName.RESPONSE: pixels.sum((1, 2)) + seed}


def build_request(tile_values, seed=0, valid=None):
    image = np.array(tile_values, float)[:, None, None, None] * np.ones((1, 2, 2))
    batch_key = BatchKey((TensorName.RESPONSE,), pass_count=2, seed=seed, height=2, width=2)
    return InferenceRequest(batch_key, image, valid, bytes_per_tile=10)


@pytest.fixture
def runner():
    return BlockingSumRunner()


@pytest.fixture
def submit_request(runner):
    """Submits to a batcher whose worker is blocked until `runner.may_return` is set."""
    with closing(Batcher(max_queued_bytes=200)) as batcher:

        def submit_request(request, is_active=lambda: True):
            return batcher.submit_request(runner, request, is_active)

        submit_request(build_request([0]))
        assert runner.has_started.wait(30)
        yield submit_request
        runner.may_return.set()


def test_compatible_requests_share_bounded_batches(runner, submit_request):
    left_column_mask = np.array([[[True, False]] * 2])
    futures = [
        submit_request(build_request([1])),
        submit_request(build_request([2], valid=left_column_mask)),
        submit_request(build_request([3], seed=100)),
        submit_request(build_request(range(7))),
    ]
    runner.may_return.set()
    sums = [future.result(30)[TensorName.RESPONSE].tolist() for future in futures]
    assert sums == [[4], [4], [112], [0, 4, 8, 12, 16, 20, 24]]
    assert runner.batch_sizes == [1, 4, 1, 4, 1]


def test_full_queue_rejects_request(submit_request):
    submit_request(build_request(range(15)))
    with pytest.raises(OverloadedError):
        submit_request(build_request(range(5)))


def test_failed_and_cancelled_requests_do_not_affect_others(runner, submit_request):
    failed = submit_request(build_request(range(9), seed=FAILING_SEED))
    cancelled = submit_request(build_request([1, 2]), is_active=lambda: False)
    successful = submit_request(build_request([5]))
    runner.may_return.set()
    assert successful.result(30)[TensorName.RESPONSE] == [20]
    assert isinstance(failed.exception(), RuntimeError)
    assert isinstance(cancelled.exception(), CancelledError)
    assert runner.batch_sizes == [1, 4, 1]
