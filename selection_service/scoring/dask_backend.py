"""Scores shards on a Dask cluster, whose workers read the scenes and call the inference service."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np

from selection_service.scoring.inference_client import InferenceClient
from selection_service.scoring.shards import ShardPart, ShardScorer, score_shard
from skysift_core.errors import (
    ClusterUnavailableError,
    InsecureTransportError,
    MissingDependencyError,
)
from skysift_core.imagery.scene import Scene
from skysift_core.rpc.security import ClientSecurity, is_loopback
from skysift_core.runtime.logging_config import request_id

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 1
_WORKER_TIMEOUT_SECONDS = 300
# The minimum allows for workers that join during a scan.
_MIN_SHARDS_IN_FLIGHT = 64
_MAX_SHARDS_IN_FLIGHT = 1024


@dataclass(frozen=True)
class _InferenceEndpoint:
    """How a worker connects to the inference service."""

    address: str
    security_arguments: tuple[tuple[str, Any], ...]
    """The arguments of `ClientSecurity`: file paths, so no token passes through the scheduler."""


class DaskBackend:
    """The Dask scheduler at `address`, whose workers call `inference_address` with `security`."""

    def __init__(self, address: str, inference_address: str, security: ClientSecurity) -> None:
        try:
            import distributed  # noqa: F401
        except ImportError:
            raise MissingDependencyError(
                "`dask` needs the package 'distributed'; install Skysift with its 'dask' extra"
            ) from None
        scheme, _, host_and_port = address.rpartition("://")
        if not (scheme == "tls" or is_loopback(host_and_port) or security.insecure):
            raise InsecureTransportError(
                f"calls to {address} would not be encrypted; use a tls:// address, "
                "or set `insecure` on a trusted network"
            )
        self._address = address
        security_arguments = tuple(
            (field.name, getattr(security, field.name)) for field in fields(security) if field.init
        )
        self._endpoint = _InferenceEndpoint(inference_address, security_arguments)

    @contextmanager
    def open_session(self) -> Iterator[DaskSession]:
        """Connect for one scan, so that this service need not restart when the scheduler does."""
        from distributed import Client

        try:
            client = Client(self._address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            raise _build_cluster_error(self._address, error) from None
        try:
            yield DaskSession(client, self._address, self._endpoint)
        finally:
            client.close()


class DaskSession:
    """One scan's connection to the scheduler."""

    def __init__(self, client: Any, address: str, endpoint: _InferenceEndpoint) -> None:
        self._client = client
        self._address = address
        self._endpoint = endpoint
        thread_count = sum(client.nthreads().values())
        self.max_shards_in_flight = int(
            np.clip(2 * thread_count, _MIN_SHARDS_IN_FLIGHT, _MAX_SHARDS_IN_FLIGHT)
        )
        """The number of concurrent shards that keeps the workers busy."""

    def score_shard[Result](
        self,
        is_active: Callable[[], bool],
        scorer: ShardScorer[Result],
        scene: Scene,
        grid_indices: np.ndarray,
    ) -> list[ShardPart[Result]]:
        """Score a shard on a worker, or return no parts once `is_active` returns false.

        Dask runs the shard again if its worker is lost.
        """
        from distributed import KilledWorker
        from distributed.client import ClosedClientError

        arguments = self._endpoint, request_id.get(), scorer, scene, grid_indices
        try:
            future = self._client.submit(_score_shard_on_worker, *arguments, pure=False)
            done_event = threading.Event()
            future.add_done_callback(lambda _: done_event.set())
            next_check_time = time.monotonic() + _WORKER_TIMEOUT_SECONDS
            while is_active():
                # Dask fetches results in groups, and a timeout of `result` fails the whole group.
                # So poll an event instead.
                if done_event.wait(_POLL_INTERVAL_SECONDS):
                    with suppress(TimeoutError):  # The result was lost, and is being recomputed.
                        return list(future.result(_WORKER_TIMEOUT_SECONDS))
                if time.monotonic() > next_check_time:
                    next_check_time += _WORKER_TIMEOUT_SECONDS
                    if not self._client.nthreads():
                        raise _build_cluster_error(self._address, "it has no workers")
            return []
        except (KilledWorker, CancelledError, ClosedClientError, OSError) as error:
            raise _build_cluster_error(self._address, error) from None
        except ImportError, RuntimeError:
            log.exception("a shard failed on the cluster")
            reason = "its scheduler and workers need this Skysift version; see the service's log"
            raise _build_cluster_error(self._address, reason) from None


def _build_cluster_error(address: str, reason: Exception | str) -> ClusterUnavailableError:
    single_line = " ".join(str(reason).split())
    return ClusterUnavailableError(
        f"the Dask cluster at {address} is unavailable ({single_line[:200]}); "
        "fix it, and repeat the selection"
    )


@cache
def _get_inference_client(endpoint: _InferenceEndpoint) -> InferenceClient:
    security = ClientSecurity(**dict(endpoint.security_arguments))
    return InferenceClient(endpoint.address, security=security)


def _score_shard_on_worker[Result](
    endpoint: _InferenceEndpoint,
    batch_id: str,
    scorer: ShardScorer[Result],
    scene: Scene,
    grid_indices: np.ndarray,
) -> list[ShardPart[Result]]:
    request_id.set(batch_id)
    return list(score_shard(_get_inference_client(endpoint), scorer, scene, grid_indices))
