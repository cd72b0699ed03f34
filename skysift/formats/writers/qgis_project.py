"""The QGIS project of a batch: layers, styles, and drop-down lists for classes and statuses."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from skysift.formats.readers.features import EDITABLE_STATUSES
from skysift_core.enums import PickStatus
from skysift_core.imagery.georeferencing import parse_crs

_STATUS_COLOURS = {
    PickStatus.PENDING: "255,220,0",
    PickStatus.DONE: "0,200,80",
    PickStatus.SKIPPED: "150,150,150",
}
_LABEL_COLOUR = "255,0,200"


class RasterLayer(NamedTuple):
    """An RGBA raster to display. `path` is relative to the project file."""

    name: str
    path: str
    crs: str


def build_project_xml(
    geopackage_name: str,
    crs: str,
    raster_layers: Sequence[RasterLayer],
    classes: Sequence[str],
    extent: Sequence[float],
) -> bytes:
    """Return the content of a .qgs file.

    Args:
        geopackage_name: The file next to the project that has the layers "labels" and "picks".
        crs: The CRS of the project and of both layers, or "" for a contact sheet.
        raster_layers: The mosaics to display under the vector layers.
        classes: The choices for the "class" field.
        extent: The initial view as (xmin, ymin, xmax, ymax).
    """
    root = Element("qgis", version="3.22.0", projectname="Skysift batch")
    _add_crs(SubElement(root, "projectCrs"), crs)
    layer_tree = SubElement(root, "layer-tree-group")
    layers = SubElement(root, "projectlayers")
    canvas = SubElement(root, "mapcanvas", name="theMapCanvas")
    extent_element = SubElement(canvas, "extent")
    for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), extent, strict=True):
        SubElement(extent_element, tag).text = repr(value)
    _add_crs(SubElement(canvas, "destinationsrs"), crs)
    settings = SubElement(root, "properties")
    SubElement(SubElement(settings, "Paths"), "Absolute", type="bool").text = "false"
    SubElement(SubElement(settings, "SpatialRefSys"), "ProjectionsEnabled", type="int").text = "1"

    def add_layer(name: str, source: str, layer_crs: str, provider: str) -> Element:
        layer_id = f"skysift_layer_{len(layers):06}"
        SubElement(
            layer_tree,
            "layer-tree-layer",
            {"id": layer_id, "name": name, "checked": "Qt::Checked", "expanded": "0"},
        )
        layer = SubElement(layers, "maplayer", type="vector" if provider == "ogr" else "raster")
        SubElement(layer, "id").text = layer_id
        SubElement(layer, "datasource").text = f"./{source}"
        SubElement(layer, "layername").text = name
        SubElement(layer, "provider").text = provider
        _add_crs(SubElement(layer, "srs"), layer_crs)
        return layer

    _style_labels(add_layer("labels", f"{geopackage_name}|layername=labels", crs, "ogr"), classes)
    _style_picks(add_layer("picks", f"{geopackage_name}|layername=picks", crs, "ogr"))
    for raster in raster_layers:
        pipe = SubElement(add_layer(raster.name, raster.path, raster.crs, "gdal"), "pipe")
        bands = {"redBand": "1", "greenBand": "2", "blueBand": "3", "alphaBand": "4"}
        SubElement(pipe, "rasterrenderer", bands, type="multibandcolor", opacity="1")
    indent(root)
    return tostring(root, "unicode").encode()


def _style_labels(layer: Element, classes: Sequence[str]) -> None:
    renderer = SubElement(layer, "renderer-v2", type="singleSymbol")
    _add_outline_symbol(SubElement(renderer, "symbols"), _LABEL_COLOUR)
    _add_value_map(layer, "class", classes)
    if len(classes) == 1:
        literal = classes[0].replace("\\", "\\\\").replace("'", "''")
        defaults = SubElement(layer, "defaults")
        SubElement(defaults, "default", field="class", expression=f"'{literal}'")


def _style_picks(layer: Element) -> None:
    renderer = SubElement(layer, "renderer-v2", type="categorizedSymbol", attr="status")
    categories = SubElement(renderer, "categories")
    symbols = SubElement(renderer, "symbols")
    for status, colour in _STATUS_COLOURS.items():
        symbol_name = _add_outline_symbol(symbols, colour)
        SubElement(
            categories, "category", value=status, label=status, symbol=symbol_name, render="true"
        )
    _add_value_map(layer, "status", EDITABLE_STATUSES)


def _add_crs(parent: Element, crs: str) -> None:
    crs_element = SubElement(parent, "spatialrefsys", nativeFormat="Wkt")
    SubElement(crs_element, "wkt").text = parse_crs(crs).to_wkt() if crs else ""


def _add_outline_symbol(symbols: Element, colour: str) -> str:
    """Add an unfilled polygon symbol, and return its name."""
    symbol_name = str(len(symbols))
    symbol = SubElement(symbols, "symbol", type="fill", name=symbol_name, alpha="1")
    options = SubElement(SubElement(symbol, "layer", {"class": "SimpleFill"}), "Option", type="Map")
    for name, value in {"style": "no", "outline_color": colour, "outline_width": "0.4"}.items():
        SubElement(options, "Option", type="QString", name=name, value=value)
    return symbol_name


def _add_value_map(layer: Element, field_name: str, choices: Sequence[str]) -> None:
    """Edit a field with a drop-down list, to prevent typos. Without choices it stays a text box."""
    if not choices:
        return
    field = SubElement(SubElement(layer, "fieldConfiguration"), "field", name=field_name)
    config = SubElement(SubElement(field, "editWidget", type="ValueMap"), "config")
    entries = SubElement(
        SubElement(config, "Option", type="Map"), "Option", type="List", name="map"
    )
    for choice in choices:
        entry = SubElement(entries, "Option", type="Map")
        SubElement(entry, "Option", type="QString", name=choice, value=choice)
