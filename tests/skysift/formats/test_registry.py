import subprocess
import sys

import pytest

from skysift.formats.registry import BATCH_FORMATS, LABEL_FORMATS


def test_registry_imports_no_heavy_library():
    script = "import sys, skysift.formats.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "shapely", "google.protobuf"}.isdisjoint(modules)


@pytest.mark.parametrize("label_format", LABEL_FORMATS.values(), ids=LABEL_FORMATS)
def test_label_format_entry_is_consistent(label_format):
    assert callable(label_format.load_reader())
    assert not label_format.is_match("")
    for other_format in LABEL_FORMATS.values():
        is_disjoint = set(label_format.suffixes).isdisjoint(other_format.suffixes)
        assert is_disjoint or label_format.suffixes == other_format.suffixes


@pytest.mark.parametrize("name", BATCH_FORMATS)
def test_batch_format_writes_its_file_names(client, pool, tmp_path, name):
    client.select(1, tmp_path / "out", strategy="random", format=name)
    expected = {"request.json", "batch.geojson", "chips", *BATCH_FORMATS[name].file_names}
    assert {path.name for path in (tmp_path / "out").iterdir()} == expected
