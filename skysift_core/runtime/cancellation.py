"""Cooperative cancellation of long-running work, at any depth of the call stack."""

from collections.abc import Callable
from contextvars import ContextVar

from skysift_core.errors import CancelledError

is_request_active: ContextVar[Callable[[], bool]] = ContextVar(
    "is_request_active", default=lambda: True
)
"""A predicate that returns False once the current request or operation is cancelled."""


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the current request or operation is cancelled."""
    if not is_request_active.get()():
        raise CancelledError("the request was cancelled")
