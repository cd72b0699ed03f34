"""Importing the labels and statuses of picks."""

import io
from contextlib import closing

import numpy as np
import pytest
import shapely
from PIL import Image

from selection_service.ledger.database import Ledger
from skysift_core.errors import (
    EmptyImportError,
    InvalidArgumentError,
    InvalidLabelError,
    UnknownClassError,
    UnmatchedLabelsError,
)
from tests.support import (
    build_coco,
    build_feature,
    generate_texture,
    get_stored_boxes,
    set_statuses,
    write_geojson,
    write_json,
    write_raster,
)

TILE_BOXES = [(10, 10, 30, 30), (80, 10, 100, 30), (10, 80, 30, 100), (80, 80, 100, 100)]
"""One box inside each tile, in row-major order."""
CORNER_BOX = (50, 54, 80, 76)
"""A box that overlaps all four tiles."""


class FourTileBatch:
    """A batch of all 2 x 2 tiles of one scene. `picks` is in row-major order."""

    def __init__(self, client, root):
        self.client = client
        self.root = root
        self.directory = root / "round"
        scene_path = write_raster(root / "a.tif", generate_texture(128, 128))
        client.add(scene_path, tile_size=64, classes=["plane"])
        picks = client.select(4, self.directory, strategy="random")["picks"]
        self.picks = sorted(picks, key=lambda pick: (pick["row"], pick["col"]))

    def set_statuses(self, *statuses):
        """Set the statuses of the first picks in the batch file, and the others to pending."""
        pick_ids = (pick["id"] for pick in self.picks)
        set_statuses(self.directory, dict(zip(pick_ids, statuses, strict=False)))

    def import_geojson(self, labels, **options):
        """Import `labels`, each of which is a GeoJSON feature or the box of a plane."""
        features = [
            label if isinstance(label, dict) else build_feature(label, scene="a.tif")
            for label in labels
        ]
        path = write_geojson(self.root / "labels.geojson", features)
        return self.client.import_labels(path, self.directory, **options)

    def import_coco(self, boxes_by_image):
        path = write_json(self.root / "labels.json", build_coco(boxes_by_image))
        return self.client.import_labels(path, self.directory)

    def get_reviewed_areas(self):
        """Return the classes of each reviewed area, by its top left corner."""
        return {
            (area.window.col, area.window.row): area.classes
            for labelled_scene in self.client.snapshot().scenes
            for area in labelled_scene.areas
        }


@pytest.fixture
def batch(client, tmp_path):
    return FourTileBatch(client, tmp_path)


def test_only_done_picks_become_reviewed_areas(batch, client):
    batch.set_statuses(" Done", "skipped")
    result = batch.import_geojson([])
    assert (result["done"], result["skipped"], result["pending"]) == (1, 1, 2)
    assert batch.get_reviewed_areas() == {(0, 0): ("plane",)}
    batch.import_geojson([], all_reviewed=True)
    assert batch.get_reviewed_areas().keys() == {(0, 0), (0, 64), (64, 64)}
    assert client.release(batch.directory) == {"released": 1}


def test_objects_outside_reviewed_areas_are_positives_only(batch, client):
    assert "positives only" in batch.import_geojson(TILE_BOXES[:1])["notes"][0]
    assert get_stored_boxes(client) == TILE_BOXES[:1]
    assert not batch.get_reviewed_areas()
    batch.import_geojson(TILE_BOXES[:1], all_reviewed=True)
    assert get_stored_boxes(client) == TILE_BOXES[:1]
    assert len(batch.get_reviewed_areas()) == 4


def test_import_is_idempotent_regardless_of_order_and_duplicates(batch, client):
    result = batch.import_geojson([*TILE_BOXES, CORNER_BOX, TILE_BOXES[0]], all_reviewed=True)
    assert result["changed"]
    expected_snapshot = client.snapshot()
    result = batch.import_geojson([CORNER_BOX, *reversed(TILE_BOXES)], all_reviewed=True)
    assert not result["changed"]
    assert client.snapshot() == expected_snapshot
    assert client.status()["objects"] == {"plane": 5}


def test_correction_supersedes_annotations_and_keeps_history(batch, client, tmp_path):
    batch.import_geojson(TILE_BOXES, all_reviewed=True)
    corrected_boxes = [(25, 25, 45, 45), *TILE_BOXES[1:3]]
    withdrawn_note, kept_note = batch.import_geojson(corrected_boxes)["notes"]
    assert withdrawn_note.startswith("1 ")
    assert "withdrawn" in withdrawn_note
    assert "`replace`" in kept_note
    assert get_stored_boxes(client) == sorted([*corrected_boxes, TILE_BOXES[3]])

    batch.import_geojson(corrected_boxes, replace=True)
    assert get_stored_boxes(client) == sorted(corrected_boxes)
    assert len(batch.get_reviewed_areas()) == 4
    ledger = Ledger(str(tmp_path / "workspace/ledger.sqlite"))
    with closing(ledger), ledger.begin_read() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM drawings").scalar() == 5


