"""Relocation of registered scenes whose directory has moved."""

import os
from pathlib import Path

from selection_service.ledger.database import Ledger, ResponseFields
from selection_service.ledger.scenes import load_scenes, update_scenes
from selection_service.scenes.imagery_roots import ImageryRoots, parse_absolute_path
from skysift_core.errors import (
    DuplicateSceneError,
    InvalidPathError,
    SceneNotFoundError,
)
from skysift_core.imagery.fingerprints import matches_fingerprint


def relocate_scenes(
    ledger: Ledger, roots: ImageryRoots, old_directory: str, new_directory: str
) -> ResponseFields:
    """Point the scenes under `old_directory` to the same relative paths under `new_directory`.

    Nothing changes unless every one of them exists there with the same fingerprint.

    Returns:
        The fields of `RelocateScenesResponse`.
    """
    old_root = Path(os.path.normpath(parse_absolute_path(old_directory)))
    new_root = Path(os.path.normpath(parse_absolute_path(new_directory)))
    with ledger.begin_read() as connection:
        stored_scenes = load_scenes(connection)

    new_paths_by_id = {}
    for stored_scene in stored_scenes:
        aliases = Path(stored_scene.listed_path), Path(stored_scene.scene.path)
        old_path = next((alias for alias in aliases if alias.is_relative_to(old_root)), None)
        if old_path is None:
            continue
        listed_path = str(new_root / old_path.relative_to(old_root))
        [path] = roots.list_scene_files([listed_path]).files
        if not matches_fingerprint(path, stored_scene.scene.fingerprint):
            raise InvalidPathError(
                f"{listed_path} differs from the scene that was added as {old_path}; "
                "copy the original there"
            )
        new_paths_by_id[stored_scene.id] = path, listed_path
    if not new_paths_by_id:
        example = f" (one scene is {stored_scenes[0].listed_path})" if stored_scenes else ""
        raise SceneNotFoundError(
            f"no scene is under {old_root}{example}; give the directory as it was added"
        )

    with ledger.begin_write() as connection:
        used_paths = {
            stored_scene.scene.path
            for stored_scene in load_scenes(connection)
            if stored_scene.id not in new_paths_by_id
        }
        for scene_id, (path, listed_path) in new_paths_by_id.items():
            if path in used_paths:
                raise DuplicateSceneError(
                    f"{path} is already registered as another scene; choose another directory"
                )
            used_paths.add(path)
            update_scenes(connection, [scene_id], path=path, listed_path=listed_path)
    return {"relocated": len(new_paths_by_id)}
