"""Matching of the image names in a label file to scenes, although tools rename and move images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

from selection_service.labels.submission import Submission
from selection_service.ledger.scenes import StoredScene
from skysift_core.errors import AmbiguousLabelsError

# Group 1 is the stem without Label Studio's upload prefix, and without the suffix of a Roboflow
# export or of a mask file.
_DECORATED_STEM = re.compile(
    r"(?:[0-9a-f]{8}-)?(.+?)"
    r"(?:(?:_(?:jpe?g|png|tiff?|jp2))?\.rf\.[0-9a-z]+|[-_. ](?:masks?|labels?|gt|seg))?",
    re.DOTALL,
)


class _Similarity(NamedTuple):
    """The similarity of two paths with matching stems. The fields are in order of priority."""

    common_directory_count: int
    has_same_suffix: bool
    has_same_case: bool


def match_scenes(
    names: Iterable[str],
    scenes: list[StoredScene],
    other_scenes: list[StoredScene],
    submission: Submission,
) -> dict[str, StoredScene]:
    """Return the best match among `scenes` for each of `names` that has one.

    A name is omitted if it matches one of `other_scenes` better.

    Raises:
        AmbiguousLabelsError: A name matches two scenes equally well, or a scene two names.
    """
    eligible_scenes = set(scenes)
    scenes_by_stem = defaultdict(list)
    for stored_scene in scenes + other_scenes:
        path_parts = _split_path(stored_scene.listed_path)
        scenes_by_stem[_get_stem(path_parts[0])].append((path_parts, stored_scene))

    names_by_scene = defaultdict(list)
    for name in names:
        name_parts = _split_path(name)
        stems = _generate_candidate_stems(name_parts[0])
        candidates = next((scenes_by_stem[stem] for stem in stems if stem in scenes_by_stem), [])
        scored_scenes = [
            (_compute_similarity(name_parts, path_parts), stored_scene)
            for path_parts, stored_scene in candidates
        ]
        best_similarity = max((similarity for similarity, _ in scored_scenes), default=None)
        best_scenes = [
            stored_scene
            for similarity, stored_scene in scored_scenes
            if similarity == best_similarity and stored_scene in eligible_scenes
        ]
        if len(best_scenes) > 1:
            raise submission.build_error(
                AmbiguousLabelsError,
                f"{name!r} matches both {best_scenes[0].listed_path} and "
                f"{best_scenes[1].listed_path}; include the directory in the image name",
            )
        if best_similarity and best_scenes:
            names_by_scene[best_scenes[0]].append((best_similarity, name))

    return {
        name: stored_scene
        for stored_scene, scored_names in names_by_scene.items()
        for name in _select_scene_names(stored_scene, scored_names, submission)
    }


def _select_scene_names(
    stored_scene: StoredScene, scored_names: list[tuple[_Similarity, str]], submission: Submission
) -> Iterator[str]:
    """Yield the name that matches `stored_scene` best, and the same name without a suffix."""
    (best_similarity, best_name), *other_names = sorted(scored_names, reverse=True)
    yield best_name
    for similarity, name in other_names:
        file_name, *directories = _split_path(name)
        if directories == _split_path(best_name)[1:] and "." not in file_name:
            yield name
        elif similarity == best_similarity:
            raise submission.build_error(
                AmbiguousLabelsError,
                f"both {best_name!r} and {name!r} match {stored_scene.listed_path}; "
                "put the scene in a directory with the name that the label file uses",
            )


def _split_path(path: str) -> list[str]:
    """Return the components of `path` in reverse order, so that the file name comes first."""
    # A Windows path accepts both slashes and backslashes.
    parts = PureWindowsPath(unicodedata.normalize("NFC", path.strip())).parts
    return list(reversed(parts)) or [""]


def _get_stem(file_name: str) -> str:
    """Return the case-folded `file_name` without its last suffix."""
    return (file_name.rpartition(".")[0] or file_name).casefold()


def _generate_candidate_stems(file_name: str) -> Iterator[str]:
    """Yield the stems that the scene of `file_name` may have, the most likely first."""
    yield file_name.casefold()
    stem = _get_stem(file_name)
    yield stem
    if match := _DECORATED_STEM.fullmatch(stem):
        yield stem[: match.end(1)]
        yield match[1]


def _compute_similarity(name_parts: list[str], path_parts: list[str]) -> _Similarity:
    """Compare two results of `_split_path`."""
    common_directory_count = 0
    for name_directory, path_directory in zip(name_parts[1:], path_parts[1:], strict=False):
        if name_directory.casefold() != path_directory.casefold():
            break
        common_directory_count += 1
    return _Similarity(
        common_directory_count,
        has_same_suffix=name_parts[0].casefold() == path_parts[0].casefold(),
        has_same_case=name_parts[0] == path_parts[0],
    )
