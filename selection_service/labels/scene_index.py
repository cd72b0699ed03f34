"""Spatial indexes that locate labels in map coordinates on scenes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from selection_service.labels.shapes import clip_to_scene
from selection_service.labels.submission import SCENES_CRS, Label, Submission
from selection_service.ledger.picks import Pick
from selection_service.ledger.scenes import StoredScene
from skysift_core.errors import AmbiguousLabelsError, InvalidArgumentError, InvalidCrsError
from skysift_core.geometry.polygons import repair_geometries
from skysift_core.imagery.georeferencing import (
    LON_LAT,
    compute_scene_envelope,
    is_same_crs,
    parse_crs,
    transform_shapes_to_pixels,
)

# The area fractions of one label on several scenes add up to more only if the scenes overlap.
_MAX_TOTAL_AREA_FRACTION = 1.05
# Rounding leaves a sliver on the adjacent scene where a label ends at a scene's edge. A part is a
# sliver if it has at most this fraction of the label's area, and at most one square pixel.
_MAX_SLIVER_FRACTION = 1e-3


class ResolvedLabel(NamedTuple):
    """The part of a label that lies on one scene.

    Attributes:
        label: The submitted label.
        scene_id: The id of the scene.
        wkb: The geometry in the scene's pixels, clipped to the scene.
        pick: The pick that the label names, directly or through its chip.
        area_fraction: The fraction of the label's area that lies on this scene.
    """

    label: Label
    scene_id: int
    wkb: bytes
    pick: Pick | None
    area_fraction: float = 1


class PickIndex:
    """A spatial index of the areas and chips of `picks`."""

    def __init__(self, picks: Sequence[Pick]) -> None:
        self._area_trees: dict[int, shapely.STRtree] = {}
        self._chip_trees: dict[int, shapely.STRtree] = {}
        picks_by_scene = defaultdict(list)
        for pick in picks:
            picks_by_scene[pick.scene_id].append(pick)
        for scene_id, scene_picks in picks_by_scene.items():
            self._area_trees[scene_id] = _build_box_tree([pick.area.bounds for pick in scene_picks])
            self._chip_trees[scene_id] = _build_box_tree([pick.chip.bounds for pick in scene_picks])

    def filter_parts_on_picks(self, parts: list[ResolvedLabel]) -> list[ResolvedLabel]:
        """Return the `parts` that intersect a pick's area, or else those that intersect a chip."""
        parts_on_areas = _filter_intersecting_parts(parts, self._area_trees)
        return parts_on_areas or _filter_intersecting_parts(parts, self._chip_trees)


def _build_box_tree(bounds: Sequence[tuple[int, int, int, int]]) -> shapely.STRtree:
    return shapely.STRtree(shapely.box(*np.transpose(bounds)))


def _filter_intersecting_parts(
    parts: list[ResolvedLabel], trees_by_scene: Mapping[int, shapely.STRtree]
) -> list[ResolvedLabel]:
    return [
        part
        for part in parts
        if part.scene_id in trees_by_scene
        and len(trees_by_scene[part.scene_id].query(shapely.from_wkb(part.wkb), "intersects"))
    ]


