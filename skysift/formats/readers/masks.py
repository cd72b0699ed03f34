"""Reader for rasters whose values identify classes or objects, with 0 as the background."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from rasterio.enums import ColorInterp

from selection_service.labels.submission import SCENES_CRS
from skysift.formats.readers.class_names import MASK_CLASS_FILES, find_class_names
from skysift.formats.readers.geometry import validate_mask_size
from skysift.formats.readers.label_file import LabelFile
from skysift.formats.readers.parsing import translate_parse_errors
from skysift.formats.readers.per_image import derive_image_name
from skysift_core.errors import InvalidLabelError, LimitExceededError, MalformedFileError
from skysift_core.geometry.polygons import polygonize_mask, split_polygon
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.rasters import open_raster
from skysift_core.limits import MAX_VERTICES
from skysift_core.v1 import selection_pb2 as pb

_MAX_DISTINCT_VALUES = 1 << 16
# Value changes along the rows. Polygonizing a photograph would exhaust memory.
_MAX_TRANSITIONS = 20_000_000
_MIN_MEDIAN_AREA_PIXELS = 4
_POLYGONIZABLE_DTYPES = (np.uint8, np.uint16, np.int16, np.int32)
_BACKGROUND_NAME = "background"


def read_masks(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add each connected region of equal value in the mask rasters to `label_file`."""
    if not label_file.class_names:
        label_file.class_names = find_class_names(label_file.nearby_paths, MASK_CLASS_FILES)
    for path in paths:
        _read_mask(label_file, path)


def _read_mask(label_file: LabelFile, path: Path) -> None:
    crs = label_file.options.crs
    raster = inspect_scene(
        str(path.resolve()),
        listed_path=str(path),
        assumed_crs=crs if crs and crs != SCENES_CRS else "",
    )
    image_name = label_file.only_scene or derive_image_name(path)
    with translate_parse_errors(path, "pixel values"):
        validate_mask_size(raster.width, raster.height)
        mask, is_rgb = _load_mask(raster.path)
        if np.count_nonzero(mask[:, 1:] != mask[:, :-1]) > _MAX_TRANSITIONS:
            raise LimitExceededError(
                f"the value changes over {_MAX_TRANSITIONS:,} times along the rows; split the mask"
            )
        polygons, polygon_values = polygonize_mask(mask)
        distinct_values = np.unique(polygon_values).tolist()
        _validate_regions(len(distinct_values), shapely.area(polygons))
        class_names = _map_values_to_classes(label_file, distinct_values, is_rgb)
        label_file.images.append(
            pb.ListedImage(
                name=image_name,
                width=raster.width,
                height=raster.height,
                crs=raster.crs,
                transform=raster.transform,
            )
        )
    label_file.mask_paths.append(path)
    corners = shapely.bounds(polygons)[:, :2].astype(int).tolist()
    for polygon, value, (col, row) in zip(polygons, polygon_values.tolist(), corners, strict=True):
        if class_name := class_names[value]:
            with label_file.guard_entry(path, f"the region at column {col}, row {row}") as origin:
                for part in split_polygon(polygon, MAX_VERTICES):
                    label_file.add_object(class_name, part.wkb, origin, image=image_name)


def _load_mask(path: str) -> tuple[np.ndarray, bool]:
    """Return integer values [height, width], and whether they are colours packed as 0xRRGGBB."""
    with open_raster(path) as dataset:
        has_alpha = dataset.count > 1 and dataset.colorinterp[-1] == ColorInterp.alpha
        if dataset.count - has_alpha not in (1, 3):
            raise MalformedFileError(f"the mask has {dataset.count} bands; use one band, or RGB")
        bands, nodata = dataset.read(), dataset.nodata
    if has_alpha:
        bands = bands[:-1] * (bands[-1] > 0)  # Transparent pixels are background.
    if (nodata and (bands == nodata).any()) or np.isnan(bands).any():
        raise MalformedFileError(
            f"some pixels are nodata ({nodata}), which may mean unlabelled, background or a class; "
            "set them to 0, or unset the nodata value if it is a class"
        )
    if bands.dtype.kind == "f" and (bands != bands.round()).any():
        raise MalformedFileError("some values are not integers; use 0 or a class id")
    if len(bands) == 1 or (bands == bands[0]).all():
        mask = bands[0] if bands.dtype in _POLYGONIZABLE_DTYPES else bands[0].astype(np.int32)
        return mask, False
    red, green, blue = bands.astype(np.int32)
    return red << 16 | green << 8 | blue, True


def _validate_regions(value_count: int, areas: np.ndarray) -> None:
    """Reject a raster with so many values or such small regions that it is not a mask."""
    if value_count > 2 and (
        value_count > _MAX_DISTINCT_VALUES or np.median(areas) < _MIN_MEDIAN_AREA_PIXELS
    ):
        raise MalformedFileError(
            f"there are {value_count} distinct values in tiny regions, as in a photograph or an "
            "interpolated mask; use a mask with one value for each class or object"
        )


def _map_values_to_classes(
    label_file: LabelFile, values: list[int], is_rgb: bool
) -> dict[int, str | None]:
    """Return the class name of each mask value, or None if it is background."""
    class_names = label_file.class_names
    keys = {
        value: ",".join(map(str, value.to_bytes(3))) if is_rgb else str(value) for value in values
    }
    if values and not class_names and not label_file.options.default_class:
        raise InvalidLabelError(
            f"the value(s) {' '.join(list(keys.values())[:8])} have no class name; "
            "set `default_class`, or set `class_names` to 1=NAME,2=NAME"
        )
    has_colour_keys = any("," in key for key in class_names)
    if (
        not has_colour_keys
        and class_names.get("0", _BACKGROUND_NAME).casefold() != _BACKGROUND_NAME
    ):
        raise InvalidLabelError(
            f"the value 0 is the background, but is named {class_names['0']!r}; "
            "give the ids in `class_names`, as in 1=NAME,2=NAME"
        )
    if not is_rgb:
        # An RGB mask with only grey colours was loaded as one band.
        grey_keys = {value: f"{value},{value},{value}" for value in values}
        keys |= {value: key for value, key in grey_keys.items() if key in class_names}
    names = {value: label_file.get_class_name(key) for value, key in keys.items()}
    return {
        value: None if name.casefold() == _BACKGROUND_NAME else name
        for value, name in names.items()
    }
