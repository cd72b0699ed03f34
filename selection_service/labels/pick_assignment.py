"""Assignment of annotations to picks, for labels that name no pick or chip."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import shapely

from selection_service.labels.submission import PICK_ID_PATTERN
from selection_service.ledger.annotations import Annotation, decode_shapes, split_into_chunks
from selection_service.ledger.label_records import RecordsByScene
from selection_service.ledger.picks import Pick
from skysift_core.enums import PickKind, PickStatus
from skysift_core.geometry.box_ops import compute_box_iou, compute_overlap_fraction
from skysift_core.snapshot import MIN_PICK_OVERLAP


class PickAssigner:
    """A spatial index of the picks that one import covers.

    Args:
        picks: The picks. Released ones receive no new annotations.
        statuses: The status of each of `picks` after the import, by pick id.
        previous_records: The records of the affected scenes before the import.
    """

    def __init__(
        self,
        picks: list[Pick],
        statuses: Mapping[str, PickStatus],
        previous_records: RecordsByScene,
    ) -> None:
        self._statuses = statuses
        self._picks_by_scene = defaultdict(list)
        for pick in sorted(picks, key=lambda pick: pick.id):
            if statuses[pick.id] != PickStatus.RELEASED:
                self._picks_by_scene[pick.scene_id].append(pick)
        self._chip_trees = {
            scene_id: shapely.STRtree([shapely.box(*pick.chip.bounds) for pick in scene_picks])
            for scene_id, scene_picks in self._picks_by_scene.items()
        }
        self._stored_slots = {
            scene_id: {
                annotation: slot
                for slot, record in records.items()
                for annotation in record.annotations
            }
            for scene_id, records in previous_records.items()
        }

    def get_stored_slot(self, scene_id: int, annotation: Annotation) -> str | None:
        """Return the slot of the previous record that has an identical annotation, if any."""
        return self._stored_slots[scene_id].get(annotation)

    def is_stored_in_other_batch(self, scene_id: int, annotation: Annotation) -> bool:
        """Return whether a pick that the import does not cover has an identical annotation."""
        slot = self.get_stored_slot(scene_id, annotation) or ""
        return slot not in self._statuses and bool(PICK_ID_PATTERN.fullmatch(slot))

    def find_picks_showing(self, scene_id: int, annotation: Annotation) -> list[Pick]:
        """Return the picks whose chips intersect the bounding box of `annotation`."""
        if scene_id not in self._chip_trees:
            return []
        pick_indices = self._chip_trees[scene_id].query(shapely.from_wkb(annotation.wkb))
        return [self._picks_by_scene[scene_id][index] for index in pick_indices]

    def assign_picks(
        self, scene_id: int, annotations: Sequence[Annotation]
    ) -> Iterator[str | None]:
        """Yield a pick id, or None, for each of `annotations`.

        A pick that already has the annotation takes priority, then a tile that is done, then the
        pick with the largest `compute_pick_overlap`.
        """
        for chunk in split_into_chunks(annotations):
            best_pick_ids = self._find_best_picks(scene_id, chunk)
            for index, annotation in enumerate(chunk):
                slot = self.get_stored_slot(scene_id, annotation)
                yield slot if slot in self._statuses else best_pick_ids.get(index)

    def _find_best_picks(self, scene_id: int, annotations: Sequence[Annotation]) -> dict[int, str]:
        """Return the id of the best overlapping pick, by index into `annotations`."""
        if scene_id not in self._chip_trees:
            return {}
        picks = self._picks_by_scene[scene_id]
        shapes = decode_shapes(annotations)
        shape_indices, pick_indices = self._chip_trees[scene_id].query(shapes)
        areas = np.array([pick.area.bounds for pick in picks])
        kinds = np.array([pick.kind for pick in picks])
        overlaps = compute_pick_overlap(
            shapes[shape_indices], areas[pick_indices], kinds[pick_indices]
        )
        is_done_tile = np.array(
            [
                pick.kind == PickKind.TILE and self._statuses[pick.id] == PickStatus.DONE
                for pick in picks
            ]
        )
        # In ascending order the best pick comes last, and overwrites the others in the result.
        order = np.lexsort((pick_indices, overlaps, is_done_tile[pick_indices]))
        order = order[overlaps[order] > 0]
        pairs = zip(shape_indices[order].tolist(), pick_indices[order].tolist(), strict=True)
        return {shape_index: picks[pick_index].id for shape_index, pick_index in pairs}


def compute_pick_overlap(shapes: np.ndarray, areas: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Return the overlap [n] of each shape with the pick at the same index.

    The overlap is the fraction of the shape that is inside a tile, the fraction of its bounding
    box that is inside a region, or the IoU of its bounding box with a box. For a region or a box,
    an overlap below `MIN_PICK_OVERLAP` becomes 0, because the pick does not request that object.

    Args:
        shapes: Geometries [n] in scene pixels.
        areas: The picks' areas [n,4] as left, top, right, bottom.
        kinds: The picks' `PickKind` values [n].
    """
    bounds = shapely.bounds(shapes)
    overlaps = np.where(
        kinds == PickKind.BOX,
        compute_box_iou(bounds, areas),
        compute_overlap_fraction(bounds, areas),
    )
    crosses_edge = (kinds == PickKind.TILE) & (overlaps > 0) & (overlaps < 1)
    clipped = shapely.intersection(shapes[crosses_edge], shapely.box(*areas[crosses_edge].T))
    overlaps[crosses_edge] = shapely.area(clipped) / shapely.area(shapes[crosses_edge])
    return np.where((kinds == PickKind.TILE) | (overlaps >= MIN_PICK_OVERLAP), overlaps, 0)
