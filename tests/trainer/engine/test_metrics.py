import numpy as np

from trainer.engine.average_precision import AveragePrecision
from trainer.engine.metrics import summarise_ap50


def test_thirds_rank_classes_by_object_count():
    class_metrics = {}
    for class_name, object_count in {"a": 1, "b": 9, "c": 5, "d": 7, "e": 0}.items():
        object_boxes = np.reshape([(x, 0, x + 9, 9) for x in 20 * np.arange(object_count)], (-1, 4))
        detected_boxes = object_boxes if class_name in "bc" else object_boxes[:0]
        class_metrics[class_name] = AveragePrecision()
        class_metrics[class_name].add_scene(
            detected_boxes, np.ones(len(detected_boxes)), object_boxes
        )
    summary = summarise_ap50(class_metrics)
    assert summary["thirds"] == {"common": ["b", "d"], "middle": ["c"], "rare": ["a"]}
    assert summary["ap50_by_third"] == {"common": 0.5, "middle": 1, "rare": 0}
