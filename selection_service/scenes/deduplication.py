"""Detection of copied and moved scenes, so that a test scene cannot reappear in the pool."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from selection_service.ledger.scenes import StoredScene
from skysift_core.enums import Split
from skysift_core.imagery.fingerprints import compute_fingerprint
from skysift_core.imagery.storage import map_paths, parse_path

# Many mostly empty scenes can share a fingerprint, and comparing all pairs takes quadratic time.
_MAX_COMPARISONS = 8
_BLOCK_BYTES = 8 << 20


@dataclass
class SceneFile:
    """A file that a request names, and the scene that it is a copy of.

    Attributes:
        path: The resolved path.
        listed_path: The path as the user gave it, with symbolic links unresolved.
        canonical_path: The path under which the scene is, or will be, registered.
        is_moved: Whether the file at `canonical_path` no longer exists.
    """

    path: str
    listed_path: str
    canonical_path: str
    is_moved: bool = False


def deduplicate_files(
    listed_paths: dict[str, str], stored_scenes: list[StoredScene], split: Split
) -> list[SceneFile]:
    """Return one entry for each distinct scene among the files.

    Files with equal content are one scene if their names are also equal, or if they would be in
    different splits. Within a split, equal files with different names are separate scenes.

    Args:
        listed_paths: The listed path of each file, by resolved path.
        stored_scenes: All scenes of the workspace.
        split: The split that the files are added to.
    """
    paths_by_content_and_name = defaultdict(list)
    other_split_paths_by_content = defaultdict(list)
    for stored_scene in stored_scenes:
        scene, file_name = stored_scene.scene, Path(stored_scene.listed_path).name
        paths_by_content_and_name[scene.fingerprint, file_name].append(scene.path)
        if scene.split != split:
            other_split_paths_by_content[scene.fingerprint].append(scene.path)
    stored_paths = {stored_scene.scene.path for stored_scene in stored_scenes}
    new_paths = {path: path for path in listed_paths if path not in stored_paths}
    fingerprints = dict(zip(new_paths, map_paths(compute_fingerprint, new_paths), strict=True))

    files: dict[str, SceneFile] = {}
    for path, listed_path in listed_paths.items():
        file = SceneFile(path, listed_path, canonical_path=path)
        if fingerprint := fingerprints.get(path):
            same_name_paths = paths_by_content_and_name[fingerprint, Path(listed_path).name]
            other_split_paths = other_split_paths_by_content[fingerprint]
            candidates = same_name_paths[:_MAX_COMPARISONS] + other_split_paths[:_MAX_COMPARISONS]
            for candidate in candidates:
                is_moved = not parse_path(candidate).exists() and candidate not in files
                if is_moved or (parse_path(candidate).is_file() and _is_copy(path, candidate)):
                    file = SceneFile(path, listed_path, canonical_path=candidate, is_moved=is_moved)
                    break
            else:
                same_name_paths.append(path)
        files.setdefault(file.canonical_path, file)
    return list(files.values())


def _is_copy(path: str, other_path: str) -> bool:
    """Return whether the two files have identical bytes."""
    with parse_path(path).open("rb") as file, parse_path(other_path).open("rb") as other_file:
        while (block := file.read(_BLOCK_BYTES)) == other_file.read(_BLOCK_BYTES):
            if not block:
                return True
    return False