def test_partial_import_keeps_the_objects_of_previous_parts(batch, client):
    margin_box = (40, 50, 60, 62)  # In the first tile, and visible on the chips below it.
    batch.set_statuses("done", "done")
    batch.import_geojson(TILE_BOXES[:2])
    for _ in range(2):
        result = batch.import_geojson([*TILE_BOXES[2:], margin_box], all_reviewed=True)
        assert get_stored_boxes(client) == sorted([*TILE_BOXES, margin_box])
    assert "kept" in result["notes"][0]
    batch.import_geojson(TILE_BOXES[2:], replace=True)
    assert get_stored_boxes(client) == TILE_BOXES[2:]


@pytest.mark.parametrize("clip_window", [None, "tile", "chip"])
def test_object_on_the_corner_of_four_picks_is_merged(batch, client, clip_window):
    expected_box = (30, 54, 100, 76)
    prefix = "chip_" if clip_window == "chip" else ""
    features = []
    for pick in batch.picks:
        shape = shapely.box(*expected_box)
        if clip_window:
            left, top, width, height = (
                pick[prefix + key] for key in ("col", "row", "width", "height")
            )
            shape = shape.intersection(shapely.box(left, top, left + width, top + height))
        features.append(build_feature(shape, pick=pick["id"]))
    batch.import_geojson(features, all_reviewed=True)
    assert get_stored_boxes(client) == [expected_box]


def test_distinct_objects_are_not_merged(batch, client):
    left_id, right_id = (pick["id"] for pick in batch.picks[:2])
    features = [
        # Overlapping, but on the same pick.
        build_feature((10, 10, 30, 30), pick=left_id),
        build_feature((11, 11, 31, 31), pick=left_id),
        # Cut by the same seam, but misaligned.
        build_feature((50, 0, 64, 10), pick=left_id),
        build_feature((64, 9, 80, 20), pick=right_id),
        # Aligned at the seam, but of different classes.
        build_feature((50, 40, 64, 50), pick=left_id),
        build_feature((64, 40, 80, 50), "ship", pick=right_id),
    ]
    batch.import_geojson(features, all_reviewed=True, new_classes=["ship"])
    assert client.status()["objects"] == {"plane": 5, "ship": 1}


def test_coco_images_are_matched_to_chips_by_name(batch, client):
    first_id, last_id = batch.picks[0]["id"], batch.picks[3]["id"]
    result = batch.import_coco(
        {f"export/{last_id}_png.rf.123.jpg": [(32, 32, 52, 52)], f"{first_id}.png": []}
    )
    assert get_stored_boxes(client) == [TILE_BOXES[3]]
    assert (result["done"], result["pending"]) == (1, 3)


def test_listed_chip_without_objects_withdraws_nothing(batch, client):
    first_chip, second_chip = (f"{pick['id']}.png" for pick in batch.picks[:2])
    batch.import_coco({first_chip: [(1, 1, 9, 9)], second_chip: [(30, 1, 39, 9), (50, 1, 59, 9)]})
    assert len(get_stored_boxes(client)) == 3
    batch.import_coco({first_chip: [(20, 20, 29, 29)], second_chip: []})
    assert len(get_stored_boxes(client)) == 3
    batch.import_coco({second_chip: [(30, 30, 39, 39)]})
    assert len(get_stored_boxes(client)) == 2


def test_classes_can_be_imported_from_separate_files(batch, client):
    batch.import_geojson(TILE_BOXES, all_reviewed=True)
    ship = build_feature((35, 35, 45, 45), "ship", scene="a.tif")
    batch.import_geojson([ship], all_reviewed=True, new_classes=["ship"])
    assert client.status()["objects"] == {"plane": 4, "ship": 1}
    batch.import_geojson([ship, build_feature(TILE_BOXES[0], "ship", scene="a.tif")])
    assert client.status()["objects"] == {"plane": 3, "ship": 2}


