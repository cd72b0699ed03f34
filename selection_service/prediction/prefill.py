"""Pre-filling of a batch's picks with a model's predicted objects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from selection_service.labels.classes import normalise_class_name
from selection_service.labels.merging import AnnotationGroup, merge_annotations
from selection_service.labels.pick_assignment import compute_pick_overlap
from selection_service.ledger.annotations import Annotation, decode_shapes
from selection_service.ledger.batches import get_finished_batch
from selection_service.ledger.database import Ledger
from selection_service.ledger.label_records import load_objects
from selection_service.ledger.picks import Pick, load_picks
from selection_service.ledger.prefills import Prefill, insert_prefills, load_prefills
from selection_service.ledger.scenes import load_scenes
from selection_service.ledger.settings import Settings, load_settings
from selection_service.prediction.chips import group_picks_by_scene
from selection_service.prediction.polygonizer import Polygonizer
from selection_service.prediction.predictor import Predictor, TileOutputs
from selection_service.scoring.inference_client import InferenceClient
from skysift_core.enums import PickKind
from skysift_core.errors import FailedPreconditionError, NotFoundError, UnreadableSceneError
from skysift_core.geometry.box_ops import SAME_OBJECT_IOU, compute_box_iou
from skysift_core.geometry.stitching import PaddedTile
from skysift_core.imagery.reader import open_scene
from skysift_core.imagery.scene import Scene
from skysift_core.models.manifest import ENCODER_MODEL_NAME
from skysift_core.models.tensor_contract import TensorName
from skysift_core.snapshot import SceneObject

# Both are in model pixels. Tiny polygons and pixel-level vertices only add editing work.
_MIN_POLYGON_AREA = 6
_SIMPLIFY_TOLERANCE = 1.0

type PrefillsByPick = dict[str, list[Prefill]]


class _Candidates(NamedTuple):
    """The predicted objects on one chip, as arrays [objects]. Shapes are in scene pixels."""

    shapes: np.ndarray
    class_indices: np.ndarray
    scores: np.ndarray


class Prefiller:
    """Predicts and stores the pre-filled objects of one finished batch.

    Attributes:
        classes: The workspace's classes, then the model's other classes that are not ignored.
        notes: The reason that no model is used, if none is.
    """

    def __init__(self, ledger: Ledger, inference: InferenceClient, batch_id: str) -> None:
        self._ledger = ledger
        self._batch_id = batch_id
        with ledger.begin_read() as connection:
            outcome = get_finished_batch(connection, batch_id).outcome or {}
            settings = load_settings(connection)
            self._picks = load_picks(connection, batch_id=batch_id)
            stored_scenes = load_scenes(connection, batch_id=batch_id)
        self._scenes = {stored.id: stored.scene for stored in stored_scenes}
        self._ignored_classes = settings.ignored_classes
        self.notes: list[str] = []
        try:
            self._predictor = _create_predictor(inference, outcome["model"], settings)
        except (FailedPreconditionError, NotFoundError) as error:
            self._predictor = None
            self.notes.append(f"nothing is pre-filled: {error}")
        # The model's classes take the workspace's spelling.
        spellings = {normalise_class_name(name): name for name in settings.classes}
        model_classes = self._predictor.manifest.classes if self._predictor else []
        self._class_names = [
            spellings.get(normalise_class_name(name), name) for name in model_classes
        ]
        included_classes = [name for name in self._class_names if not self._is_ignored(name)]
        self.classes = list(dict.fromkeys([*settings.classes, *included_classes]))

    def generate_prefills(self) -> Iterator[tuple[str, list[Prefill]]]:
        """Yield each pick's id and objects.

        A scene's objects are stored before they are yielded, so later calls yield the same ones.
        """
        for scene_id, picks in group_picks_by_scene(self._picks):
            yield from self._load_or_predict(scene_id, picks).items()

    def _is_ignored(self, class_name: str) -> bool:
        return normalise_class_name(class_name) in self._ignored_classes

    def _load_or_predict(self, scene_id: int, picks: list[Pick]) -> PrefillsByPick:
        with self._ledger.begin_read() as connection:
            if stored := load_prefills(connection, batch_id=self._batch_id, scene_id=scene_id):
                return stored
            labelled_objects = load_objects(connection, scene_id=scene_id)[scene_id]
        prefills = self._predict_prefills(self._scenes[scene_id], picks, labelled_objects)
        with self._ledger.begin_write() as connection:
            # A concurrent call may have stored its result during the prediction.
            if stored := load_prefills(connection, batch_id=self._batch_id, scene_id=scene_id):
                return stored
            insert_prefills(connection, prefills)
        return prefills

    def _predict_prefills(
        self, scene: Scene, picks: list[Pick], labelled_objects: list[SceneObject]
    ) -> PrefillsByPick:
        no_prefills: PrefillsByPick = {pick.id: [] for pick in picks}
        predictor = self._predictor
        if predictor is None:
            return no_prefills
        scale_factor = predictor.get_scale_factor(scene)
        labelled_tree = shapely.STRtree([scene_object.shape for scene_object in labelled_objects])
        chip_prefills: list[list[Prefill]] = []
        try:
            with open_scene(scene) as reader:
                tiles = (
                    PaddedTile(pick.area, pick.chip, reader.read_window(pick.chip, scale_factor))
                    for pick in picks
                )
                results = predictor.predict_tiles(tiles)
                for pick, (tile, outputs) in zip(picks, results, strict=True):
                    if not outputs:
                        chip_prefills.append([])
                        continue
                    candidates = _extract_candidates(predictor, tile, outputs, pick)
                    chip_prefills.append(self._filter_candidates(pick, candidates, labelled_tree))
        except UnreadableSceneError:
            return no_prefills  # StreamChips reports the error.
        return _merge_across_picks(picks, chip_prefills)

    def _filter_candidates(
        self, pick: Pick, candidates: _Candidates, labelled_tree: shapely.STRtree
    ) -> list[Prefill]:
        """Keep the unlabelled candidates that belong to `pick`, by descending overlap with it."""
        shapes = candidates.shapes
        areas = np.tile(pick.area.bounds, (len(shapes), 1))
        overlaps = compute_pick_overlap(shapes, areas, np.full(len(shapes), pick.kind))
        candidate_indices, labelled_indices = labelled_tree.query(shapes)
        iou = compute_box_iou(
            shapely.bounds(shapes[candidate_indices]),
            shapely.bounds(labelled_tree.geometries[labelled_indices]),
        )
        overlaps[candidate_indices[iou > SAME_OBJECT_IOU]] = 0
        indices = [index for index in np.argsort(-overlaps, stable=True) if overlaps[index]]
        if pick.kind == PickKind.BOX:
            indices = indices[:1]
        prefills = []
        for index in indices:
            class_name = self._class_names[candidates.class_indices[index]]
            if not self._is_ignored(class_name):
                annotation = Annotation(class_name, shapes[index].wkb)
                prefills.append(Prefill(annotation, float(candidates.scores[index])))
        return prefills


def _create_predictor(
    inference: InferenceClient, model_reference: str, settings: Settings
) -> Predictor | None:
    """Use the trained model that selected the batch, or else the only served model, if any."""
    if model_reference and model_reference.partition(":")[0] != ENCODER_MODEL_NAME:
        models = [inference.get_model(model_reference)]
    else:
        models = inference.list_served_models()
    if not models:
        return None
    if len(models) > 1:
        raise FailedPreconditionError(
            f"{len(models)} models are served, and none of them selected this batch"
        )
    models[0].require_compatible(settings)
    return Predictor(inference, models[0])


def _extract_candidates(
    predictor: Predictor, tile: PaddedTile, outputs: TileOutputs, pick: Pick
) -> _Candidates:
    if not predictor.model.is_detector:
        return _extract_polygons(tile, outputs, predictor.threshold)
    # A box pick queries one detection, whatever its score.
    min_score = -np.inf if pick.kind == PickKind.BOX else predictor.threshold
    return _extract_boxes(tile, outputs, min_score)


def _extract_boxes(tile: PaddedTile, outputs: TileOutputs, min_score: float) -> _Candidates:
    """Return the boxes that remain after class-agnostic NMS and are at least one pixel in size."""
    from skysift_core.geometry.nms import compute_nms_indices  # numba is slow to import.

    boxes = tile.transform_boxes_to_scene(outputs[TensorName.BOXES])
    scores = outputs[TensorName.SCORES]
    rows = compute_nms_indices(boxes, SAME_OBJECT_IOU)
    rows = rows[(boxes[rows, 2:] - boxes[rows, :2] >= 1).all(axis=1)]
    rows = rows[scores[rows] >= min_score]
    class_indices = outputs[TensorName.CLASSES][rows].astype(int) - 1
    return _Candidates(shapely.box(*boxes[rows].T), class_indices, scores[rows])


def _extract_polygons(tile: PaddedTile, outputs: TileOutputs, threshold: float) -> _Candidates:
    """Return the simplified outlines of each class's connected components."""
    class_candidates = []
    for class_index, probability in enumerate(outputs[TensorName.PROBABILITY]):
        polygonizer = Polygonizer(threshold)
        polygonizer.add_tile(probability)
        shapes, scores = polygonizer.pop_completed()
        is_large = shapely.area(shapes) >= _MIN_POLYGON_AREA
        # Labelling tools do not support holes.
        exteriors = shapely.get_exterior_ring(shapely.get_geometry(shapes[is_large], 0))
        simplified = np.asarray(shapely.simplify(shapely.polygons(exteriors), _SIMPLIFY_TOLERANCE))
        shapes = shapely.transform(simplified, tile.transform_points_to_scene)
        class_candidates.append((shapes, np.full(len(shapes), class_index), scores[is_large]))
    return _Candidates(*map(np.concatenate, zip(*class_candidates, strict=True)))


