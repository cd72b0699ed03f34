"""Merging of the annotations that different picks have of the same object."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from selection_service.ledger.annotations import Annotation, compute_bounds, decode_shapes
from skysift_core.enums import PickKind
from skysift_core.geometry.box_ops import SAME_OBJECT_IOU, compute_box_area, intersect_boxes
from skysift_core.imagery.grid import Window

# An annotation that ends within this distance of a window's edge counts as truncated by it.
_EDGE_TOLERANCE_PIXELS = 2.0
_MIN_CONTAINED_FRACTION = 0.7
_MIN_SEAM_ALIGNMENT = 0.5


class AnnotationGroup(NamedTuple):
    """Annotations that were drawn together, and are therefore distinct objects.

    Attributes:
        objects: The annotations of one label record or chip.
        area: The reviewed area, if any.
        chip: The window that the labeller saw, if it was not the whole scene.
        kind: The kind of `area`.
    """

    annotations: Sequence[Annotation]
    area: Window | None
    chip: Window | None
    kind: PickKind = PickKind.TILE


class _Fragment(NamedTuple):
    """A decoded annotation that may be part of a larger object, with its group's windows."""

    annotation: Annotation
    shape: BaseGeometry
    group_index: int
    area: Window | None
    chip: Window | None
    kind: PickKind


def build_whole_objects(groups: Sequence[AnnotationGroup]) -> list[Annotation]:
    """Return the merged annotations of `groups`. See `merge_annotations`."""
    return [merged for merged, _ in merge_annotations(groups)]


def merge_annotations(
    groups: Sequence[AnnotationGroup],
) -> Iterator[tuple[Annotation, Sequence[int]]]:
    """Merge annotations of the same class across `groups`, in descending order of match score.

    Two annotations of one group are never merged.

    Yields:
        Each object, and the indices of its annotations in the concatenation of all groups.
    """
    annotations = [annotation for group in groups for annotation in group.annotations]
    group_indices = np.arange(len(groups)).repeat([len(group.annotations) for group in groups])
    pairs = [
        (i, j)
        for i, j in _find_candidate_pairs(annotations, group_indices, groups)
        if annotations[i].class_name == annotations[j].class_name
    ]
    paired_indices = sorted({index for pair in pairs for index in pair})
    shapes = decode_shapes(annotations[index] for index in paired_indices)
    fragments = {}
    for index, shape in zip(paired_indices, shapes, strict=True):
        group_index = group_indices[index]
        _, area, chip, kind = groups[group_index]
        fragments[index] = _Fragment(annotations[index], shape, group_index, area, chip, kind)

    matches = [
        (score, i, j) for i, j in pairs if (score := _score_match(fragments[i], fragments[j]))
    ]
    clusters = {index: [index] for index in fragments}
    for _, i, j in sorted(matches, reverse=True):
        cluster_groups = {fragments[member].group_index for member in clusters[i]}
        if cluster_groups.isdisjoint(fragments[member].group_index for member in clusters[j]):
            cluster = sorted(clusters[i] + clusters[j])
            clusters |= dict.fromkeys(cluster, cluster)

    for index, annotation in enumerate(annotations):
        cluster = clusters.get(index, [index])
        if len(cluster) == 1:
            yield annotation, cluster
        elif cluster[0] == index:
            yield _merge_fragments([fragments[member] for member in cluster]), cluster


def _find_candidate_pairs(
    annotations: list[Annotation], group_indices: np.ndarray, groups: Sequence[AnnotationGroup]
) -> Iterator[list[int]]:
    """Yield the index pairs from different groups whose boxes intersect within the tolerance."""
    if sum(bool(group.annotations) for group in groups) < 2:
        return
    bounds = compute_bounds(annotations) + np.multiply((-1, -1, 1, 1), _EDGE_TOLERANCE_PIXELS)
    # Compare two groups at a time, because one tree of a scene's objects could take gigabytes.
    group_sizes = np.bincount(group_indices)
    group_ends = group_sizes.cumsum()[group_sizes > 0]
    members = np.split(np.arange(len(annotations)), group_ends[:-1])
    extents = np.array(
        [[*bounds[indices, :2].min(0), *bounds[indices, 2:].max(0)] for indices in members]
    )

    def find_members_in_extent(group: int, other_group: int) -> np.ndarray:
        intersections = intersect_boxes(bounds[members[group]], extents[other_group])
        return np.asarray(members[group][compute_box_area(intersections) > 0])

    extent_boxes = shapely.box(*extents.T)
    for first, second in shapely.STRtree(extent_boxes).query(extent_boxes).T.tolist():
        if first >= second:
            continue
        first_members = find_members_in_extent(first, second)
        second_members = find_members_in_extent(second, first)
        if len(first_members) and len(second_members):
            tree = shapely.STRtree(shapely.box(*bounds[second_members].T))
            i, j = tree.query(shapely.box(*bounds[first_members].T))
            yield from np.column_stack([first_members[i], second_members[j]]).tolist()