def test_one_layer_can_accumulate_labels_across_batches(client, pool, tmp_path):
    def build_square(batch, size):
        [pick] = batch["picks"]
        x, y = pick["col"] + 20, pick["row"] + 20
        return build_feature((x, y, x + size, y + size), scene=pick["scene"])

    def import_features(features, batch):
        path = write_geojson(tmp_path / "labels.geojson", features)
        return client.import_labels(path, batch["id"], all_reviewed=True)

    first, second = (client.select(1, strategy="random", seed=seed) for seed in (1, 2))
    with pytest.raises(UnmatchedLabelsError):
        import_features([build_square(first, 20)], second)
    import_features([build_square(first, 20)], first)
    result = import_features([build_square(first, 20), build_square(second, 20)], second)
    assert not result["notes"]
    import_features([build_square(first, 5), build_square(second, 20)], first)
    assert sorted(right - left for left, _, right, _ in get_stored_boxes(client)) == [5, 20]


def test_objects_without_a_batch_accumulate_until_replaced(client, pool, tmp_path):
    def import_box(box, **options):
        path = write_geojson(tmp_path / "labels.geojson", [build_feature(box, scene="a.tif")])
        client.import_labels(path, **options)

    import_box(TILE_BOXES[0])
    import_box((11, 11, 29, 29))
    assert get_stored_boxes(client) == [(11, 11, 29, 29)]
    import_box(TILE_BOXES[1])
    assert len(get_stored_boxes(client)) == 2
    import_box(TILE_BOXES[1], replace=True)
    assert get_stored_boxes(client) == [TILE_BOXES[1]]


def test_released_pick_on_a_test_scene_cannot_become_done(batch, client, tmp_path):
    client.release(batch.directory)
    client.add(tmp_path / "a.tif", split="test")
    batch.set_statuses("done")
    with pytest.raises(EmptyImportError):
        batch.import_geojson([])
    client.add(write_raster(tmp_path / "b.tif"))
    assert client.select(1, strategy="random")["picks"][0]["scene"] == "b.tif"


def test_import_rejects_a_label_outside_the_chip_that_it_names(batch):
    pick_id = batch.picks[3]["id"]
    with pytest.raises(InvalidLabelError, match=pick_id):
        batch.import_geojson([build_feature(TILE_BOXES[0], pick=pick_id)])


def test_chips_show_stored_objects(batch, client):
    batch.import_geojson(TILE_BOXES[:1])
    [(_, png)] = client.chips(batch.directory, [batch.picks[0]["id"]])
    assert (np.array(Image.open(io.BytesIO(png)))[10, 10:30] == (0, 255, 255)).all()


def test_new_class_is_not_assumed_absent_from_previous_picks(batch):
    batch.set_statuses("done")
    batch.import_geojson(TILE_BOXES[:1])
    ship = build_feature(TILE_BOXES[1], "ship", scene="a.tif")
    batch.set_statuses("done", "done")
    batch.import_geojson([TILE_BOXES[0], ship], new_classes=["ship"])
    assert batch.get_reviewed_areas() == {(0, 0): ("plane",), (64, 0): ("plane", "ship")}


@pytest.mark.parametrize(
    ("feature", "error_class", "expected_term"),
    [
        (build_feature(TILE_BOXES[1], "plnae", scene="a.tif"), UnknownClassError, "'plane'"),
        (build_feature((200, 200, 220, 220), scene="a.tif"), InvalidLabelError, "128 x 128"),
        (build_feature(TILE_BOXES[1], scene="b.tif"), UnmatchedLabelsError, r"'b\.tif'"),
        (build_feature(TILE_BOXES[1], pick="p0123456789-0001"), UnmatchedLabelsError, "p0123"),
        (build_feature(TILE_BOXES[1]), UnmatchedLabelsError, "'scene'"),
        (build_feature((5, 5, 5, 9), scene="a.tif"), InvalidLabelError, "area"),
        (build_feature((3.1, 45.1, 3.1003, 45.1003), scene="a.tif"), InvalidLabelError, "a pixel"),
        (build_feature(shapely.Point(5, 5), scene="a.tif"), InvalidLabelError, "polygon"),
        (build_feature((5, 5, 1e300, 9), scene="a.tif"), InvalidLabelError, "finite number"),
        (build_feature(TILE_BOXES[1], None, scene="a.tif"), InvalidLabelError, "class"),
    ],
)
def test_one_invalid_label_rolls_back_the_import(
    batch, client, feature, error_class, expected_term
):
    expected_status = client.status()
    with pytest.raises(error_class, match=rf"labels\.geojson, feature 2: .*{expected_term}"):
        batch.import_geojson([TILE_BOXES[0], feature], all_reviewed=True)
    assert client.status() == expected_status


def test_import_rejects_a_file_without_objects_or_statuses(batch):
    with pytest.raises(EmptyImportError, match="`all_reviewed`"):
        batch.import_geojson([])


def test_import_rejects_an_unknown_status(batch):
    batch.set_statuses("finished")
    with pytest.raises(InvalidArgumentError, match="'finished'"):
        batch.import_geojson([])
