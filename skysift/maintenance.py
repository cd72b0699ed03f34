"""Backing up and pruning a workspace. Both are safe while its services run."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from selection_service.ledger.backup import copy_sqlite_ledger
from skysift.results import BackupResult, PruneResult
from skysift.workspace import Workspace
from skysift_core.errors import OutputExistsError, WorkspaceNotFoundError, require_range
from skysift_core.models.model_repository import ModelRepository

_SECONDS_PER_DAY = 24 * 3600


def back_up_workspace(
    ledger_path: Path, repository: ModelRepository, output_directory: Path
) -> BackupResult:
    """Copy a SQLite ledger and all model versions to `output_directory`.

    The directory becomes a workspace only when the copy is complete. The score cache is omitted,
    since it can be rebuilt.

    Raises:
        WorkspaceNotFoundError: `ledger_path` is not a file.
        OutputExistsError: `output_directory` is not empty.
    """
    if not ledger_path.is_file():
        raise WorkspaceNotFoundError(
            f"there is no ledger at {ledger_path}; correct `workspace` or `ledger`"
        )
    if output_directory.exists() and any(output_directory.iterdir()):
        raise OutputExistsError(f"{output_directory} is not empty; choose another directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    backup = Workspace(output_directory)
    # The output may be a mount point, and a rename cannot cross file systems, so stage inside it.
    with TemporaryDirectory(prefix=".backup-", dir=output_directory) as staging_directory:
        staging = Workspace(Path(staging_directory))
        copy_sqlite_ledger(ledger_path, staging.ledger)
        # Copying the models second includes every version that a batch in the ledger names.
        version_count = repository.copy_to(staging.models)
        if version_count:
            staging.models.rename(backup.models)
        # The ledger marks a directory as a workspace, so it is moved last.
        staging.ledger.rename(backup.ledger)
    notes = []
    if not version_count:
        notes.append(f"{repository.root} has no model; set `models` to copy another repository")
    return BackupResult(folder=str(output_directory), versions=version_count, notes=notes)


def prune_workspace(
    cache_directory: Path, repository: ModelRepository, keep_count: int, cache_days: float
) -> PruneResult:
    """Delete old model versions, unused cache entries and abandoned temporary files.

    Args:
        cache_directory: The root of the score cache.
        repository: The models to prune.
        keep_count: The number of versions to keep per model, as in `ModelRepository.prune`.
        cache_days: Cache entries that were unused for more days than this are deleted.
    """
    require_range("keep", keep_count, 1, 10**6)
    require_range("cache_days", cache_days, 0, 10**6)
    removed_versions = [
        f"{name}:{version}"
        for name in repository.list_names()
        for version in repository.prune_versions(name, keep_count)
    ]
    removed_bytes = _prune_cache(cache_directory, cache_days)
    _remove_abandoned_files(
        [*repository.root.glob("*/.*draft*"), *cache_directory.rglob(".*.draft")]
    )
    return PruneResult(versions=removed_versions, cache_bytes=removed_bytes)


def _prune_cache(cache_directory: Path, cache_days: float) -> int:
    """Delete the entries older than `cache_days`, and return the size of their shards in bytes."""
    entries = [entry for entry in cache_directory.glob("*/*/") if _is_older_than(entry, cache_days)]
    shard_bytes = sum(shard.stat().st_size for entry in entries for shard in entry.rglob("*.arrow"))
    for entry in entries:
        shutil.rmtree(entry)
    return shard_bytes


def _remove_abandoned_files(temporary_paths: list[Path]) -> None:
    """Delete the paths that killed processes left behind. No live write takes a whole day."""
    for path in temporary_paths:
        with suppress(FileNotFoundError):
            if not _is_older_than(path, days=1):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _is_older_than(path: Path, days: float) -> bool:
    return time.time() - path.stat().st_mtime > days * _SECONDS_PER_DAY