def _merge_across_picks(picks: list[Pick], chip_prefills: list[list[Prefill]]) -> PrefillsByPick:
    """Merge the parts of each object that spans several chips, and assign it to its picks.

    An object keeps the highest score of its parts. It belongs to the picks that predicted a part,
    and to every tile or region pick that it overlaps sufficiently.
    """
    groups = [
        AnnotationGroup([prefill.annotation for prefill in prefills], None, pick.chip)
        for pick, prefills in zip(picks, chip_prefills, strict=True)
    ]
    # `merge_annotations` identifies parts by their index in the concatenation of all groups.
    part_picks = [index for index, prefills in enumerate(chip_prefills) for _ in prefills]
    part_scores = [prefill.score for prefills in chip_prefills for prefill in prefills]
    merged_objects = list(merge_annotations(groups))
    assigned_picks = [{part_picks[part] for part in parts} for _, parts in merged_objects]

    areas = np.array([pick.area.bounds for pick in picks])
    kinds = np.array([pick.kind for pick in picks])
    shapes = decode_shapes(annotation for annotation, _ in merged_objects)
    object_indices, pick_indices = shapely.STRtree(shapely.box(*areas.T)).query(shapes)
    overlaps = compute_pick_overlap(
        shapes[object_indices], areas[pick_indices], kinds[pick_indices]
    )
    is_assigned = (overlaps > 0) & (kinds[pick_indices] != PickKind.BOX)
    for object_index, pick_index in zip(
        object_indices[is_assigned], pick_indices[is_assigned], strict=True
    ):
        assigned_picks[object_index].add(pick_index)

    prefills_by_pick: PrefillsByPick = {pick.id: [] for pick in picks}
    for (annotation, parts), object_picks in zip(merged_objects, assigned_picks, strict=True):
        prefill = Prefill(annotation, max(part_scores[part] for part in parts))
        for pick_index in object_picks:
            prefills_by_pick[picks[pick_index].id].append(prefill)
    return prefills_by_pick
