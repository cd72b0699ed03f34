"""The rules by which new annotations replace previous ones.

A previous annotation is kept unless the new file redraws it or covers its class.
"""

from collections.abc import Container, Sequence

import numpy as np

from selection_service.ledger.annotations import Annotation, decode_shapes, split_into_chunks
from skysift_core.geometry.box_ops import SAME_OBJECT_IOU, find_overlapping_pairs


def compute_match_mask(
    annotations: Sequence[Annotation], candidates: Sequence[Annotation]
) -> np.ndarray:
    """Return a boolean mask [n] of the `annotations` that one of `candidates` matches.

    A match is identical, or has an IoU above `SAME_OBJECT_IOU` regardless of its class.
    """
    candidate_set = set(candidates) if annotations else set()
    match_mask = np.array([annotation in candidate_set for annotation in annotations], bool)
    for indices in split_into_chunks(range(len(annotations))):
        unmatched_indices = [index for index in indices if not match_mask[index]]
        if not unmatched_indices:
            continue
        shapes = decode_shapes(annotations[index] for index in unmatched_indices)
        for chunk in split_into_chunks(candidates):
            matches, _ = find_overlapping_pairs(shapes, decode_shapes(chunk), SAME_OBJECT_IOU)
            match_mask[np.array(unmatched_indices)[matches]] = True
    return match_mask


class AnnotationUpdater:
    """Applies one file to previous records, and counts the annotations that the file lacks."""

    def __init__(self) -> None:
        self._withdrawn_count = 0
        self._kept_count = 0

    def apply_update(
        self,
        previous_annotations: Sequence[Annotation],
        new_annotations: Sequence[Annotation],
        replaced_classes: Container[str],
    ) -> list[Annotation]:
        """Return the previous annotations that are kept, followed by `new_annotations`.

        One is kept if no new annotation matches it and its class is not in `replaced_classes`.
        """
        match_mask = compute_match_mask(previous_annotations, new_annotations)
        unmatched = [
            annotation
            for annotation, is_matched in zip(previous_annotations, match_mask, strict=True)
            if not is_matched
        ]
        kept = [
            annotation for annotation in unmatched if annotation.class_name not in replaced_classes
        ]
        self._kept_count += len(kept)
        self._withdrawn_count += len(unmatched) - len(kept)
        return [*kept, *new_annotations]

    def get_notes(self, withdrawal_hint: str) -> list[str]:
        """Return notes on the counts. `withdrawal_hint` says how to withdraw the kept objects."""
        outcomes = [
            (self._withdrawn_count, "withdrawn"),
            (self._kept_count, f"kept; {withdrawal_hint}"),
        ]
        return [
            f"{count} earlier object(s) are not in this file, and were {outcome}"
            for count, outcome in outcomes
            if count
        ]
