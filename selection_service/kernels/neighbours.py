"""Region growing for ReAL (equations 1-4), and the object count of each region."""

import numpy as np

from skysift_core.runtime.jit import compile_fastmath_subroutine, compile_kernel, compile_subroutine


def find_accepted_neighbours(
    boxes: np.ndarray,
    features: np.ndarray,
    is_query: np.ndarray,
    image_size: tuple[float, float],
    beta: float,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the neighbours that each query detection of one image accepts into its region.

    A candidate is a box that intersects the query's search area. Candidates are tested in order of
    centre distance. One is accepted if its mean cosine similarity to the region's members, which
    are the query and the neighbours accepted so far, is below `gamma`.

    Args:
        boxes: Left, top, right and bottom [detections, 4], within the image.
        features: Feature vectors [detections, dimensions].
        is_query: A mask [detections] of the detections that grow a region.
        image_size: The image's width and height, in the units of `boxes`.
        beta: The search area's margin in box sizes. It shrinks for boxes that fill the image.
        gamma: The similarity threshold.

    Returns:
        The neighbour count of each detection [detections]; the neighbours' row indices,
        concatenated in query order; and each neighbour's cosine similarity to its query.
    """
    boxes = np.array(boxes, float)
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    margins = box_sizes * beta * (1 - box_sizes / image_size).clip(0) ** beta
    # All boxes lie in the image, so clipping these areas to it would change nothing.
    search_areas = np.hstack([boxes[:, :2] - margins, boxes[:, 2:] + margins])
    unit_features = np.array(features, np.float32, order="C")
    _normalise_rows(unit_features)
    box_count = len(boxes)
    counts, start = np.zeros(box_count, np.int32), 0
    scratch = (
        np.empty(box_count, np.int32),
        np.empty(box_count),
        np.empty(unit_features.shape[1], np.float32),
    )
    rows, similarities = [np.empty(0, np.int32)], [np.empty(0, np.float32)]
    while start < box_count:
        buffers = np.empty(32 * box_count, np.int32), np.empty(32 * box_count, np.float32)
        start, output_count = _grow_regions(
            boxes,
            search_areas,
            unit_features,
            is_query.copy(),
            gamma,
            start,
            counts,
            *buffers,
            *scratch,
        )
        rows.append(buffers[0][:output_count])
        similarities.append(buffers[1][:output_count])
    return counts, np.concatenate(rows), np.concatenate(similarities)


@compile_subroutine
def _compute_intersection_area(
    first_boxes: np.ndarray, first_row: int, second_boxes: np.ndarray, second_row: int
) -> float:
    width = min(first_boxes[first_row, 2], second_boxes[second_row, 2]) - max(
        first_boxes[first_row, 0], second_boxes[second_row, 0]
    )
    height = min(first_boxes[first_row, 3], second_boxes[second_row, 3]) - max(
        first_boxes[first_row, 1], second_boxes[second_row, 1]
    )
    return float(max(width, 0.0) * max(height, 0.0))


@compile_fastmath_subroutine
def _compute_dot_product(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for axis in range(len(first)):
        total += first[axis] * second[axis]
    return total


@compile_kernel
def _normalise_rows(features: np.ndarray) -> None:
    """Scale each non-zero row of `features` to unit length, in place."""
    for row in features:
        squared_norm = _compute_dot_product(row, row)
        if squared_norm > 0:
            inverse_norm = np.float32(1) / np.sqrt(squared_norm)
            for axis in range(len(row)):
                row[axis] *= inverse_norm


@compile_kernel
def _grow_regions(
    boxes: np.ndarray,
    search_areas: np.ndarray,
    unit_features: np.ndarray,
    is_query: np.ndarray,
    gamma: float,
    start: int,
    counts: np.ndarray,
    rows: np.ndarray,
    similarities: np.ndarray,
    candidates: np.ndarray,
    distances: np.ndarray,
    feature_sum: np.ndarray,
) -> tuple[int, int]:
    """Grow the regions of the queries from `start` on, until the outputs might overflow.

    `counts`, `rows` and `similarities` are outputs. `candidates`, `distances` and `feature_sum` are
    scratch arrays. Return the next query to process, and the number of entries written to `rows`.
    """
    output_count = 0
    for query in range(start, len(boxes)):
        if output_count + len(boxes) > len(rows):
            return query, output_count
        candidate_count = 0
        for candidate in range(len(boxes) if is_query[query] else 0):
            if (
                candidate != query
                and _compute_intersection_area(search_areas, query, boxes, candidate) > 0
            ):
                offset_x = (
                    boxes[candidate, 0] + boxes[candidate, 2] - boxes[query, 0] - boxes[query, 2]
                )
                offset_y = (
                    boxes[candidate, 1] + boxes[candidate, 3] - boxes[query, 1] - boxes[query, 3]
                )
                # Insertion sort by squared centre distance.
                distance, position = offset_x * offset_x + offset_y * offset_y, candidate_count
                while position and distances[position - 1] > distance:
                    candidates[position], distances[position] = (
                        candidates[position - 1],
                        distances[position - 1],
                    )
                    position -= 1
                candidates[position], distances[position] = candidate, distance
                candidate_count += 1
        # The mean similarity to the members needs only one dot product, with their sum.
        for axis in range(len(feature_sum) if candidate_count else 0):
            feature_sum[axis] = unit_features[query, axis]
        for candidate in candidates[:candidate_count]:
            if _compute_dot_product(unit_features[candidate], feature_sum) < gamma * (
                1 + counts[query]
            ):
                rows[output_count], similarities[output_count] = (
                    candidate,
                    _compute_dot_product(unit_features[candidate], unit_features[query]),
                )
                output_count += 1
                counts[query] += 1
                for axis in range(len(feature_sum)):
                    feature_sum[axis] += unit_features[candidate, axis]
    return len(boxes), output_count


@compile_kernel
def count_covered_boxes(
    regions: np.ndarray,
    boxes: np.ndarray,
    is_counted: np.ndarray,
    image_ends: np.ndarray,
    min_overlap: float,
    counts: np.ndarray,
) -> None:
    """Add to `counts` the number of boxes that each region covers in its own image.

    Args:
        regions: The region of each detection [detections, 4].
        boxes: The box of each detection [detections, 4], grouped by image.
        is_counted: A mask [detections] of the boxes that count as objects.
        image_ends: The exclusive end row of each image [images].
        min_overlap: The fraction of a box's area that must lie in the region.
        counts: The output [detections].
    """
    start = 0
    for end in image_ends:
        for box in range(start, end):
            if is_counted[box]:
                min_area = min_overlap * _compute_intersection_area(boxes, box, boxes, box)
                for region in range(start, end):
                    counts[region] += (
                        _compute_intersection_area(regions, region, boxes, box) >= min_area
                    )
        start = end
