"""The pixels that supervise a U-Net when the labels are partial."""

import pytest
import shapely
import torch

from skysift_core.enums import PickKind
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.runtime.progress import ignore_progress
from skysift_core.snapshot import LabelledScene, ReviewedArea, SceneObject, Snapshot
from tests.support import generate_texture, write_raster
from trainer.segmentation.tile_store import TileStore, find_labelled_tiles
from trainer.segmentation.train_step import compute_pixel_weights, compute_segmentation_loss


def count_supervised_pixels(directory, classes, areas, objects):
    """Return the counts [tiles, classes] for the labelled tiles of a scene of 3 x 1 tiles."""
    scene = inspect_scene(str(write_raster(directory / "a.tif", generate_texture(192, 64))))
    snapshot = Snapshot(1, 64, 1.0, classes, [LabelledScene(scene, areas, objects)])
    store = TileStore(find_labelled_tiles(snapshot.scenes, 64), snapshot, ignore_progress)
    weights = compute_pixel_weights(
        torch.tensor(store.targets),
        valid=torch.tensor(~store.nodata[:, None]),
        reviewed=torch.tensor(store.reviewed),
    )
    return (weights > 0).sum((2, 3)).tolist()


def test_only_reviewed_areas_and_objects_are_supervised(tmp_path):
    area = ReviewedArea(Window(0, 0, 64, 64), ("plane",))
    outside_object = SceneObject("ship", shapely.box(70, 10, 90, 30))
    counts = count_supervised_pixels(tmp_path, ["plane", "ship"], [area], [outside_object])
    assert counts == [[64 * 64, 0], [0, pytest.approx(314, abs=5)]]


def test_background_is_supervised_inside_regions_and_not_in_box_picks(tmp_path):
    areas = [
        ReviewedArea(Window(60, 0, 10, 20), ("plane",), PickKind.REGION),
        ReviewedArea(Window(0, 30, 30, 30), ("plane",), PickKind.BOX),
    ]
    assert count_supervised_pixels(tmp_path, ["plane"], areas, []) == [[4 * 20], [6 * 20]]


@pytest.mark.parametrize("use_dice", [False, True])
@pytest.mark.parametrize(("is_reviewed", "expected_count"), [(True, 32), (False, 0)])
def test_loss_has_no_gradient_on_unreviewed_or_nodata_pixels(use_dice, is_reviewed, expected_count):
    logits = torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.zeros(2, 2, 8, 8)
    valid = torch.ones(2, 1, 8, 8, dtype=torch.bool)
    valid[0, :, :4] = False
    reviewed = torch.tensor([[is_reviewed, False], [False, False]])
    weights = compute_pixel_weights(targets, valid, reviewed)
    loss = compute_segmentation_loss(logits, targets, weights, use_dice=use_dice)
    [gradient] = torch.autograd.grad(loss, logits)
    assert loss.isfinite()
    assert (gradient != 0).sum() == expected_count
