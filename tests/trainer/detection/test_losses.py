"""The anchors and RoIs that supervise a detector when the labels are partial."""

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from skysift_core.enums import PickKind
from skysift_core.geometry.box_ops import compute_box_iou
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.networks.device import Device
from skysift_core.networks.rpn import RpnOutput
from skysift_core.runtime.progress import ignore_progress
from skysift_core.snapshot import LabelledScene, ReviewedArea, SceneObject, Snapshot
from tests.support import build_random_detector, generate_texture, write_raster
from trainer.detection.assignment import DetectionTargets
from trainer.detection.batch import CropLabels, LabelledBoxes
from trainer.detection.crops import Crop, collate_crops
from trainer.detection.losses import compute_head_loss, compute_rpn_loss, sample_rois
from trainer.detection.patches import PatchStore, build_labelled_patches, compute_review_groups
from trainer.detection.train_step import DetectionTrainStep

CPU = Device(torch.device("cpu"), torch.float32)
CLASSES = ("plane", "ship")
LEFT_HALF = ReviewedArea(Window(0, 0, 32, 64), CLASSES, PickKind.REGION)
POSITIVE, NEGATIVE, IGNORED = 1, -1, 0


@pytest.fixture(scope="module")
def build_targets(tmp_path_factory):
    """A function that passes the labels of a 64 px scene through the data pipeline."""
    path = write_raster(tmp_path_factory.mktemp("scene") / "a.tif", generate_texture(64, 64))

    def build_scene_targets(areas, *plane_boxes):
        objects = [SceneObject("plane", shapely.box(*box)) for box in plane_boxes]
        labelled_scene = LabelledScene(inspect_scene(str(path)), areas, objects)
        snapshot = Snapshot(1, 64, 1.0, list(CLASSES), [labelled_scene])
        rng = np.random.default_rng(0)
        patches = build_labelled_patches(snapshot, margin=64, min_size=64, rng=rng)
        [patch] = PatchStore(patches, scale_factor=1, stage="", progress=ignore_progress).patches
        batch = collate_crops([Crop(patch, 0, 0)], 64, compute_review_groups(snapshot).max() + 1)
        return DetectionTargets(batch.labels, batch.unreviewed, scale_factor=1, device=CPU)

    return build_scene_targets


def compute_anchor_labels(targets, boxes, logit=0.5):
    """Return POSITIVE, NEGATIVE or IGNORED for each box, from the sign of the RPN's gradient."""
    logits = torch.full((1, len(boxes)), logit, requires_grad=True)
    anchors = torch.tensor(boxes, dtype=torch.float32)
    rpn_output = RpnOutput(anchors, logits, torch.zeros(1, len(boxes), 4), [len(boxes)])
    loss, _ = compute_rpn_loss(rpn_output, targets)
    [gradient] = torch.autograd.grad(loss, logits)
    return (-gradient[0].sign()).tolist()


def compute_roi_classes(targets, boxes):
    """Return the class id of each box as a proposal, or None if it is not sampled."""
    rois = sample_rois(torch.tensor([boxes], dtype=torch.float32), targets)
    class_ids = dict(zip(map(tuple, rois.boxes.tolist()), rois.class_ids.tolist(), strict=True))
    return [class_ids.get(box) for box in boxes]


def test_background_boxes_must_be_almost_entirely_inside_a_region(build_targets):
    targets = build_targets([LEFT_HALF], (4, 4, 20, 20))
    boxes = [
        (5, 4, 21, 20),  # On the object.
        (4, 40, 24, 60),  # Inside the region.
        (13, 40, 33, 60),  # 5% outside.
        (20, 40, 40, 60),  # 40% outside.
        (40, 40, 60, 60),  # Entirely outside.
    ]
    assert compute_anchor_labels(targets, boxes) == [POSITIVE, NEGATIVE, NEGATIVE, IGNORED, IGNORED]
    assert compute_roi_classes(targets, boxes) == [1, 0, 0, None, None]


def test_adjacent_regions_form_one_reviewed_area(build_targets):
    right_half = LEFT_HALF._replace(window=Window(32, 0, 32, 64))
    targets = build_targets([LEFT_HALF, right_half])
    assert compute_anchor_labels(targets, [(20, 40, 40, 60)]) == [NEGATIVE]


