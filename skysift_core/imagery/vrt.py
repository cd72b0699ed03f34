"""Parsing and sanitising of VRT mosaics.

GDAL receives a copy that contains only allow-listed elements and attributes, so it runs no code
and opens no file except the listed sources.
"""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from skysift_core.errors import LimitExceededError, MalformedFileError, UnreadableSceneError
from skysift_core.imagery.georeferencing import parse_crs
from skysift_core.imagery.storage import is_on_s3, parse_path

SELF_CONTAINED_DRIVERS = ("GTiff", "JPEG", "PNG", "JP2OpenJPEG")
"""The GDAL drivers whose files contain their pixels, and so cannot reference other files."""

MAX_SOURCES = 50_000
_MAX_VRT_BYTES = 256 << 20
_MAX_ELEMENT_DEPTH = 8

_ALLOWED_SUBCLASS = "VRTSourcedRasterBand"
_RECTANGLE_ATTRIBUTES = ("xOff", "yOff", "xSize", "ySize")
_ALLOWED_ATTRIBUTES_BY_TAG = {
    "VRTDataset": ("rasterXSize", "rasterYSize"),
    "VRTRasterBand": ("dataType", "band", "blockXSize", "blockYSize"),
    "SimpleSource": ("resampling",),
    "ComplexSource": ("resampling",),
    "SourceProperties": ("RasterXSize", "RasterYSize", "DataType", "BlockXSize", "BlockYSize"),
    "SrcRect": _RECTANGLE_ATTRIBUTES,
    "DstRect": _RECTANGLE_ATTRIBUTES,
    "Entry": ("c1", "c2", "c3", "c4"),
}
_ALLOWED_TAGS = {
    *_ALLOWED_ATTRIBUTES_BY_TAG,
    *("SRS", "GeoTransform", "ColorInterp", "ColorTable", "NoDataValue", "HideNoDataValue"),
    *("MaskBand", "AveragedSource", "SourceFilename", "SourceBand", "NODATA", "UseMaskBand"),
    *("ScaleOffset", "ScaleRatio", "Exponent", "SrcMin", "SrcMax", "DstMin", "DstMax", "LUT"),
    "ColorTableComponent",
}
# These elements are not needed to read the pixels, so they are dropped without an error.
_IGNORED_TAGS = {
    *("Metadata", "Description", "UnitType", "Offset", "Scale", "CategoryNames", "Histograms"),
    *("Overview", "OverviewList", "OpenOptions", "GCPList", "GDALRasterAttributeTable"),
}
_SOURCE_OPTIONS = f"if={','.join(SELF_CONTAINED_DRIVERS)}&oo=OVERVIEW_LEVEL=NONE"


class Mosaic(NamedTuple):
    """A sanitised VRT mosaic."""

    xml: str
    """The document that is passed to GDAL."""
    sources: list[str]
    """The distinct paths of the source rasters, with symbolic links resolved."""


def is_mosaic(path: str) -> bool:
    """Return whether `path` has the suffix .vrt."""
    return path.lower().endswith(".vrt")


def read_mosaic(path: str) -> Mosaic:
    """Parse and sanitise a VRT file. The result is cached until the file changes.

    Raises:
        UnreadableSceneError: The file is malformed, too large, or uses an unsupported feature.
    """
    try:
        file_path = parse_path(path)
        file_status = file_path.stat()
        if file_status.st_size > _MAX_VRT_BYTES or not file_path.is_file():
            raise MalformedFileError("it is larger than 256 MiB, or not a regular file")
        return _parse_mosaic(path, file_status.st_size, file_status.st_ctime_ns)
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UnreadableSceneError(
            f"{path} is not a supported VRT mosaic ({error}); "
            "build it with gdalbuildvrt from image files, or convert it to a GeoTIFF"
        ) from None


@lru_cache(maxsize=16)
def _parse_mosaic(path: str, size_bytes: int, ctime_ns: int) -> Mosaic:
    """Parse a VRT file. `size_bytes` and `ctime_ns` are only part of the cache key."""
    resolved_sources: dict[str, str] = {}

    def sanitise_element(element: ElementTree.Element, depth: int) -> ElementTree.Element:
        subclass = element.get("subClass", _ALLOWED_SUBCLASS)
        if (
            element.tag not in _ALLOWED_TAGS
            or subclass != _ALLOWED_SUBCLASS
            or depth > _MAX_ELEMENT_DEPTH
        ):
            element_name = element.get("subClass", element.tag)[:40]
            raise MalformedFileError(f"it contains an unsupported {element_name} element")
        allowed_attributes = _ALLOWED_ATTRIBUTES_BY_TAG.get(element.tag, ())
        attributes = {name: value for name, value in element.items() if name in allowed_attributes}
        text = (element.text or "").strip()
        if element.tag == "SRS" and text:
            text = parse_crs(text).to_wkt()
        if element.tag == "SourceFilename":
            if text not in resolved_sources:
                if len(resolved_sources) >= MAX_SOURCES:
                    raise LimitExceededError(f"it has more than {MAX_SOURCES:,} sources")
                resolved_sources[text] = _resolve_source(path, text)
            text = f"vrt://{resolved_sources[text]}?{_SOURCE_OPTIONS}"
        sanitised = ElementTree.Element(element.tag, attributes)
        sanitised.text = text
        for child in element:
            if child.tag not in _IGNORED_TAGS:
                sanitised.append(sanitise_element(child, depth + 1))
        return sanitised

    root = sanitise_element(ElementTree.fromstring(parse_path(path).read_bytes()), depth=0)
    if root.tag != "VRTDataset" or not resolved_sources:
        raise MalformedFileError("it lists no source")
    return Mosaic(
        xml=ElementTree.tostring(root, encoding="unicode"),
        sources=list(dict.fromkeys(resolved_sources.values())),
    )


def _resolve_source(mosaic_path: str, listed_path: str) -> str:
    source_path = os.path.realpath(Path(mosaic_path).parent / listed_path.replace("\\", "/"))
    quoted_path = repr(listed_path[-80:])
    if is_on_s3(source_path) != is_on_s3(mosaic_path):
        raise MalformedFileError(f"only one of the mosaic and its source {quoted_path} is on S3")
    if is_mosaic(source_path):
        raise MalformedFileError(f"its source {quoted_path} is another VRT file")
    # GDAL would parse these characters as vrt:// options or as inline XML.
    if "?" in source_path or "<" in source_path:
        raise MalformedFileError(f"the path of its source {quoted_path} contains '?' or '<'")
    return source_path
