"""Georeferencing from sidecar files: a world file, a .prj file or GDAL's .aux.xml."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from affine import Affine

from skysift_core.errors import LimitExceededError, MalformedFileError, UnreadableSceneError
from skysift_core.imagery.georeferencing import parse_crs

_MAX_SIDECAR_BYTES = 16 << 20
_FINITE_NUMBER_PATTERN = re.compile(r"\s*[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?0*\d{1,2})?\s*")

type PathResolver = Callable[[Path], Path]
"""Resolves the symbolic links in a path, and raises if the result must not be read."""


class Georeference(NamedTuple):
    """A CRS as WKT and a transform from pixel coordinates. Either can be missing."""

    crs: str = ""
    transform: Affine | None = None

    def fill_missing(self, fallback: Georeference) -> Georeference:
        """Return a copy in which each missing field is taken from `fallback`."""
        return Georeference(self.crs or fallback.crs, self.transform or fallback.transform)


def apply_sidecars(
    image_path: Path, embedded: Georeference, resolve_path: PathResolver
) -> Georeference:
    """Combine the georeference `embedded` in an image with that of its sidecars.

    The precedence is GDAL's: the .aux.xml, then `embedded`, then the world and .prj files.
    """
    aux_suffixes = [f"{image_path.suffix}.aux.xml"]
    georeference = _fill_from_sidecars(Georeference(), image_path, aux_suffixes, resolve_path)
    suffix = image_path.suffix.lower()
    # For .tif, the world file is .tfw, .tifw or .wld.
    other_suffixes = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".prj"]
    return _fill_from_sidecars(
        georeference.fill_missing(embedded), image_path, other_suffixes, resolve_path
    )


def _fill_from_sidecars(
    georeference: Georeference,
    image_path: Path,
    suffixes: Iterable[str],
    resolve_path: PathResolver,
) -> Georeference:
    for suffix in suffixes:
        if georeference.crs and georeference.transform:
            break
        sidecar_path = _find_sidecar(image_path, suffix)
        if sidecar_path is None:
            continue
        try:
            if resolve_path(sidecar_path).stat().st_size > _MAX_SIDECAR_BYTES:
                raise LimitExceededError("it is larger than 16 MiB")
            georeference = georeference.fill_missing(_parse_sidecar(sidecar_path))
        except (ValueError, TypeError, LookupError, OSError, ElementTree.ParseError) as error:
            detail = str(error).partition(";")[0]  # Omit the remedy of a nested Skysift error.
            raise UnreadableSceneError(
                f"{sidecar_path} cannot be used ({detail}); correct or remove it"
            ) from None
    return georeference


def _find_sidecar(image_path: Path, suffix: str) -> Path | None:
    for suffix_variant in (suffix, suffix.upper()):
        sidecar_path = image_path.with_name(image_path.stem + suffix_variant)
        if sidecar_path.is_file():
            return sidecar_path
    return None


def _parse_sidecar(path: Path) -> Georeference:
    if path.suffix.lower() == ".xml":
        root = ElementTree.fromstring(path.read_bytes())
        transform = None
        if geotransform := root.findtext("GeoTransform", "").strip():
            transform = Affine.from_gdal(*_parse_coefficients(geotransform.split(",")))
        return Georeference(_convert_to_wkt(root.findtext("SRS", "").strip()), transform)
    text = path.read_bytes().decode("utf-8-sig").strip()
    if path.suffix.lower() == ".prj":
        return Georeference(crs=_convert_to_wkt(text))
    a, d, b, e, c, f = _parse_coefficients(text.replace(",", ".").split())
    # The origin of a world file is the centre of the first pixel, not its corner.
    return Georeference(transform=Affine(a, b, c, d, e, f) @ Affine.translation(-0.5, -0.5))


def _convert_to_wkt(crs: str) -> str:
    return str(parse_crs(crs).to_wkt()) if crs else ""


def _parse_coefficients(tokens: list[str]) -> list[float]:
    if len(tokens) != 6 or not all(map(_FINITE_NUMBER_PATTERN.fullmatch, tokens)):
        raise MalformedFileError("its transform does not consist of six finite numbers")
    return list(map(float, tokens))
