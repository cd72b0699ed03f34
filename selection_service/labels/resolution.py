"""Resolution of each submitted label to a scene, and to that scene's pixel coordinates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from selection_service.labels.name_matching import match_scenes
from selection_service.labels.scene_index import PickIndex, ResolvedLabel, SceneIndex
from selection_service.labels.shapes import clip_to_scene, validate_shapes
from selection_service.labels.submission import PICK_ID_PATTERN, Label, ListedImage, Submission
from selection_service.ledger.annotations import split_into_chunks
from selection_service.ledger.picks import Pick
from selection_service.ledger.scenes import StoredScene
from skysift_core.errors import AmbiguousLabelsError, UnmatchedLabelsError
from skysift_core.geometry.polygons import repair_geometries
from skysift_core.imagery.georeferencing import (
    compute_scene_outline,
    transform_shapes_to_map,
    transform_shapes_to_pixels,
)
from skysift_core.imagery.grid import Window
from skysift_core.imagery.scene import Scene

_MIN_AREA_PIXELS = 0.001
# Georeferenced images that cover this fraction of a scene count as listing the whole scene.
_MIN_FULL_COVERAGE = 0.99


@dataclass
class LabelResolution:
    """The scenes and picks that the labels and listed images of a submission refer to.

    Attributes:
        resolved_labels: One entry for each label and scene that it lies on.
        unmatched_labels: The labels that lie on none of the scenes.
        listed_scene_ids: The scenes that the file lists as fully reviewed.
        partly_reviewed_scene_ids: The scenes that the file covers only in part.
        listed_chip_names: The image name under which each pick's chip is listed, by pick id.
        partly_reviewed_pick_ids: The picks whose chips are listed as partly reviewed.
    """

    resolved_labels: list[ResolvedLabel] = field(default_factory=list)
    unmatched_labels: list[Label] = field(default_factory=list)
    listed_scene_ids: set[int] = field(default_factory=set)
    partly_reviewed_scene_ids: set[int] = field(default_factory=set)
    listed_chip_names: dict[str, str] = field(default_factory=dict)
    partly_reviewed_pick_ids: set[str] = field(default_factory=set)


class _Target(NamedTuple):
    """The scene, or the chip of a pick, that a name in the label file refers to."""

    stored_scene: StoredScene
    pick: Pick | None = None

    @property
    def window(self) -> Window:
        scene = self.stored_scene.scene
        return self.pick.chip if self.pick else Window(0, 0, scene.width, scene.height)


class _GeoreferencedImage(NamedTuple):
    """A listed image with its own georeferencing, and the scenes that it may overlap."""

    raster: Scene
    scene_index: SceneIndex


def resolve_labels(
    submission: Submission,
    scenes: list[StoredScene],
    other_scenes: list[StoredScene],
    picks: list[Pick],
) -> LabelResolution:
    """Validate the labels of `submission`, and convert them to the pixels of `scenes`.

    Args:
        submission: The label file.
        scenes: The scenes that may receive labels.
        other_scenes: The workspace's remaining scenes. An image name that matches one of them best
            is unmatched.
        picks: The picks on `scenes` that labels may name.
    """
    return _LabelResolver(submission, scenes, other_scenes, picks).run()


class _LabelResolver:
    def __init__(
        self,
        submission: Submission,
        scenes: list[StoredScene],
        other_scenes: list[StoredScene],
        picks: list[Pick],
    ) -> None:
        self._submission = submission
        self._resolution = LabelResolution()
        self._scenes_by_id = {stored_scene.id: stored_scene for stored_scene in scenes}
        self._other_scenes = other_scenes
        self._picks_by_id = {pick.id: pick for pick in picks}
        self._scene_index = SceneIndex(scenes, submission)
        self._pick_index = PickIndex(picks)

        image_names = {image.name for image in submission.images}
        image_names |= {label.image for label in submission.labels}
        self._targets_by_image = self._match_targets(image_names, exact_matches={})
        # A label's `scene` is looked up exactly first, since one name can be a suffix of another.
        self._targets_by_scene_name = self._match_targets(
            {label.scene for label in submission.labels},
            exact_matches={stored_scene.scene.name: stored_scene for stored_scene in scenes},
        )

    def run(self) -> LabelResolution:
        # Labels with the same target and coordinate system are transformed together.
        groups: defaultdict[tuple[str, str, str, str, bool], list[Label]] = defaultdict(list)
        for label in self._submission.labels:
            groups[label.image, label.pick, label.scene, label.crs, label.relative].append(label)
        georeferenced_images = self._register_listed_images()
        for (image_name, pick_id, scene_name, declared_crs, _), group in groups.items():
            if image_name:
                target = self._targets_by_image.get(image_name)
            elif pick_id:
                target = self._find_pick_target(pick_id)
            else:
                target = self._targets_by_scene_name.get(scene_name)
            for labels in split_into_chunks(group):
                if image_name in georeferenced_images:
                    self._resolve_on_georeferenced_image(labels, georeferenced_images[image_name])
                elif target:
                    self._resolve_on_target(labels, target)
                elif image_name or pick_id or scene_name:
                    self._resolution.unmatched_labels += labels
                else:
                    self._resolve_on_map(labels, declared_crs)
        return self._resolution

    def _match_targets(
        self, names: set[str], exact_matches: dict[str, StoredScene]
    ) -> dict[str, _Target]:
        """Match each name exactly, or else as a pick id, or else as a scene's file name."""
        targets = {}
        for name in names:
            if name in exact_matches:
                targets[name] = _Target(exact_matches[name])
            elif target := self._find_pick_target(name):
                targets[name] = target
        remaining_names = sorted(names - targets.keys() - {""})
        scenes_by_name = match_scenes(
            remaining_names, list(self._scenes_by_id.values()), self._other_scenes, self._submission
        )
        return targets | {name: _Target(scene) for name, scene in scenes_by_name.items()}

    def _find_pick_target(self, name: str) -> _Target | None:
        """Return the pick whose id occurs in `name`, if any."""
        match = PICK_ID_PATTERN.search(name.lower())
        pick = self._picks_by_id.get(match[0]) if match else None
        return _Target(self._scenes_by_id[pick.scene_id], pick) if pick else None

    def _register_listed_images(self) -> dict[str, _GeoreferencedImage]:
        """Record the scenes and picks that the file lists, and return its georeferenced images."""
        georeferenced_images = {}
        footprints_by_scene = defaultdict[int, list[BaseGeometry]](list)
        for image in self._submission.images:
            target = self._targets_by_image.get(image.name)
            scene_index = (
                SceneIndex([target.stored_scene], self._submission) if target else self._scene_index
            )
            if image.crs and scene_index.scenes:
                crs = scene_index.resolve_crs(image.crs)
                raster = Scene(
                    name=image.name,
                    path="",
                    width=image.width,
                    height=image.height,
                    bands=1,
                    dtype="",
                    crs=crs,
                    transform=image.transform,
                )
                georeferenced_images[image.name] = _GeoreferencedImage(raster, scene_index)
                outline = np.array([shapely.Polygon(compute_scene_outline(raster, crs))])
                for stored_scene, _ in scene_index.find_candidate_scenes(outline, crs):
                    footprint = transform_shapes_to_pixels(outline, crs, stored_scene.scene)
                    footprints_by_scene[stored_scene.id].extend(repair_geometries(footprint))
            elif target:
                self._register_named_image(image, target)
        for scene_id, footprints in footprints_by_scene.items():
            scene = self._scenes_by_id[scene_id].scene
            scene_box = shapely.box(0, 0, scene.width, scene.height)
            covered_area = shapely.union_all(footprints).intersection(scene_box).area
            if covered_area >= _MIN_FULL_COVERAGE * scene_box.area:
                self._resolution.listed_scene_ids.add(scene_id)
            else:
                self._resolution.partly_reviewed_scene_ids.add(scene_id)
        return georeferenced_images

    def _register_named_image(self, image: ListedImage, target: _Target) -> None:
        resolution, window = self._resolution, target.window
        if image.width and (image.width, image.height) != (window.width, window.height):
            raise self._submission.build_error(
                UnmatchedLabelsError,
                f"{image.name!r} is listed as {image.width} x {image.height} px but is "
                f"{window.width} x {window.height} px; export the labels without resizing",
            )
        if not target.pick:
            if image.partly_reviewed:
                resolution.partly_reviewed_scene_ids.add(target.stored_scene.id)
            else:
                resolution.listed_scene_ids.add(target.stored_scene.id)
            return
        if image.partly_reviewed:
            resolution.partly_reviewed_pick_ids.add(target.pick.id)
        first_name = resolution.listed_chip_names.setdefault(target.pick.id, image.name)
        if first_name != image.name:
            raise self._submission.build_error(
                AmbiguousLabelsError,
                f"both {first_name!r} and {image.name!r} are the chip of {target.pick.id}; "
                "export each chip once, without augmentation",
            )

    def _resolve_on_target(self, labels: Sequence[Label], target: _Target) -> None:
        """Resolve `labels`, which all name `target` and share one coordinate system."""
        scene, pick = target.stored_scene.scene, target.pick
        first_label = labels[0]
        is_on_map = scene.crs and not first_label.image
        crs = self._scene_index.resolve_crs(first_label.crs) if is_on_map else ""
        labels, shapes = validate_shapes(labels, self._submission, crs)
        if crs:
            shapes = repair_geometries(transform_shapes_to_pixels(shapes, crs, scene))
        if first_label.image and first_label.relative:
            image_size = target.window.width, target.window.height
            shapes = shapely.transform(shapes, partial(np.multiply, image_size))
        if first_label.image and pick:
            shapes = shapely.transform(shapes, partial(np.add, (pick.chip.col, pick.chip.row)))

        if first_label.image:
            expected_units = "the image's pixels"
        elif scene.crs:
            expected_units = "the file's CRS"
        else:
            expected_units = "the scene's pixels, with y pointing down"
        remedy = f"check that its coordinates are in {expected_units}"
        labels, shapes = self._submission.drop_invalid_labels(
            labels,
            shapes,
            (shapely.area(shapes) < _MIN_AREA_PIXELS) & ~shapely.is_empty(shapes),
            cause="the geometry is far smaller than a pixel",
            remedy=remedy,
        )
        shapes = clip_to_scene(shapes, scene.width, scene.height)
        is_visible = shapely.area(shapes) > 0
        target_name = f"{scene.name} ({scene.width} x {scene.height} px)"
        if pick:
            is_visible &= shapely.intersects(shapely.box(*pick.chip.bounds), shapes)
            target_name = f"the chip of {pick.id}"
        labels, shapes = self._submission.drop_invalid_labels(
            labels,
            shapes,
            ~is_visible,
            cause=f"the geometry lies outside {target_name}",
            remedy=remedy,
        )
        scene_id = target.stored_scene.id
        self._resolution.resolved_labels += [
            ResolvedLabel(label, scene_id, wkb, pick)
            for label, wkb in zip(labels, shapely.to_wkb(shapes), strict=True)
        ]

    def _resolve_on_georeferenced_image(
        self, labels: Sequence[Label], image: _GeoreferencedImage
    ) -> None:
        """Resolve `labels` that are in the pixels of `image`."""
        labels, shapes = validate_shapes(labels, self._submission)
        shapes = transform_shapes_to_map(shapes, image.raster, image.raster.crs)
        self._resolve_by_location(labels, shapes, image.raster.crs, image.scene_index)

    def _resolve_on_map(self, labels: Sequence[Label], declared_crs: str) -> None:
        """Resolve `labels` that are in map coordinates and name no image, pick or scene."""
        if not self._scene_index.scenes:
            raise self._submission.build_error(
                UnmatchedLabelsError,
                "the scenes are not georeferenced; give the label a 'scene' or 'pick' property",
                labels[0],
            )
        crs = self._scene_index.resolve_crs(declared_crs)
        labels, shapes = validate_shapes(labels, self._submission, crs)
        self._resolve_by_location(labels, shapes, crs, self._scene_index)

    def _resolve_by_location(
        self, labels: Sequence[Label], shapes: np.ndarray, crs: str, scene_index: SceneIndex
    ) -> None:
        for label, parts in scene_index.locate_labels(labels, shapes, crs, self._pick_index):
            self._resolution.resolved_labels += parts
            if not parts:
                self._resolution.unmatched_labels.append(label)
