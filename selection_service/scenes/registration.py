"""Registration of scenes in the ledger, optionally with labels that cover them fully."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

from selection_service.labels.classes import define_classes
from selection_service.labels.scene_import import import_scene_labels
from selection_service.labels.submission import Submission
from selection_service.ledger.database import (
    Connection,
    IdempotencyKey,
    Ledger,
    ResponseFields,
    increment_revision,
)
from selection_service.ledger.label_records import load_ever_labelled_scene_ids
from selection_service.ledger.picks import load_unreleased_picks
from selection_service.ledger.scenes import StoredScene, insert_scenes, load_scenes, update_scenes
from selection_service.ledger.settings import Settings, load_settings, save_settings
from selection_service.scenes.deduplication import SceneFile, deduplicate_files
from selection_service.scenes.imagery_roots import ImageryRoots
from selection_service.scenes.inspection import (
    GSD_RANGE,
    MAX_NATIVE_TILE_SIZE,
    SceneInspector,
    SceneOptions,
    assign_unique_name,
    require_compatible_pixels,
)
from selection_service.scenes.splits import assign_split, update_automatic_validation
from skysift_core.enums import Split
from skysift_core.errors import (
    InvalidOptionError,
    LimitExceededError,
    SceneChangedError,
    SettingsConflictError,
    require_range,
)
from skysift_core.imagery.scene import Scene
from skysift_core.limits import INPUT_STRIDE
from skysift_core.models.tensor_contract import MAX_TILE_SIZE

MAX_TILES = 200_000_000
"""The largest number of tiles in a workspace."""
_MIN_TILE_SIZE = 64

type _InspectedFiles = dict[str, tuple[SceneFile, Scene]]
"""Each file of a request with its metadata, by canonical path."""


@dataclass
class AddScenesCommand:
    """The arguments of `add_scenes`.

    Attributes:
        paths: The absolute paths of scenes and directories.
        split: The split to assign. By default a new scene joins the pool, and a registered
            scene keeps its split.
        tile_size: `Settings.tile_size`, which is fixed once the workspace has a scene.
        scale: `Settings.scale`, which is fixed likewise.
        gsd: `Settings.gsd`, which is fixed likewise.
        classes: The classes to define for the workspace.
        submission: The labels of the scenes, if any.
        options: The options for reading the scenes.
        accept_changed: Whether to accept new pixels in a scene that has labels or picks.
        except_paths: The files to skip when directories are searched.
    """

    paths: list[str]
    split: Split | None = None
    tile_size: int | None = None
    scale: float | None = None
    gsd: float | None = None
    classes: list[str] = field(default_factory=list)
    submission: Submission | None = None
    options: SceneOptions = field(default_factory=SceneOptions)
    accept_changed: bool = False
    except_paths: list[str] = field(default_factory=list)


def add_scenes(
    ledger: Ledger, roots: ImageryRoots, command: AddScenesCommand, key: IdempotencyKey
) -> ResponseFields:
    """Register the scenes and labels in one transaction, and return `AddScenesResponse` fields."""
    listing = roots.list_scene_files(command.paths, command.except_paths)
    with ledger.begin_read() as connection:
        expected_settings = load_settings(connection)
        stored_scenes = load_scenes(connection)
    _apply_tiling(expected_settings, command)

    # Opening scenes is slow, so it happens before the ledger is locked.
    files = deduplicate_files(listing.files, stored_scenes, command.split or Split.POOL)
    scenes_by_path = {stored_scene.scene.path: stored_scene.scene for stored_scene in stored_scenes}
    inspector = SceneInspector(roots, expected_settings, command.options)
    scenes = inspector.inspect_files(
        [(file.path, file.listed_path, scenes_by_path.get(file.canonical_path)) for file in files]
    )
    inspected_files = {
        file.canonical_path: (file, scene) for file, scene in zip(files, scenes, strict=True)
    }

    def write_scenes(connection: Connection) -> ResponseFields:
        settings = load_settings(connection)
        if settings.bands and (
            settings.gsd != expected_settings.gsd
            or settings.native_tile_size != expected_settings.native_tile_size
        ):
            raise SettingsConflictError(
                "another client has just set the tile size or resolution of this workspace; "
                "repeat the request"
            )
        _apply_tiling(settings, command)
        settings.band_choices |= inspector.band_choices
        response = _register_scenes(connection, command, settings, inspected_files)
        return response | {"notes": listing.notes + inspector.get_notes() + response["notes"]}

    return ledger.write_once(key, write_scenes)


def _apply_tiling(settings: Settings, command: AddScenesCommand) -> None:
    """Copy the tile size, scale and GSD of `command` to `settings`, and validate them."""
    if command.gsd is not None:
        require_range("gsd", command.gsd, *GSD_RANGE)
    for name in ("tile_size", "scale", "gsd"):
        requested, current = getattr(command, name), getattr(settings, name)
        if requested is None or requested == current:
            continue
        if settings.bands:  # The workspace has scenes.
            current_text = f"{current:g}" if current else "none"
            raise SettingsConflictError(
                f"`{name}` is {requested:g}, but this workspace uses {current_text}; "
                "omit it, or use another workspace"
            )
        setattr(settings, name, requested)
    require_range("tile_size", settings.tile_size, _MIN_TILE_SIZE, MAX_TILE_SIZE)
    if settings.tile_size % INPUT_STRIDE:
        raise InvalidOptionError(
            f"`tile_size` is {settings.tile_size}; give a multiple of {INPUT_STRIDE}"
        )
    require_range("scale", settings.scale, round(settings.tile_size / MAX_NATIVE_TILE_SIZE, 4), 1)
    if settings.gsd and settings.scale != 1:
        raise InvalidOptionError("`gsd` and `scale` both set the resolution; set only one")


def _register_scenes(
    connection: Connection,
    command: AddScenesCommand,
    settings: Settings,
    inspected_files: _InspectedFiles,
) -> ResponseFields:
    stored_scenes = load_scenes(connection)
    previous_class_count = len(settings.classes)
    native_tile_size = settings.native_tile_size
    used_scene_ids = {pick.scene_id for pick in load_unreleased_picks(connection)}
    used_scene_ids |= load_ever_labelled_scene_ids(connection)
    for file, scene in inspected_files.values():
        require_compatible_pixels(scene, file.listed_path, settings)

    existing_scenes: list[StoredScene] = []
    other_scenes: list[StoredScene] = []
    for stored_scene in stored_scenes:
        is_requested = stored_scene.scene.path in inspected_files
        (existing_scenes if is_requested else other_scenes).append(stored_scene)
    existing_scenes, notes = _update_existing_scenes(
        connection, command, existing_scenes, inspected_files, used_scene_ids, native_tile_size
    )
    new_scenes = _build_new_scenes(inspected_files, stored_scenes)
    if _count_tiles(other_scenes + existing_scenes + new_scenes, native_tile_size) > MAX_TILES:
        raise LimitExceededError(
            f"the workspace would have more than {MAX_TILES:,} tiles; "
            "divide the scenes between several workspaces"
        )
    insert_scenes(connection, new_scenes, native_tile_size)
    if new_scenes:
        increment_revision(connection)

    if command.classes:
        notes += define_classes(settings, command.classes, command.submission)
    # With labels, the split applies only to the scenes that they mark as reviewed.
    target_scenes = existing_scenes + new_scenes
    label_response: ResponseFields = {"notes": []}
    if command.submission:
        target_scenes, label_response = import_scene_labels(
            connection, settings, command.submission, target_scenes, other_scenes
        )
    if command.split:
        assign_split(connection, target_scenes, command.split, used_scene_ids)
    if command.submission:
        unused_scenes = [
            stored_scene for stored_scene in target_scenes if stored_scene.id not in used_scene_ids
        ]
        notes += update_automatic_validation(connection, unused_scenes)
    save_settings(connection, settings)
    return label_response | {
        "added": len(new_scenes),
        "already_known": len(existing_scenes),
        "tiles": _count_tiles(new_scenes, native_tile_size),
        "new_classes": settings.classes[previous_class_count:],
        "notes": notes + label_response["notes"],
    }


def _update_existing_scenes(
    connection: Connection,
    command: AddScenesCommand,
    existing_scenes: list[StoredScene],
    inspected_files: _InspectedFiles,
    used_scene_ids: set[int],
    native_tile_size: int,
) -> tuple[list[StoredScene], list[str]]:
    """Update the scenes whose files moved or changed, and return `existing_scenes` with notes."""
    updated_scenes = []
    moved_count = changed_count = 0
    for stored_scene in existing_scenes:
        previous = stored_scene.scene
        file, scene = inspected_files[previous.path]
        if file.path != previous.path and not file.is_moved:
            scene = previous  # The file is a copy, and the original still exists.
        scene = replace(scene, name=previous.name, split=previous.split)
        if replace(scene, path=previous.path) != previous:
            changed_count += 1
            if stored_scene.id in used_scene_ids:
                _require_same_pixels(previous, scene, native_tile_size, command.accept_changed)
        if scene != previous:
            if file.is_moved:
                moved_count += 1
            update_scenes(
                connection,
                [stored_scene.id],
                **asdict(scene),
                listed_path=file.listed_path,
                tiles=len(scene.get_grid(native_tile_size)),
            )
        updated_scenes.append(replace(stored_scene, scene=scene, listed_path=file.listed_path))

    notes = []
    if moved_count:
        notes.append(f"{moved_count} scene(s) had moved, and are read from their new paths")
    if changed_count:
        increment_revision(connection)
        notes.append(f"{changed_count} scene(s) had changed, and their metadata was updated")
    return updated_scenes, notes


def _require_same_pixels(
    previous: Scene, current: Scene, native_tile_size: int, accept_changed: bool
) -> None:
    """Reject a change that invalidates labels and picks, which are stored in pixel coordinates."""
    if current.get_grid(native_tile_size) != previous.get_grid(native_tile_size):
        raise SceneChangedError(
            f"the size or resolution of {current.path} has changed since it received labels or "
            "picks; restore the original, and add the new file under another name"
        )
    has_same_content = (
        current.fingerprint == previous.fingerprint
        and current.band_numbers == previous.band_numbers
    )
    if not has_same_content and not accept_changed:
        raise SceneChangedError(
            f"{current.path} or its `bands` has changed since it received labels or picks; "
            "restore the original, or set `accept_changed` if they still lie on the same pixels"
        )


def _build_new_scenes(
    inspected_files: _InspectedFiles, stored_scenes: list[StoredScene]
) -> list[StoredScene]:
    """Assign an id and a unique name to each of `inspected_files` that is not registered yet."""
    used_names = {stored_scene.scene.name for stored_scene in stored_scenes}
    stored_paths = {stored_scene.scene.path for stored_scene in stored_scenes}
    first_id = max((stored_scene.id for stored_scene in stored_scenes), default=0) + 1
    new_files = (entry for path, entry in inspected_files.items() if path not in stored_paths)
    return [
        StoredScene(
            id=scene_id,
            scene=replace(scene, name=assign_unique_name(file.listed_path, file.path, used_names)),
            listed_path=file.listed_path,
        )
        for scene_id, (file, scene) in enumerate(new_files, first_id)
    ]


def _count_tiles(scenes: Iterable[StoredScene], native_tile_size: int) -> int:
    return sum(len(stored_scene.scene.get_grid(native_tile_size)) for stored_scene in scenes)
