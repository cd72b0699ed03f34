"""The ledger's format version, and the stored form of enums."""

from contextlib import closing

import pytest

from selection_service.ledger.database import Ledger
from selection_service.ledger.picks import load_picks
from selection_service.ledger.schema import FORMAT_VERSION
from skysift_core.enums import PickKind, PickStatus
from skysift_core.errors import UnsupportedFormatVersionError
from tests.support import build_coco, write_json


@pytest.mark.parametrize(
    ("format_version", "expected_remedy"),
    [(1, "new workspace"), (2, "new workspace"), (FORMAT_VERSION + 1, "upgrade")],
)
def test_other_format_versions_are_rejected_and_not_modified(
    tmp_path, format_version, expected_remedy
):
    location = str(tmp_path / "ledger.sqlite")
    with closing(Ledger(location)) as ledger:
        with ledger.begin_write() as connection:
            connection.exec_driver_sql(f"UPDATE workspace SET format_version = {format_version}")
        with pytest.raises(
            UnsupportedFormatVersionError, match=rf"format {format_version}\b.*;.*{expected_remedy}"
        ):
            Ledger(location)
        with ledger.begin_read() as connection:
            rows = connection.exec_driver_sql("SELECT format_version FROM workspace")
            assert rows.scalar_one() == format_version


def test_enums_are_stored_as_values_and_loaded_as_members(client, pool, tmp_path):
    labels = write_json(tmp_path / "labels.json", build_coco({"a.tif": [(10, 10, 30, 30)]}))
    client.add(pool / "a.tif", labels, split="test")
    client.release(client.select(1, strategy="random")["id"])
    expected_values = {
        "scenes.split": {"pool", "test"},
        "batches.state": {"finished"},
        "picks.status": {"released"},
        "picks.kind": {"tile"},
        "answers.kind": {"tile"},
    }
    ledger = Ledger(str(tmp_path / "workspace/ledger.sqlite"))
    with closing(ledger), ledger.begin_read() as connection:
        for column, expected in expected_values.items():
            table = column.partition(".")[0]
            rows = connection.exec_driver_sql(f"SELECT {column} FROM {table}")
            assert set(rows.scalars()) == expected
        [pick] = load_picks(connection)
    assert pick.status is PickStatus.RELEASED
    assert pick.kind is PickKind.TILE
