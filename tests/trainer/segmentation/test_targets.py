import shapely

from skysift_core.imagery.grid import Window
from trainer.segmentation.batch import BACKGROUND, GAP, OBJECT
from trainer.segmentation.targets import build_target_mask, find_box_classes, inscribe_ellipse

BOX = shapely.box(0, 0, 30, 10)
CIRCLE = shapely.Point(0, 0).buffer(5)


def test_class_with_a_minority_of_rectangles_is_not_a_box_class():
    objects = [("plane", BOX), ("roof", BOX), ("roof", CIRCLE), ("roof", CIRCLE)]
    assert find_box_classes(objects) == {"plane"}


def test_inscribe_ellipse_preserves_box_bounds_and_other_shapes():
    assert inscribe_ellipse(BOX).bounds == BOX.bounds
    assert inscribe_ellipse(CIRCLE) is CIRCLE


def test_gaps_do_not_erase_duplicate_or_small_dense_objects():
    def count_object_pixels(boxes):
        shapes = [shapely.box(*box) for box in boxes]
        mask = build_target_mask(shapes, Window(0, 0, 64, 64), scale_factor=1, size=64)
        return (mask == OBJECT).sum()

    assert count_object_pixels([(10, 10, 30, 30), (11, 10, 31, 30)]) == 20 * 21
    assert count_object_pixels([(x, 0, x + 2, 5) for x in range(0, 30, 3)]) == 10 * 2 * 5


def test_touching_objects_are_separated_by_a_gap():
    shapes = [shapely.box(100, 20, 140, 60), shapely.box(140, 20, 180, 60)]
    mask = build_target_mask(shapes, Window(80, 0, 128, 128), scale_factor=0.5, size=64)
    expected = [BACKGROUND, OBJECT, GAP, GAP, OBJECT, BACKGROUND]
    assert mask[20, [5, 15, 29, 30, 45, 55]].tolist() == expected
