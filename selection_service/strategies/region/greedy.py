"""Greedy selection of box and region queries, in order of priority, up to a budget.

Only each image's highest priority is kept in memory for the whole pool. An image's detections are
loaded when that priority becomes the highest of all.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from selection_service.strategies.region.acquisition import build_detection_scorer
from selection_service.strategies.region.class_rank import DetectionScorer
from selection_service.strategies.region.detections import Detections
from selection_service.strategies.region.occupancy import OccupancyIndex, trim_region
from selection_service.strategies.region.ranking import rank_queries
from selection_service.strategies.registry import DetectionStrategy
from skysift_core.enums import PickKind
from skysift_core.geometry.box_ops import compute_overlap_fraction
from skysift_core.imagery.grid import Window
from skysift_core.snapshot import MIN_PICK_OVERLAP


class Query(NamedTuple):
    """A selected tile, box or region."""

    image: int
    """The id of its image: a pool tile, or the index of an image that the client sent."""
    kind: PickKind
    area: Window
    score: float
    cost: int
    reason: str
    detection: int = -1
    """The index of its detection in the model's output, or -1 for a whole image."""


class DetectionSource(Protocol):
    """The images to select from. An image's `index` is its position in `image_ids`."""

    image_ids: np.ndarray
    """In ascending order."""

    def iterate_chunks(self) -> Iterator[tuple[np.ndarray, Detections]]:
        """Yield all detections in chunks, each with the indices of its images."""

    def load_detections(self, index: int) -> Detections:
        """Return the detections of one image."""

    def get_scene_id(self, index: int) -> int:
        """Return the id of the scene in whose pixel coordinates the image's boxes are."""

    def compute_excluded_mask(self, index: int, boxes: np.ndarray) -> np.ndarray:
        """Return a mask [n] of the `boxes` [n, 4] that are labelled or outside the AOI."""


class _ImageQueue:
    """The queries of one image that have not been considered yet, in order of priority."""

    def __init__(
        self,
        source: DetectionSource,
        index: int,
        strategy: DetectionStrategy,
        scorer: DetectionScorer,
        seed: int,
        previous_picks: OccupancyIndex,
    ) -> None:
        self.image_id = int(source.image_ids[index])
        self.scene_id = source.get_scene_id(index)
        self.detections = source.load_detections(index)
        exact_boxes = self.detections.rows["box"].astype(float)
        self.boxes = np.hstack([np.floor(exact_boxes[:, :2]), np.ceil(exact_boxes[:, 2:])])
        covered_mask = previous_picks.compute_covered_mask(self.scene_id, self.boxes)
        self.eligible_mask = ~covered_mask & ~source.compute_excluded_mask(index, exact_boxes)
        self.priorities, self.scores = rank_queries(
            self.detections, strategy, scorer, seed, source.image_ids[[index]], self.eligible_mask
        )
        # Reversed, so that `pop` returns the highest priority.
        self.remaining_rows = _sort_by_priority(self.priorities)[::-1].tolist()

    def find_eligible_neighbours(self, row: int) -> np.ndarray:
        query_rows, neighbour_rows = self.detections.link_rows
        start, stop = np.searchsorted(query_rows, [row, row + 1])
        neighbours = neighbour_rows[start:stop]
        return np.asarray(neighbours[self.eligible_mask[neighbours]])


def select_queries(
    source: DetectionSource,
    previous_picks: OccupancyIndex,
    strategy: DetectionStrategy,
    budget: int,
    seed: int,
) -> list[Query]:
    """Select boxes or regions until their cost reaches `budget` objects, or none remains."""
    scorer = build_detection_scorer(
        strategy.acquisition, (detections.rows for _, detections in source.iterate_chunks())
    )
    top_priorities = np.full(len(source.image_ids), -np.inf)
    for indices, detections in source.iterate_chunks():
        priorities, _ = rank_queries(detections, strategy, scorer, seed, source.image_ids[indices])
        np.maximum.at(top_priorities, indices[detections.image_indices], priorities)

    unloaded_indices = iter(_sort_by_priority(top_priorities))
    next_index = next(unloaded_indices, None)
    heap: list[tuple[float, int, _ImageQueue]] = []
    new_picks = OccupancyIndex(previous_picks.cell_size)
    queries = []
    total_cost = 0
    while total_cost < budget and (heap or next_index is not None):
        # Ties are broken by image id, as in the heap. Otherwise a pool of equal priorities would
        # be loaded completely.
        if next_index is not None and (
            not heap or (-top_priorities[next_index], source.image_ids[next_index]) < heap[0][:2]
        ):
            queue = _ImageQueue(source, next_index, strategy, scorer, seed, previous_picks)
            next_index = next(unloaded_indices, None)
        else:
            _, _, queue = heapq.heappop(heap)
            row = queue.remaining_rows.pop()
            if query := _build_query(queue, row, strategy, previous_picks, new_picks):
                new_picks.add_pick(queue.scene_id, query.area, query.kind)
                queries.append(query)
                total_cost += query.cost
        if queue.remaining_rows:
            priority = queue.priorities[queue.remaining_rows[-1]]
            heapq.heappush(heap, (-priority, queue.image_id, queue))
    return queries


def _sort_by_priority(priorities: np.ndarray) -> np.ndarray:
    """Return the indices of the `priorities` above -inf, from the highest to the lowest."""
    order = np.argsort(-priorities, stable=True)
    return np.asarray(order[priorities[order] > -np.inf])


def _build_query(
    queue: _ImageQueue,
    row: int,
    strategy: DetectionStrategy,
    previous_picks: OccupancyIndex,
    new_picks: OccupancyIndex,
) -> Query | None:
    """Return the query for the detection in `row`, or None if other picks already cover it."""
    scene_id, boxes, rows = queue.scene_id, queue.boxes, queue.detections.rows
    if new_picks.compute_covered_mask(scene_id, boxes[[row]])[0]:
        return None
    kind, bounds, cost = PickKind.BOX, boxes[row], 1
    reason = "randomly sampled detection" if strategy.is_random else "informative detection"
    if strategy.level.picks_regions:
        neighbours = boxes[queue.find_eligible_neighbours(row)]
        neighbours = neighbours[~new_picks.compute_covered_mask(scene_id, neighbours)]
        members = np.vstack([boxes[row], neighbours])
        envelope = np.concatenate([members[:, :2].min(axis=0), members[:, 2:].max(axis=0)])
        occupied = np.vstack(
            [picks.find_nearby_areas(scene_id, members) for picks in (previous_picks, new_picks)]
        )
        kind, bounds = PickKind.REGION, trim_region(envelope, boxes[row], occupied)
        inside_mask = compute_overlap_fraction(boxes, bounds) >= MIN_PICK_OVERLAP
        if not inside_mask[row]:
            return None
        objects = boxes[inside_mask & queue.eligible_mask & rows["is_confident"]]
        cost = max(1, int((~new_picks.compute_covered_mask(scene_id, objects)).sum()))
        neighbour_count = np.count_nonzero(
            compute_overlap_fraction(neighbours, bounds) >= MIN_PICK_OVERLAP
        )
        reason += f" with {neighbour_count or 'no'} dissimilar neighbour(s)"
    return Query(
        image=queue.image_id,
        kind=kind,
        area=Window.from_bounds(bounds),
        score=float(queue.scores[row]),
        cost=cost,
        reason=reason,
        detection=int(rows["output_index"][row]),
    )
