"""Resolution of model names to versions, and a cache of loaded runners.

torch is imported when the first model is loaded.
"""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from skysift_core.errors import ModelNotFoundError
from skysift_core.models.manifest import (
    ENCODER_MANIFEST,
    ENCODER_MODEL_NAME,
    MODEL_NAME_PATTERN,
    Manifest,
)
from skysift_core.models.model_repository import ModelRepository

if TYPE_CHECKING:
    from skysift_core.networks.runners.runner import Runner

logger = logging.getLogger(__name__)

_MAX_LOADED_RUNNERS = 4
_ENCODER_VERSION = 1


@dataclass(frozen=True)
class ModelVersion:
    """One version of a model, and its manifest."""

    name: str
    version: int
    manifest: Manifest = field(compare=False)


class ModelRegistry:
    """The models of a repository and the built-in encoder, loaded on demand."""

    def __init__(self, repository: ModelRepository) -> None:
        self.repository = repository
        # Keyed by version and content hash, with the least recently used runner first.
        self._runners: OrderedDict[tuple[ModelVersion, str], Runner] = OrderedDict()
        self._read_cached_version = lru_cache(maxsize=64)(self._read_version)
        self._runners_lock = threading.Lock()
        self._load_lock = threading.Lock()

    def list_names(self) -> list[str]:
        """Return the names of the repository's models, followed by the encoder's."""
        return [*self.repository.list_names(), ENCODER_MODEL_NAME]

    def list_versions(self, name: str) -> list[int]:
        """Return the versions of a model in ascending order."""
        return (
            [_ENCODER_VERSION]
            if name == ENCODER_MODEL_NAME
            else self.repository.list_versions(name)
        )

    def get_served_version(self, name: str) -> int | None:
        """Return the version that requests use by default, or None if none has been promoted."""
        return (
            _ENCODER_VERSION
            if name == ENCODER_MODEL_NAME
            else self.repository.get_served_version(name)
        )

    def resolve_model(self, name: str, version: str) -> ModelVersion:
        """Return the model that a request names. An empty `version` means the served version.

        Every call checks the repository for changes, so a promotion takes effect immediately.
        """
        if name == ENCODER_MODEL_NAME and version in ("", str(_ENCODER_VERSION)):
            return ModelVersion(ENCODER_MODEL_NAME, _ENCODER_VERSION, ENCODER_MANIFEST)
        reference = f"{name}:{version}" if version else name
        if not MODEL_NAME_PATTERN.fullmatch(name) or (version and not version.isdecimal()):
            raise ModelNotFoundError(
                f"there is no model {reference[:80]!r}; check the name and the version"
            )
        return self._read_cached_version(reference, self.repository.get_change_token(name, version))

    def get_runner(self, model: ModelVersion) -> Runner:
        """Return the runner of `model`, loading it without blocking requests for loaded models."""
        key = model, model.manifest.content_hash
        with self._runners_lock:
            if key in self._runners:
                self._runners.move_to_end(key)
                return self._runners[key]
        # Load in a thread that exits afterwards. While a second OpenMP thread team exists, the
        # batcher's team sleeps between operations.
        with self._load_lock, ThreadPoolExecutor(1, thread_name_prefix="load") as executor:
            runner = self._runners.get(key) or executor.submit(self._load_runner, model).result()
            with self._runners_lock:
                self._runners[key] = runner
                if len(self._runners) > _MAX_LOADED_RUNNERS:
                    self._runners.popitem(last=False)
            return runner

    def _read_version(self, reference: str, change_token: object) -> ModelVersion:
        """Read a version from the repository. `change_token` is only part of the cache key."""
        name, version = self.repository.resolve_reference(reference)
        return ModelVersion(name, version, self.repository.load_manifest(name, version))

    def _load_runner(self, model: ModelVersion) -> Runner:
        from skysift_core.networks.device import Device
        from skysift_core.networks.runners.loading import load_runner
        from skysift_core.networks.runners.runner import EncoderRunner

        device = Device.detect()
        logger.info("loading %s:%d on %s", model.name, model.version, device.torch_device)
        if model.name == ENCODER_MODEL_NAME:
            return EncoderRunner(device)
        weights = self.repository.load_weights(model.name, model.version)
        return load_runner(model.manifest, weights, device)
