import time
from contextvars import copy_context

import pytest

from skysift_core.errors import CancelledError
from skysift_core.runtime.cancellation import is_request_active
from skysift_core.runtime.jit import KernelThreadPool

ITEM_COUNT = 10_000


def test_cancellation_drops_the_queued_slices():
    processed = []

    def process_slice(rows):
        processed.extend(range(ITEM_COUNT)[rows])
        time.sleep(0.2 if rows.start else 0)

    def run_cancelled_request():
        is_request_active.set(lambda: False)
        with KernelThreadPool() as pool:
            pool.run_slices(process_slice, ITEM_COUNT, 1)

    with pytest.raises(CancelledError):
        copy_context().run(run_cancelled_request)
    assert 0 < len(processed) < ITEM_COUNT
