"""Selects from detections that the client sends, without a workspace."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from selection_service.strategies.budget import select_by_cost
from selection_service.strategies.region.acquisition import (
    RegionGrowthConfig,
    add_derived_outputs,
    build_detection_scorer,
)
from selection_service.strategies.region.detections import (
    MAX_DETECTIONS_PER_IMAGE,
    Detections,
    reduce_detections,
)
from selection_service.strategies.region.greedy import Query, select_queries
from selection_service.strategies.region.occupancy import OccupancyIndex
from selection_service.strategies.registry import (
    IMAGE_RANDOM,
    STRATEGY_REGISTRY,
    DetectionStrategy,
    Level,
    format_strategy_names,
    list_supported_strategies,
    resolve_strategy,
    validate_request,
)
from selection_service.strategies.tile import Candidates
from skysift_core.enums import BudgetUnit, PickKind
from skysift_core.errors import (
    InvalidTensorError,
    MalformedRequestError,
    require_range,
)
from skysift_core.geometry.box_ops import compute_box_area, intersect_boxes
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import MAX_SCENE_SIZE
from skysift_core.models.tensor_contract import TensorName

_ALLOWED_STRATEGIES = [
    strategy for strategy in STRATEGY_REGISTRY.values() if isinstance(strategy, DetectionStrategy)
]
_IMAGES_PER_CHUNK = 1024
_OCCUPANCY_CELLS_PER_AXIS = 16
_MAX_MAGNITUDE = 1e15
_MAX_PROBABILITY_SUM = 1.01
_VALUE_RANGES: dict[str, tuple[float, float]] = {
    TensorName.SCORES: (0, 1),
    TensorName.CLASS_PROBABILITIES: (0, 1),
    TensorName.LABELEDNESS: (0, 1),
    TensorName.DISAGREEMENT: (0, _MAX_MAGNITUDE),
    TensorName.FEATURES: (-_MAX_MAGNITUDE, _MAX_MAGNITUDE),
}


class ClientImage(NamedTuple):
    """One image of a request, with its size in pixels and its detections."""

    name: str
    width: int
    height: int
    outputs: dict[str, np.ndarray]
    """The arrays by `TensorName`. Empty if the image has no detections."""


class ClientDetectionSource:
    """A `DetectionSource` whose images come from the client.

    Each image is reduced as it arrives, so only one image's RoI features are in memory at a time.
    """

    def __init__(self, images: Iterable[ClientImage], growth: RegionGrowthConfig) -> None:
        self.windows: list[Window] = []
        self.output_names: set[str] = set()
        """The outputs of every image that has detections."""
        self._detections: list[Detections] = []
        image_names: set[str] = set()
        for image in images:
            if image.name in image_names:
                raise MalformedRequestError(
                    f"image {image.name!r} occurs twice; send its parts consecutively"
                )
            image_names.add(image.name)
            self._add_image(image, growth)
        if not image_names:
            raise MalformedRequestError("`images` is empty; send at least one image")
        self.image_ids = np.arange(len(image_names))

    def iterate_chunks(self) -> Iterator[tuple[np.ndarray, Detections]]:
        """Yield all detections in chunks, each with the indices of its images."""
        for start in range(0, len(self.image_ids), _IMAGES_PER_CHUNK):
            chunk = slice(start, start + _IMAGES_PER_CHUNK)
            yield self.image_ids[chunk], Detections.concatenate(self._detections[chunk])

    def load_detections(self, index: int) -> Detections:
        """Return the detections of one image."""
        return self._detections[index]

    def get_scene_id(self, index: int) -> int:
        """Return `index`, because each image is a separate scene."""
        return int(index)

    def compute_excluded_mask(self, index: int, boxes: np.ndarray) -> np.ndarray:
        """Return a mask that excludes no box, because there are no labels and no AOI."""
        return np.zeros(len(boxes), bool)

    def _add_image(self, image: ClientImage, growth: RegionGrowthConfig) -> None:
        require_range(f"the width of image {image.name!r}", image.width, 1, MAX_SCENE_SIZE)
        require_range(f"the height of image {image.name!r}", image.height, 1, MAX_SCENE_SIZE)
        window = Window(0, 0, image.width, image.height)
        detections = Detections.create_empty()
        if image.outputs:
            self.output_names = self.output_names or set(image.outputs)
            if mismatched_names := self.output_names ^ image.outputs.keys():
                raise InvalidTensorError(
                    f"only one of image {image.name!r} and a previous image has "
                    f"'{min(mismatched_names).lower()}'; send the same fields for every image"
                )
            outputs = _validate_outputs(image, window)
            detections = reduce_detections(
                outputs, window, (image.width, image.height), threshold=0, growth=growth
            )
        self.windows.append(window)
        self._detections.append(detections)


def select_from_detections(
    budget: int,
    strategy_name: str,
    seed: int,
    growth: RegionGrowthConfig,
    images: Iterable[ClientImage],
) -> tuple[str, list[Query], list[str]]:
    """Select `budget` objects, and return the name of the strategy, its queries and its notes."""
    validate_request(budget, strategy_name, seed, _ALLOWED_STRATEGIES)
    source = ClientDetectionSource(images, growth)
    if not source.output_names:
        note = "there are no detections, so the images are a random sample"
        return IMAGE_RANDOM.name, _select_whole_images(source, IMAGE_RANDOM, budget, seed), [note]

    available_outputs = add_derived_outputs(source.output_names)
    strategy = resolve_strategy(strategy_name, available_outputs, BudgetUnit.OBJECTS)
    assert isinstance(strategy, DetectionStrategy)
    _require_fields(strategy, available_outputs)
    if strategy.level == Level.IMAGE:
        queries = _select_whole_images(source, strategy, budget, seed)
    else:
        max_image_size = max(max(window.width, window.height) for window in source.windows)
        occupancy = OccupancyIndex(cell_size=max_image_size // _OCCUPANCY_CELLS_PER_AXIS + 1)
        queries = select_queries(source, occupancy, strategy, budget, seed)
    notes = []
    total_cost = sum(query.cost for query in queries)
    if total_cost < budget:
        notes.append(f"the budget of {budget} exceeds the total cost of {total_cost} for all picks")
    return strategy.name, queries, notes


def _validate_outputs(image: ClientImage, window: Window) -> dict[str, np.ndarray]:
    """Check the outputs of `image`, and return them with the boxes clipped to `window`."""

    def reject_invalid(invalid_mask: np.ndarray, message: str) -> None:
        if invalid_mask.any():
            row = invalid_mask.reshape(len(invalid_mask), -1).any(axis=1).argmax()
            raise InvalidTensorError(f"image {image.name!r}, detection {row}: {message}")

    boxes = image.outputs[TensorName.BOXES]
    require_range(
        f"the number of detections in image {image.name!r}", len(boxes), 0, MAX_DETECTIONS_PER_IMAGE
    )
    for name, values in image.outputs.items():
        field = name.lower()
        reject_invalid(~np.isfinite(values), f"'{field}' has NaN or infinity; omit the detection")
        minimum, maximum = _VALUE_RANGES.get(name, (-np.inf, np.inf))
        reject_invalid(
            (values < minimum) | (values > maximum),
            f"'{field}' is out of range; send values from {minimum:g} to {maximum:g}",
        )
    if TensorName.CLASS_PROBABILITIES in image.outputs:
        reject_invalid(
            image.outputs[TensorName.CLASS_PROBABILITIES].sum(axis=1) > _MAX_PROBABILITY_SUM,
            "'class_probabilities' sums to more than 1; normalise each row",
        )
    remedy = "send left, top, right and bottom in pixels"
    reject_invalid(compute_box_area(boxes) == 0, f"the box has no area; {remedy}, or omit it")
    clipped_boxes = intersect_boxes(boxes, np.array(window.bounds))
    reject_invalid(
        compute_box_area(clipped_boxes) == 0,
        f"the box is outside the image of {window.width} x {window.height} px; {remedy}",
    )
    return image.outputs | {TensorName.BOXES: clipped_boxes}


def _require_fields(strategy: DetectionStrategy, available_outputs: set[str]) -> None:
    """Raise an error that names the request fields which `strategy` needs and the images lack."""
    # A request has no fields for ENTROPY and CLASSES. Both derive from 'class_probabilities'.
    missing_fields = [
        "'class_probabilities'" if name == TensorName.ENTROPY else f"'{name.lower()}'"
        for name in strategy.required_outputs
        if name not in available_outputs and name != TensorName.CLASSES
    ]
    if missing_fields:
        alternatives = [
            alternative
            for alternative in list_supported_strategies(available_outputs)
            if isinstance(alternative, DetectionStrategy)
        ]
        raise MalformedRequestError(
            f"{strategy.name} needs {' and '.join(missing_fields)}; "
            f"add that to each image, or use {format_strategy_names(alternatives)}"
        )


def _select_whole_images(
    source: ClientDetectionSource, strategy: DetectionStrategy, budget: int, seed: int
) -> list[Query]:
    """Select images by their mean detection score. Images without detections rank last."""
    chunks = [detections for _, detections in source.iterate_chunks()]
    scorer = build_detection_scorer(strategy.acquisition, (chunk.rows for chunk in chunks))
    means = np.concatenate([chunk.compute_image_means(scorer(chunk.rows)) for chunk in chunks])
    costs = np.concatenate([chunk.compute_image_costs() for chunk in chunks])
    uncertainties = np.nan_to_num(means, nan=-1)[:, None]
    candidates = Candidates(len(costs), seed, {TensorName.UNCERTAINTY: uncertainties})
    result = select_by_cost(strategy.tile_strategy, candidates, costs, budget)
    return [
        Query(row, PickKind.TILE, source.windows[row], max(0.0, score), int(costs[row]), reason)
        for row, score, reason in result
    ]
