"""Matching of imported labels to pre-filled objects, so that no unconfirmed prediction trains."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np
import shapely

from selection_service.labels.classes import normalise_class_name
from selection_service.labels.scene_index import ResolvedLabel
from selection_service.ledger.annotations import Annotation, decode_shapes
from selection_service.ledger.picks import Pick
from selection_service.ledger.prefills import Prefill
from skysift_core.enums import PickStatus
from skysift_core.geometry.polygons import split_at_holes

# Labelling tools round coordinates, and may convert a polygon to its bounding box or to a mask.
_MATCH_TOLERANCE_PIXELS = 1.5


class PrefillMatcher:
    """Finds the labels that are unmodified pre-filled objects, by class and bounding box.

    Args:
        labels: The resolved labels of one file.
        picks: The picks of all batches.
        prefills: The pre-filled objects by pick id.
        declared_classes: The classes that the file declares.
    """

    def __init__(
        self,
        labels: list[ResolvedLabel],
        picks: list[Pick],
        prefills: Mapping[str, list[Prefill]],
        declared_classes: Iterable[str],
    ) -> None:
        self._labels = labels
        self._declared_keys = list(map(normalise_class_name, declared_classes))
        # For the index of each unmodified label, the ids of the picks that it was pre-filled on.
        self._source_pick_ids: defaultdict[int, set[str]] = defaultdict(set)
        # For each pick that has all its pre-filled objects and no others, their label indices.
        self._unmodified_picks: dict[Pick, list[int]] = {}

        picks_by_scene = defaultdict(list)
        for pick in picks:
            if prefills.get(pick.id):
                picks_by_scene[pick.scene_id].append(pick)
        label_indices_by_scene = defaultdict(list)
        for index, resolved in enumerate(labels):
            if resolved.scene_id in picks_by_scene:
                label_indices_by_scene[resolved.scene_id].append(index)
        for scene_id, label_indices in label_indices_by_scene.items():
            self._match_scene(np.array(label_indices), picks_by_scene[scene_id], prefills)

    def find_edited_pick_ids(self) -> set[str]:
        """Return the picks whose chips have a new or modified label.

        A labeller certainly opened these chips, and may not have opened the others.
        """
        return {
            resolved.pick.id
            for index, resolved in enumerate(self._labels)
            if resolved.pick and resolved.label.image and index not in self._source_pick_ids
        }

    def find_stale_pick_ids(self, is_stored: Callable[[ResolvedLabel], bool]) -> set[str]:
        """Return the done picks that are unmodified in the file but corrected in the ledger."""
        return {
            pick.id
            for pick, label_indices in self._unmodified_picks.items()
            if pick.status == PickStatus.DONE
            and not all(is_stored(self._labels[index]) for index in label_indices)
        }

    def filter_confirmed_labels(
        self,
        done_pick_ids: Container[str],
        stale_pick_ids: Container[str],
        is_stored: Callable[[ResolvedLabel], bool],
    ) -> list[ResolvedLabel]:
        """Return the labels without the pre-filled objects that no labeller confirmed.

        An unmodified label is confirmed if the ledger already stores it, or if it was pre-filled
        on a pick that is done and not stale.
        """
        return [
            resolved
            for index, resolved in enumerate(self._labels)
            if index not in self._source_pick_ids
            or is_stored(resolved)
            or any(
                pick_id in done_pick_ids and pick_id not in stale_pick_ids
                for pick_id in self._source_pick_ids[index]
            )
        ]

    def _match_scene(
        self, label_indices: np.ndarray, picks: list[Pick], prefills: Mapping[str, list[Prefill]]
    ) -> None:
        """Match the labels at `label_indices` to the pre-filled objects of one scene's `picks`."""
        labels = [self._labels[index] for index in label_indices]
        shapes = decode_shapes(
            Annotation(resolved.label.class_name, resolved.wkb) for resolved in labels
        )
        class_keys = np.array(
            [normalise_class_name(resolved.label.class_name) for resolved in labels]
        )
        pick_ids = np.array([resolved.pick.id if resolved.pick else "" for resolved in labels])
        tree = shapely.STRtree(shapes)

        fully_matched_picks = {}
        for pick in picks:
            chip = shapely.box(*pick.chip.bounds)
            on_chip = tree.query(chip)
            on_chip = on_chip[(pick_ids[on_chip] == "") | (pick_ids[on_chip] == pick.id)]
            label_bounds = shapely.bounds(shapely.intersection(shapes[on_chip], chip))

            annotations = [prefill.annotation for prefill in prefills[pick.id]]
            prefill_shapes = shapely.intersection(decode_shapes(annotations), chip)
            prefill_indices, variant_bounds = _compute_variant_bounds(prefill_shapes)
            prefill_keys = [normalise_class_name(class_name) for class_name, _ in annotations]
            variant_keys = np.array(prefill_keys)[prefill_indices]

            matches = class_keys[on_chip, None] == variant_keys  # [label, variant]
            if self._declared_keys:  # Renaming a class throughout the file is not a correction.
                matches |= ~np.isin(variant_keys, self._declared_keys)
            for edge in range(4):
                distances = abs(label_bounds[:, edge, None] - variant_bounds[:, edge])
                matches &= distances <= _MATCH_TOLERANCE_PIXELS
            for index in label_indices[on_chip[matches.any(1)]].tolist():
                self._source_pick_ids[index].add(pick.id)
            if len(np.unique(prefill_indices[matches.any(0)])) == len(annotations):
                fully_matched_picks[pick] = label_indices[on_chip].tolist()

        # A second pass, because a label on one chip may be a pre-filled object of a later pick.
        for pick, visible_indices in fully_matched_picks.items():
            if all(index in self._source_pick_ids for index in visible_indices):
                self._unmodified_picks[pick] = [
                    index for index in visible_indices if pick.id in self._source_pick_ids[index]
                ]


def _compute_variant_bounds(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape index [m] and bounds [m,4] of each form in which `shapes` can come back.

    A tool returns a shape either whole, or split into the simple polygons that it supports.
    """
    variants = [
        (index, variant)
        for index, shape in enumerate(shapes)
        for variant in (shape, *split_at_holes(shape))
    ]
    shape_indices = np.array([index for index, _ in variants])
    return shape_indices, shapely.bounds([variant for _, variant in variants])
