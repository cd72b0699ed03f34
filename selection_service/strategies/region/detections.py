"""Detections reduced to their scores and accepted neighbours, without their RoI features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from selection_service.strategies.region.acquisition import RegionGrowthConfig
from skysift_core.geometry.box_ops import SAME_OBJECT_IOU, compute_box_area
from skysift_core.geometry.stitching import is_assigned_to_tile, is_centred_in
from skysift_core.imagery.grid import Window
from skysift_core.models.tensor_contract import TensorName
from skysift_core.snapshot import MIN_PICK_OVERLAP

MAX_DETECTIONS_PER_IMAGE = 10_000

ROW_DTYPE = np.dtype(
    [
        ("box", "<f4", 4),
        ("output_index", "<i2"),  # The index of the detection in the model's output.
        ("link_count", "<i2"),
        ("class", "<i4"),
        ("score", "<f4"),
        ("entropy", "<f4"),
        ("disagreement", "<f4"),
        ("labeledness", "<f4"),
        ("is_query", "?"),  # Whether this image can pick it. Other rows are only neighbours.
        ("is_centred", "?"),  # Whether its centre is in this image, which is true of one image.
        ("is_confident", "?"),  # Whether its score reaches the threshold, so that it has a cost.
    ]
)
"""One detection. The description of this dtype is part of the detection cache's key."""
LINK_DTYPE = np.dtype([("row_offset", "<i2"), ("similarity", "<f4")])
"""One accepted neighbour: its row relative to the query's row, and their cosine similarity."""


@dataclass(frozen=True)
class Detections:
    """The detections of one or more images, concatenated in image order."""

    rows: np.ndarray
    links: np.ndarray
    """The accepted neighbours of all rows, concatenated in row order."""
    row_counts: np.ndarray
    """The number of rows [image_count] of each image."""

    @classmethod
    def create_empty(cls) -> Detections:
        """Return one image with no detections."""
        return cls(np.empty(0, ROW_DTYPE), np.empty(0, LINK_DTYPE), np.zeros(1, int))

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Return the images of all `parts`, in order."""
        return cls(
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.links for part in parts]),
            np.concatenate([part.row_counts for part in parts]),
        )

    @cached_property
    def image_indices(self) -> np.ndarray:
        """The index [row_count] of each row's image."""
        return np.arange(len(self.row_counts)).repeat(self.row_counts)

    @cached_property
    def link_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The query row and the neighbour row of each link. Query rows are ascending."""
        query_rows = np.arange(len(self.rows)).repeat(self.rows["link_count"])
        return query_rows, query_rows + self.links["row_offset"]

    def compute_image_costs(self) -> np.ndarray:
        """Return the number of predicted objects in each image, with a minimum of 1."""
        image_indices = self.image_indices[self.rows["is_centred"] & self.rows["is_confident"]]
        return np.bincount(image_indices, minlength=len(self.row_counts)).clip(min=1)

    def compute_region_costs(self) -> np.ndarray:
        """Return the number of predicted objects in each row's region, with a minimum of 1."""
        from selection_service.kernels.neighbours import count_covered_boxes

        boxes = self.rows["box"].astype(float)
        query_rows, neighbour_rows = self.link_rows
        regions = boxes.copy()
        np.minimum.at(regions[:, :2], query_rows, boxes[neighbour_rows, :2])
        np.maximum.at(regions[:, 2:], query_rows, boxes[neighbour_rows, 2:])
        confident_mask = self.rows["is_confident"].copy()
        image_ends = self.row_counts.cumsum()
        costs = np.zeros(len(boxes), int)
        count_covered_boxes(regions, boxes, confident_mask, image_ends, MIN_PICK_OVERLAP, costs)
        return costs.clip(min=1)

    def compute_image_means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` [row_count] over the rows centred in each image; NaN if it has none."""
        centred_mask = self.rows["is_centred"]
        image_indices = self.image_indices[centred_mask]
        image_count = len(self.row_counts)
        sums = np.bincount(image_indices, weights=values[centred_mask], minlength=image_count)
        with np.errstate(invalid="ignore"):
            return sums / np.bincount(image_indices, minlength=image_count)


def reduce_detections(
    outputs: Mapping[str, np.ndarray],
    tile: Window,
    image_size: tuple[float, float],
    threshold: float,
    growth: RegionGrowthConfig,
) -> Detections:
    """Reduce one image's detector outputs to rows and links.

    A proposal can be detected as several classes. Only its highest-scoring detection is kept.

    Args:
        outputs: Finite arrays by `TensorName`, with BOXES in the same pixel coordinates as `tile`.
        tile: The window of the image, without its margin.
        image_size: The width and height to which box sizes are relative when a region grows.
        threshold: The lowest score at which a detection counts towards a budget.
        growth: The parameters for accepting neighbours.
    """
    # Imported on use, because numba is slow to load.
    from selection_service.kernels.neighbours import find_accepted_neighbours
    from skysift_core.geometry.nms import compute_nms_indices

    all_boxes = outputs[TensorName.BOXES]
    scores = outputs.get(TensorName.SCORES, np.ones(len(all_boxes)))
    indices = np.argsort(-scores, stable=True)
    indices = indices[compute_box_area(all_boxes[indices].astype(np.float32)) > 0]
    indices = indices[compute_nms_indices(all_boxes[indices], SAME_OBJECT_IOU)]
    boxes = all_boxes[indices]

    rows = np.zeros(len(indices), ROW_DTYPE)
    rows["box"] = boxes
    rows["output_index"] = indices
    rows["score"] = scores[indices].clip(min=0)
    rows["is_query"] = is_assigned_to_tile(boxes, tile)
    rows["is_centred"] = is_centred_in(boxes, tile)
    rows["is_confident"] = scores[indices] >= threshold
    probabilities = outputs.get(TensorName.CLASS_PROBABILITIES)
    if TensorName.CLASSES in outputs:
        rows["class"] = outputs[TensorName.CLASSES][indices]
    elif probabilities is not None and len(indices):
        rows["class"] = probabilities[indices].argmax(axis=1)
    if TensorName.ENTROPY in outputs:
        rows["entropy"] = outputs[TensorName.ENTROPY][indices].clip(min=0)
    elif probabilities is not None:
        rows["entropy"] = _compute_entropy(probabilities[indices])
    if TensorName.DISAGREEMENT in outputs:
        rows["disagreement"] = outputs[TensorName.DISAGREEMENT][indices].clip(min=0)
    if TensorName.LABELEDNESS in outputs:
        rows["labeledness"] = outputs[TensorName.LABELEDNESS][indices].clip(0, 1)

    links = np.empty(0, LINK_DTYPE)
    if TensorName.FEATURES in outputs:
        features = outputs[TensorName.FEATURES][indices]
        rows["link_count"], neighbour_rows, similarities = find_accepted_neighbours(
            boxes, features, rows["is_query"], image_size, growth.beta, growth.gamma
        )
        links = np.empty(len(neighbour_rows), LINK_DTYPE)
        links["row_offset"] = neighbour_rows - np.arange(len(rows)).repeat(rows["link_count"])
        links["similarity"] = similarities
    return Detections(rows, links, np.array([len(rows)]))


def _compute_entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the entropy of each row, with any remaining probability mass as background."""
    background = 1 - probabilities.sum(axis=1, dtype=float)
    distribution = np.c_[probabilities, background].clip(1e-30, 1)
    return np.asarray(-(distribution * np.log(distribution)).sum(axis=1))
