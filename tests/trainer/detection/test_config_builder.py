from dataclasses import replace

import shapely

from skysift_core.imagery.inspection import inspect_scene
from skysift_core.snapshot import LabelledScene, SceneObject, Snapshot
from tests.support import write_raster
from trainer.detection.config_builder import (
    build_detector_config,
    has_sufficient_anchors,
    measure_object_sizes,
)


def test_config_adapts_to_the_smallest_class_even_if_it_is_rare(tmp_path):
    scene = inspect_scene(str(write_raster(tmp_path / "a.tif")))

    def build_config(objects):
        snapshot = Snapshot(1, 512, 1.0, ["plane", "car"], [LabelledScene(scene, [], objects)])
        return build_detector_config("slim", measure_object_sizes(snapshot), tile_size=512)

    planes = [SceneObject("plane", shapely.box(0, 0, 80, 80))] * 99
    large = build_config(planes)
    mixed = build_config([*planes, SceneObject("car", shapely.box(0, 0, 12, 12))])
    assert (large.zoom, large.first_stage, large.margin) == (0.5, 1, 48)
    assert (mixed.zoom, mixed.first_stage, mixed.anchor_sizes[0][0]) == (1, 0, 12)
    assert not has_sufficient_anchors(large, mixed)
    assert has_sufficient_anchors(mixed, replace(mixed, margin=0))