def test_box_pick_supervises_only_its_object_or_its_own_box(build_targets):
    box_pick = ReviewedArea(Window(10, 10, 40, 40), CLASSES, PickKind.BOX)
    object_box = (8, 8, 32, 40)
    boxes = [(11, 11, 51, 50), (30, 30, 44, 44), object_box]
    unmatched = build_targets([box_pick])
    assert compute_anchor_labels(unmatched, boxes) == [NEGATIVE, IGNORED, IGNORED]
    assert compute_roi_classes(unmatched, boxes) == [0, None, None]
    matched = build_targets([box_pick], object_box)
    assert compute_anchor_labels(matched, boxes) == [IGNORED, IGNORED, POSITIVE]
    assert compute_roi_classes(matched, boxes) == [None, None, 1]


def test_background_does_not_suppress_an_unreviewed_class(build_targets):
    targets = build_targets([LEFT_HALF._replace(classes=("plane",))])
    assert compute_anchor_labels(targets, [(4, 40, 24, 60)], logit=0.5) == [IGNORED]
    assert compute_anchor_labels(targets, [(4, 40, 24, 60)], logit=-0.5) == [NEGATIVE]
    network, _ = build_random_detector()
    rois = sample_rois(torch.tensor([[[4.0, 40, 24, 60]]]), targets)
    features = torch.rand(len(rois.boxes), 32)
    compute_head_loss(network, features, rois, review_group_ids=torch.tensor([0, 1])).backward()
    background_gradient, plane_gradient, ship_gradient = network.classifier.bias.grad
    assert background_gradient < 0 < plane_gradient
    assert ship_gradient == 0


@given(st.integers(0, 10**6))
def test_anchors_on_an_object_that_a_region_excludes_are_ignored(build_targets, seed):
    rng = np.random.default_rng(seed)
    corner = rng.uniform((20, 0), 44)
    shape = shapely.box(*corner, *corner + rng.uniform(6, 20, 2))
    if shape.intersection(shapely.box(*LEFT_HALF.window.bounds)).area < shape.area / 4:
        boxes = shapely.box(*(shape.bounds + rng.normal(0, 3, (200, 4))).clip(0, 64).T)
        intersections = shapely.area(shapely.intersection(boxes, shape))
        iou = intersections / (shapely.area(boxes) + shape.area - intersections)
        anchors = [shape.bounds, *shapely.bounds(boxes[iou >= 0.4]).tolist()]
        assert set(compute_anchor_labels(build_targets([LEFT_HALF]), anchors)) == {IGNORED}


@given(st.integers(0, 10**6))
def test_batched_matching_equals_per_crop_matching(seed):
    rng = np.random.default_rng(seed)

    def generate_boxes(count):
        corners = rng.uniform(0, 44, (count, 2))
        return np.c_[corners, corners + rng.uniform(4, 20, (count, 2))]

    labels = [
        CropLabels(
            LabelledBoxes(generate_boxes(object_count), rng.integers(1, 3, object_count)),
            generate_boxes(truncated_count),
            LabelledBoxes(generate_boxes(negative_count), rng.random((negative_count, 2)) < 0.5),
        )
        for object_count, truncated_count, negative_count in rng.integers(0, 4, (3, 3))
    ]
    unreviewed = (rng.random((3, 2, 2, 2)) < 0.4).repeat(32, 2).repeat(32, 3)
    anchors = torch.tensor(np.vstack([generate_boxes(60), labels[0].negative_boxes.boxes])).float()
    batched = DetectionTargets(labels, unreviewed, 1, CPU).match_boxes(anchors[None])
    for index, crop in enumerate(labels):
        single = DetectionTargets([crop], unreviewed[[index]], 1, CPU).match_boxes(anchors[None])
        for actual, expected in zip(batched, single, strict=True):
            assert torch.equal(actual[index], expected[0])
        iou = compute_box_iou(anchors.numpy()[:, None], crop.objects.boxes)
        assert np.allclose(batched.iou[index], iou.max(1, initial=0), atol=1e-5)
        assert batched.is_best_match[index].sum() == len(set(iou.argmax(0)[iou.any(0)]))


@pytest.mark.parametrize("reviewed_classes", [CLASSES, ()])
def test_batch_without_objects_has_finite_gradients(build_targets, reviewed_classes):
    network, manifest = build_random_detector()
    train_step = DetectionTrainStep(network, manifest, torch.tensor([0, 0]), CPU)
    targets = build_targets([LEFT_HALF._replace(classes=reviewed_classes)])
    loss = train_step.compute_loss(torch.randn(1, 3, 64, 64), targets)
    loss.backward()
    gradients = torch.cat(
        [parameter.grad.ravel() for parameter in network.parameters() if parameter.grad is not None]
    )
    assert gradients.isfinite().all()
    assert (loss > 0) == gradients.any() == bool(reviewed_classes)
