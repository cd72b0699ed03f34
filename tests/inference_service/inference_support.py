"""A test input, and an assertion on the errors that tritonclient raises."""

from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from skysift_core.rpc.channel import read_status
from skysift_core.rpc.status import build_error, build_status
from tests.support import generate_texture

IMAGE = np.stack([generate_texture(64, 64, seed=seed) for seed in range(3)])


@contextmanager
def expect_server_error(error_class, match=None):
    """Expect a tritonclient call to fail with the status code and the reason of `error_class`."""
    with pytest.raises(InferenceServerException, match=match) as raised:
        yield
    # tritonclient discards the status details, but its exception is chained to the gRPC error.
    status = read_status(raised.value.__context__)
    assert status.code == build_status(error_class()).code
    assert type(build_error(status)) is error_class