class SceneIndex:
    """A spatial index of the georeferenced `scenes`. Its errors name `submission` as the source."""

    def __init__(self, scenes: Sequence[StoredScene], submission: Submission) -> None:
        self.scenes = [stored_scene for stored_scene in scenes if stored_scene.scene.crs]
        self._submission = submission
        self._trees_by_crs: dict[str, shapely.STRtree] = {}

    def resolve_crs(self, declared_crs: str) -> str:
        """Return the CRS of labels that declare `declared_crs`.

        `SCENES_CRS` is the scenes' common CRS. An empty CRS, or one that is neither geographic nor
        projected, is longitude and latitude.
        """
        if declared_crs.casefold() == SCENES_CRS and self.scenes:
            return self._get_common_crs()
        try:
            crs = parse_crs(declared_crs or LON_LAT)
        except InvalidArgumentError as error:
            raise self._submission.build_error(InvalidCrsError, str(error)) from None
        return declared_crs if declared_crs and (crs.is_geographic or crs.is_projected) else LON_LAT

    def find_candidate_scenes(
        self, shapes: np.ndarray, crs: str
    ) -> Iterator[tuple[StoredScene, np.ndarray]]:
        """Yield each scene whose envelope the boxes of some `shapes` meet, with their indices."""
        if crs not in self._trees_by_crs:
            self._trees_by_crs[crs] = shapely.STRtree(
                [compute_scene_envelope(stored_scene.scene, crs) for stored_scene in self.scenes]
            )
        shape_indices, scene_indices = self._trees_by_crs[crs].query(shapes)
        order = np.argsort(scene_indices, stable=True)
        unique_scene_indices, starts = np.unique(scene_indices[order], return_index=True)
        groups = np.split(shape_indices[order], starts[1:])
        # Not strict: `np.split` returns one empty group if there is no scene.
        for scene_index, group in zip(unique_scene_indices, groups, strict=False):
            yield self.scenes[scene_index], group

    def locate_labels(
        self, labels: Sequence[Label], shapes: np.ndarray, crs: str, pick_index: PickIndex
    ) -> Iterator[tuple[Label, list[ResolvedLabel]]]:
        """Yield each of `labels` with its parts on the scenes. `shapes` [n] are in `crs`.

        Adjacent scenes each receive their part. Among overlapping scenes, the one that has a pick
        at the label receives it.

        Raises:
            AmbiguousLabelsError: Overlapping scenes show a label, and no pick breaks the tie.
        """
        parts_by_label: list[list[ResolvedLabel]] = [[] for _ in labels]
        for stored_scene, label_indices in self.find_candidate_scenes(shapes, crs):
            scene = stored_scene.scene
            pixel_shapes = transform_shapes_to_pixels(shapes[label_indices], crs, scene)
            pixel_shapes = repair_geometries(pixel_shapes)
            clipped = clip_to_scene(pixel_shapes, scene.width, scene.height)
            clipped_areas, full_areas = shapely.area(clipped), shapely.area(pixel_shapes)
            is_on_scene = clipped_areas > np.minimum(_MAX_SLIVER_FRACTION * full_areas, 1)
            for index, wkb, area_fraction in zip(
                label_indices[is_on_scene].tolist(),
                shapely.to_wkb(clipped[is_on_scene]),
                (clipped_areas[is_on_scene] / full_areas[is_on_scene]).tolist(),
                strict=True,
            ):
                parts_by_label[index].append(
                    ResolvedLabel(labels[index], stored_scene.id, wkb, None, min(1, area_fraction))
                )
        for label, parts in zip(labels, parts_by_label, strict=True):
            yield label, parts if len(parts) < 2 else self._disambiguate_parts(parts, pick_index)

    def _get_common_crs(self) -> str:
        first_scene = self.scenes[0].scene
        for stored_scene in self.scenes:
            if not is_same_crs(first_scene.crs, stored_scene.scene.crs):
                raise self._submission.build_error(
                    InvalidCrsError,
                    f"{first_scene.name} and {stored_scene.scene.name} differ in CRS; "
                    f"set `{self._submission.crs_keyword}` to the CRS of the coordinates",
                )
        return first_scene.crs

    def _disambiguate_parts(
        self, parts: list[ResolvedLabel], pick_index: PickIndex
    ) -> list[ResolvedLabel]:
        if _are_parts_disjoint(parts):
            return parts
        parts_on_picks = pick_index.filter_parts_on_picks(parts)
        if parts_on_picks and _are_parts_disjoint(parts_on_picks):
            return parts_on_picks
        largest_parts = sorted(parts_on_picks or parts, key=lambda part: -part.area_fraction)[:2]
        scene_ids = {part.scene_id for part in largest_parts}
        first_name, second_name = sorted(
            stored_scene.scene.name for stored_scene in self.scenes if stored_scene.id in scene_ids
        )
        raise self._submission.build_error(
            AmbiguousLabelsError,
            f"both {first_name} and {second_name} cover the label; "
            "give it a 'scene' or 'pick' property",
            parts[0].label,
        )


def _are_parts_disjoint(parts: list[ResolvedLabel]) -> bool:
    return sum(part.area_fraction for part in parts) <= _MAX_TOTAL_AREA_FRACTION