def _score_match(first: _Fragment, second: _Fragment) -> float:
    """Return over 1 for duplicates, up to 1 for the two parts at a seam, and 0 for no match."""
    smaller, larger = sorted((first, second), key=lambda fragment: fragment.shape.area)
    intersection = smaller.shape.intersection(larger.shape)
    if intersection_area := intersection.area:
        # Each was drawn on its own chip, so they can agree only where both chips overlap.
        visible_union = smaller.shape.union(larger.shape)
        for chip in filter(None, (first.chip, second.chip)):
            visible_union = visible_union.intersection(
                shapely.box(*chip.bounds).union(intersection)
            )
        iou = intersection_area / visible_union.area
        # A distinct small object can lie in the box of a large one, but a part is also truncated.
        is_contained = intersection_area > _MIN_CONTAINED_FRACTION * smaller.shape.area
        if iou > SAME_OBJECT_IOU or (is_contained and _is_truncated(smaller)):
            return 1 + iou
    return max(_compute_seam_alignment(first, second), _compute_seam_alignment(second, first))


def _is_truncated(fragment: _Fragment) -> bool:
    """Return whether `fragment` ends at an edge of its chip, or of its area unless it is a box."""
    area = None if fragment.kind == PickKind.BOX else fragment.area
    return any(
        abs(shape_edge - window_edge) <= _EDGE_TOLERANCE_PIXELS
        for window in (area, fragment.chip)
        if window
        for shape_edge, window_edge in zip(fragment.shape.bounds, window.bounds, strict=True)
    )


def _compute_seam_alignment(before: _Fragment, after: _Fragment) -> float:
    """Return the 1D IoU on the seam where the area of `before` ends and that of `after` begins.

    Return 0 if there is no such seam, or if the IoU is below `_MIN_SEAM_ALIGNMENT`.
    """
    kinds = before.kind, after.kind
    # A region's edges follow its objects, so objects that meet between two regions are distinct.
    if not before.area or not after.area or PickKind.TILE not in kinds or PickKind.BOX in kinds:
        return 0
    for axis in (0, 1):
        seam = after.area.bounds[axis]
        if before.area.bounds[axis + 2] != seam:
            continue
        shape_edges = before.shape.bounds[axis + 2], after.shape.bounds[axis]
        if all(abs(edge - seam) <= _EDGE_TOLERANCE_PIXELS for edge in shape_edges):
            starts, ends = zip(
                _compute_seam_interval(before, axis, seam),
                _compute_seam_interval(after, axis, seam),
                strict=True,
            )
            alignment: float = (min(ends) - max(starts)) / (max(ends) - min(starts))
            if alignment >= _MIN_SEAM_ALIGNMENT:
                return alignment
    return 0


def _compute_seam_interval(fragment: _Fragment, axis: int, seam: float) -> tuple[float, float]:
    """Return the interval that `fragment` covers along x = `seam` (axis 0) or y = `seam` (1)."""
    left, top, right, bottom = fragment.shape.bounds
    low, high = seam - _EDGE_TOLERANCE_PIXELS - 1, seam + _EDGE_TOLERANCE_PIXELS + 1
    strip = shapely.box(left, low, right, high) if axis else shapely.box(low, top, high, bottom)
    bounds = fragment.shape.intersection(strip).bounds
    return bounds[1 - axis], bounds[3 - axis]


def _merge_fragments(fragments: list[_Fragment]) -> Annotation:
    """Return the latest annotation that is not truncated, or else the union of all fragments."""
    complete_fragments = [fragment for fragment in fragments if not _is_truncated(fragment)]
    if complete_fragments:
        return complete_fragments[-1].annotation
    union = shapely.union_all([fragment.shape for fragment in fragments])
    return Annotation(fragments[0].annotation.class_name, union.wkb)
