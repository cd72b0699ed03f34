"""Assignment of scenes to the pool, validation and test splits."""

import hashlib

from selection_service.ledger.database import Connection
from selection_service.ledger.label_records import load_scene_ids_with_objects
from selection_service.ledger.scenes import StoredScene, load_scenes, update_scenes
from skysift_core.enums import Split
from skysift_core.errors import SplitConflictError

_SCENES_PER_VALIDATION_SCENE = 5


def assign_split(
    connection: Connection, scenes: list[StoredScene], split: Split, used_scene_ids: set[int]
) -> None:
    """Move `scenes` to `split`. A scene that was set aside does not move back to the pool.

    Raises:
        SplitConflictError: A scene in `used_scene_ids` would change its split. Such a scene has
            labels or picks, so a model may have been trained or evaluated on it.
    """
    moving_scenes = [
        stored_scene
        for stored_scene in scenes
        if stored_scene.scene.split != split
        and not (stored_scene.set_aside and split == Split.POOL)
    ]
    for stored_scene in moving_scenes:
        if stored_scene.id in used_scene_ids:
            scene = stored_scene.scene
            raise SplitConflictError(
                f"{scene.name} already has labels or picks as a {scene.split} scene, "
                f"so neither it nor a copy can become a {split} scene; "
                "omit it, or use another workspace"
            )
    update_scenes(connection, (stored_scene.id for stored_scene in moving_scenes), split=split)
    if split == Split.VALIDATION:
        update_scenes(connection, (stored_scene.id for stored_scene in scenes), set_aside=False)


def update_automatic_validation(
    connection: Connection, unused_scenes: list[StoredScene]
) -> list[str]:
    """Set aside a fifth of the reviewed scenes for validation, and return notes on the changes.

    Only `unused_scenes`, on which no model can have trained, are eligible. Once the user provides
    a reviewed validation scene, the scenes that were set aside return to the pool.
    """
    reviewed_scenes = load_scenes(
        connection, splits=[Split.POOL, Split.VALIDATION], reviewed_only=True
    )
    set_aside_ids = [stored_scene.id for stored_scene in reviewed_scenes if stored_scene.set_aside]
    has_explicit_validation = any(
        stored_scene.scene.split == Split.VALIDATION and not stored_scene.set_aside
        for stored_scene in reviewed_scenes
    )
    if has_explicit_validation:
        if not set_aside_ids:
            return []
        update_scenes(connection, set_aside_ids, split=Split.POOL, set_aside=False)
        return [f"{len(set_aside_ids)} scene(s) that were set aside are now used for training"]

    trainable_ids = load_scene_ids_with_objects(connection) & {
        stored_scene.id
        for stored_scene in reviewed_scenes
        if stored_scene.scene.split == Split.POOL
    }
    # Sorting by a hash of the name is pseudo-random, and independent of the order of the request.
    candidates = sorted(
        (stored_scene for stored_scene in unused_scenes if stored_scene.id in trainable_ids),
        key=lambda stored_scene: hashlib.sha256(stored_scene.scene.name.encode()).digest(),
    )
    missing_count = len(reviewed_scenes) // _SCENES_PER_VALIDATION_SCENE - len(set_aside_ids)
    selected_count = max(0, min(missing_count, len(trainable_ids) // 2))
    selected_ids = [stored_scene.id for stored_scene in candidates[:selected_count]]
    if not selected_ids:
        return []
    update_scenes(connection, selected_ids, split=Split.VALIDATION, set_aside=True)
    return [f"{len(selected_ids)} reviewed scene(s) were set aside for validation"]
