"""The area of interest (AOI) that restricts one selection."""

from collections import defaultdict
from collections.abc import Sequence

import shapely
from shapely.geometry.base import BaseGeometry

from selection_service.labels.name_matching import match_scenes
from selection_service.labels.scene_index import SceneIndex
from selection_service.labels.shapes import validate_shapes
from selection_service.labels.submission import Label, Submission
from selection_service.ledger.scenes import StoredScene
from skysift_core.geometry.polygons import repair_geometries
from skysift_core.imagery.georeferencing import compute_scene_envelope, transform_shapes_to_pixels

_SEGMENTS_PER_SCENE_EDGE = 32


def serialize_aoi(labels: Sequence[Label]) -> list[list[str]]:
    """Return [hexadecimal WKB, scene, origin, CRS] for each shape, to store with the batch."""
    return [[label.wkb.hex(), label.scene, label.origin, label.crs] for label in labels]


def resolve_aoi(aoi: list[list[str]], scenes: list[StoredScene]) -> dict[int, BaseGeometry]:
    """Return the serialized `aoi` as one prepared geometry in scene pixels, by scene id.

    A shape that names a scene without georeferencing is in that scene's pixels. All other shapes
    are in map coordinates. Scenes that no shape is near have no entry.
    """
    submission = Submission("the area of interest", crs_keyword="aoi_crs")
    labels = [
        Label("", bytes.fromhex(wkb_hex), scene=scene_name, origin=origin, crs=crs)
        for wkb_hex, scene_name, origin, crs in aoi
    ]
    scenes_without_crs = [stored_scene for stored_scene in scenes if not stored_scene.scene.crs]
    scene_names = {label.scene for label in labels} - {""}
    scenes_by_name = match_scenes(scene_names, scenes_without_crs, [], submission)
    scene_index = SceneIndex(scenes, submission)

    labels_by_crs = defaultdict(list)
    shapes_by_scene: defaultdict[int, list[BaseGeometry]] = defaultdict(list)
    for label in labels:
        if label.scene in scenes_by_name:
            _, shapes = validate_shapes([label], submission)
            shapes_by_scene[scenes_by_name[label.scene].id].extend(shapes)
        elif scene_index.scenes:
            labels_by_crs[scene_index.resolve_crs(label.crs)].append(label)
    for crs, crs_labels in labels_by_crs.items():
        _, shapes = validate_shapes(crs_labels, submission, crs)
        for stored_scene, shape_indices in scene_index.find_candidate_scenes(shapes, crs):
            # Clip, because distant points may be undefined in the scene's CRS. Then subdivide,
            # because long edges become curves in that CRS.
            envelope = compute_scene_envelope(stored_scene.scene, crs)
            clipped = shapely.buffer(shapely.intersection(shapes[shape_indices], envelope), 0)
            clipped = shapely.segmentize(clipped, envelope.length / 4 / _SEGMENTS_PER_SCENE_EDGE)
            pixel_shapes = transform_shapes_to_pixels(clipped, crs, stored_scene.scene)
            shapes_by_scene[stored_scene.id].extend(repair_geometries(pixel_shapes))

    aoi_by_scene = {
        scene_id: shapely.union_all(scene_shapes)
        for scene_id, scene_shapes in shapes_by_scene.items()
    }
    shapely.prepare(list(aoi_by_scene.values()))
    return aoi_by_scene
