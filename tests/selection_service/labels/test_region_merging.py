"""Merging the annotations of an object that the edge of a region splits."""

import pytest
import shapely

from selection_service.labels.merging import AnnotationGroup, build_whole_objects
from selection_service.ledger.annotations import Annotation, compute_bounds
from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window


@pytest.mark.parametrize(
    ("left_box", "left_kind", "right_box"),
    [
        ((504, 100, 512, 120), PickKind.TILE, (512, 100, 544, 120)),
        ((504, 100, 544, 120), PickKind.REGION, (519, 100, 544, 120)),
        ((504, 100, 544, 120), PickKind.REGION, (530, 100, 544, 120)),
    ],
)
def test_annotation_clipped_by_region_edge_merges_with_the_rest(left_box, left_kind, right_box):
    groups = [
        AnnotationGroup([Annotation("car", shapely.box(*box).wkb)], area, None, kind)
        for box, area, kind in [
            (left_box, Window(0, 0, 512, 512), left_kind),
            (right_box, Window(right_box[0], 90, 60, 60), PickKind.REGION),
        ]
    ]
    assert compute_bounds(build_whole_objects(groups)).tolist() == [[504, 100, 544, 120]]
