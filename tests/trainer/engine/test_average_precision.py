import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from trainer.engine.average_precision import AveragePrecision

OBJECT_COUNTS = [150, 0, 20]


def build_coco_dataset(annotations):
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image_id} for image_id in range(len(OBJECT_COUNTS))],
        "categories": [{"id": 1}],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": 1,
                "iscrowd": 0,
                "area": 1,
                "score": score,
                "bbox": [*box[:2], *(box[2:] - box[:2])],
            }
            for annotation_id, (image_id, box, score) in enumerate(annotations, 1)
        ],
    }
    dataset.createIndex()
    return dataset


@pytest.mark.parametrize("seed", range(4))
def test_ap50_equals_pycocotools_without_detection_limit(seed):
    rng = np.random.default_rng(seed)
    metric = AveragePrecision()
    ground_truth, detections = [], []
    for image_id, object_count in enumerate(OBJECT_COUNTS):
        corners = rng.uniform(0, 200, (object_count, 2))
        true_boxes = np.hstack([corners, corners + rng.uniform(20, 30, (object_count, 2))])
        boxes = np.vstack([true_boxes[5:], true_boxes[::3], [[0, 0, 25, 25]]])
        boxes = boxes + rng.uniform(-6, 6, boxes.shape)
        scores = rng.random(len(boxes))
        metric.add_scene(boxes, scores, true_boxes)
        ground_truth += [(image_id, box, 1) for box in true_boxes]
        detections += [(image_id, box, score) for box, score in zip(boxes, scores, strict=True)]
    reference = COCOeval(build_coco_dataset(ground_truth), build_coco_dataset(detections), "bbox")
    reference.params.maxDets = [10_000]
    reference.params.iouThrs = np.array([0.5])
    reference.evaluate()
    reference.accumulate()
    expected = reference.eval["precision"][0, :, 0, 0, 0].mean()
    assert 0.2 < metric.compute_ap() == pytest.approx(expected)


def test_ap50_without_detections_is_zero():
    metric = AveragePrecision()
    metric.add_scene(np.empty((0, 4)), np.empty(0), np.array([[0.0, 0, 5, 5]]))
    assert metric.compute_ap() == 0
