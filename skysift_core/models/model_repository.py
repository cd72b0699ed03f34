"""Model versions on disk.

The layout is NAME/VERSION/{manifest.json,weights.safetensors}. NAME/served lists the versions that
have been served, oldest first, and its last entry is the served version.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from skysift_core.errors import (
    CorruptModelError,
    LockHeldError,
    ModelNotFoundError,
    NoPreviousVersionError,
)
from skysift_core.models.manifest import (
    MODEL_NAME_PATTERN,
    Manifest,
    get_sole_model_name,
    parse_model_reference,
)
from skysift_core.runtime.atomic_write import write_atomically

_MANIFEST_FILE = "manifest.json"
_WEIGHTS_FILE = "weights.safetensors"
_HISTORY_FILE = "served"
# It names a version that must be promoted, so that a promotion survives a crash in `publish`.
_PENDING_PROMOTION_FILE = ".to-serve"


class ModelRepository:
    """A directory of versioned models that several processes can read and write at once."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def list_names(self) -> list[str]:
        """Return the sorted names of the models that have at least one version."""
        return sorted(path.name for path in self.root.glob("*") if self.list_versions(path.name))

    def list_versions(self, name: str) -> list[int]:
        """Return the versions of a model in ascending order, or [] if it does not exist."""
        if not MODEL_NAME_PATTERN.fullmatch(name):
            return []
        directories = [path.parent for path in (self.root / name).glob(f"*/{_MANIFEST_FILE}")]
        return sorted(int(path.name) for path in directories if path.name.isdecimal())

    def get_served_version(self, name: str) -> int | None:
        """Return the version that requests use by default, or None if none has been promoted."""
        history = self._read_history(name)
        return history[-1] if history else None

    def resolve_reference(self, reference: str | None) -> tuple[str, int]:
        """Return the name and the version for NAME[:VERSION].

        The version defaults to the served one. A `reference` of None means the only model.
        """
        name, version = parse_model_reference(reference or get_sole_model_name(self.list_names()))
        if version is None:
            version = self.get_served_version(name)
        if version is None or not (self._get_directory(name, version) / _MANIFEST_FILE).exists():
            raise ModelNotFoundError(
                f"there is no model {reference or name}; check the name and the version"
            )
        return name, version

    def get_change_token(self, name: str, version: str) -> object:
        """Return a cache key that changes whenever NAME:VERSION refers to another model.

        An empty `version` means the served version. If the file is missing, the key is unique.
        """
        relative_path = f"{version}/{_MANIFEST_FILE}" if version else _HISTORY_FILE
        try:
            file_status = Path(self.root, name, relative_path).stat()
        except OSError:
            return object()
        return file_status.st_ino, file_status.st_ctime_ns, file_status.st_size

    def load_manifest(self, name: str, version: int) -> Manifest:
        """Read the manifest of an existing version."""
        text = (self._get_directory(name, version) / _MANIFEST_FILE).read_text(encoding="utf-8")
        return Manifest.from_json(text, f"the manifest of {name}:{version}")

    def load_weights(self, name: str, version: int) -> bytes:
        """Return the safetensors file of a version, after verifying its hash."""
        path = self._get_directory(name, version) / _WEIGHTS_FILE
        weights = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(weights).hexdigest() != self.load_manifest(name, version).content_hash:
            raise CorruptModelError(
                f"the weights of {name}:{version} are corrupt; "
                "restore them, or promote another version"
            )
        return weights

    def publish_version(
        self, name: str, manifest: Manifest, weights: bytes, serve: bool = False
    ) -> int:
        """Store a new version atomically, promote it if `serve` is set, and return its number."""
        manifest = replace(
            manifest,
            content_hash=hashlib.sha256(weights).hexdigest(),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        model_directory = self.root / name
        staging_directory = model_directory / f".draft-{uuid.uuid4().hex}"
        staging_directory.mkdir(parents=True)
        try:
            write_atomically(staging_directory / _WEIGHTS_FILE, weights)
            write_atomically(staging_directory / _MANIFEST_FILE, manifest.to_json().encode())
            with self._lock_model(name):
                version = max(self.list_versions(name), default=0) + 1
                if serve:
                    marker_path = model_directory / _PENDING_PROMOTION_FILE
                    write_atomically(marker_path, str(version).encode())
                staging_directory.rename(self._get_directory(name, version))
                self._apply_pending_promotion(name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        return version

    def recover_promotion(self, name: str) -> None:
        """Promote a version whose trainer crashed between storing and promoting it."""
        if (self.root / name / _PENDING_PROMOTION_FILE).exists():
            with self._lock_model(name):
                pass  # Acquiring the lock applies the pending promotion.

    def promote_version(self, name: str, version: int) -> None:
        """Make `version` the served version, after verifying its weights."""
        self.load_weights(name, version)
        with self._lock_model(name):
            self._append_to_history(name, version)

    def roll_back(self, name: str) -> int:
        """Serve the version that was served before the current one, and return it."""
        with self._lock_model(name):
            previous_history = self._read_history(name)[:-1]
            if not previous_history:
                raise NoPreviousVersionError(
                    f"no version of {name} was served before the current one; "
                    "promote a specific version instead"
                )
            self.load_weights(name, previous_history[-1])
            self._write_history(name, previous_history)
        return previous_history[-1]

    def prune_versions(self, name: str, keep_count: int) -> list[int]:
        """Delete old versions and return their numbers.

        The latest `keep_count` versions, the served version and its predecessor are kept.
        """
        model_directory = self.root / name
        with self._lock_model(name):
            history = self._read_history(name)
            old_versions = self.list_versions(name)[:-keep_count]
            pruned_versions = [version for version in old_versions if version not in history[-2:]]
            self._write_history(
                name, [version for version in history if version not in pruned_versions]
            )
            # Rename first, so that no reader sees a partially deleted version.
            for version in pruned_versions:
                self._get_directory(name, version).rename(model_directory / f".pruned-{version}")
            for directory in model_directory.glob(".pruned-*"):
                shutil.rmtree(directory)
        return pruned_versions

    def copy_to(self, output_directory: Path) -> int:
        """Copy each model under its lock, and return the number of versions in the copy."""
        destination = ModelRepository(output_directory)
        for name in self.list_names():
            with self._lock_model(name):
                for version in self.list_versions(name):
                    shutil.copytree(
                        self._get_directory(name, version),
                        destination._get_directory(name, version),
                    )
                destination._write_history(name, self._read_history(name))
        return sum(len(destination.list_versions(name)) for name in destination.list_names())

    @contextmanager
    def lock_training(self, name: str) -> Iterator[None]:
        """Hold the model's training lock, or raise `LockHeldError` immediately.

        With one trainer per model, the promotion gate compares against the version that is served.
        """
        lock = FileLock(self.root / f".training-{name}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise LockHeldError(
                f"another trainer is training model {name}; wait until it finishes"
            ) from None
        try:
            self.recover_promotion(name)
            yield
        finally:
            lock.release()

    def _get_directory(self, name: str, version: int) -> Path:
        return self.root / name / str(version)

    @contextmanager
    def _lock_model(self, name: str) -> Iterator[None]:
        with FileLock(self.root / name / ".lock"):
            self._apply_pending_promotion(name)
            yield

    def _apply_pending_promotion(self, name: str) -> None:
        marker_path = self.root / name / _PENDING_PROMOTION_FILE
        if marker_path.exists():
            version = int(marker_path.read_bytes())
            if version in self.list_versions(name):
                self._append_to_history(name, version)
            marker_path.unlink()

    def _append_to_history(self, name: str, version: int) -> None:
        history = self._read_history(name)
        if history[-1:] != [version]:
            self._write_history(name, [*history, version])

    def _read_history(self, name: str) -> list[int]:
        path = self.root / name / _HISTORY_FILE
        return list(json.loads(path.read_bytes())["history"]) if path.exists() else []

    def _write_history(self, name: str, history: list[int]) -> None:
        document = {"format_version": 1, "history": history}
        write_atomically(self.root / name / _HISTORY_FILE, json.dumps(document).encode())
