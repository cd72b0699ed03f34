import pytest
import rasterio

from skysift_core.errors import UnreadableSceneError
from skysift_core.imagery.inspection import inspect_scene
from tests.support import generate_texture, write_raster


@pytest.mark.parametrize("driver", ["GTiff", "JPEG", "PNG"])
def test_inspection_rejects_truncated_file(tmp_path, driver):
    path = write_raster(tmp_path / "a.img", generate_texture(), driver)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableSceneError, match=r"a\.img"):
        inspect_scene(str(path))


def test_inspection_rejects_vrt_with_tiff_suffix(tmp_path):
    source_path = write_raster(tmp_path / "source.tif")
    path = tmp_path / "a.tif"
    path.write_text(
        '<VRTDataset rasterXSize="256" rasterYSize="256"><VRTRasterBand dataType="Byte" band="1">'
        f"<SimpleSource><SourceFilename>{source_path}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    with pytest.raises(UnreadableSceneError):
        inspect_scene(str(path))


def test_inspection_rejects_size_above_limit(tmp_path):
    path = tmp_path / "a.tif"
    options = {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
    rasterio.open(path, "w", "GTiff", 1_000_000, 1_000_000, 1, dtype="uint8", **options).close()
    with pytest.raises(UnreadableSceneError, match="500,000"):
        inspect_scene(str(path))
