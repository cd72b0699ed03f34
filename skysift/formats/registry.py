"""The label formats that Skysift reads and the batch formats that it writes.

A new format is one module and one entry here. The command line's help imports this module, so
entries name their functions as "module:function", and a function is imported on its first use.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

JSON_SUFFIXES = (".json", ".geojson")
TEXT_SUFFIXES = (".txt",)


class LabelFormat(NamedTuple):
    """How the files of a label format are recognized and read.

    Attributes:
        suffixes: The lowercase file suffixes. Formats that share one suffix must share all.
        reader: A function `(label_file, paths)` in `skysift.formats.readers`. The reader of a JSON
            format is instead called for each file, with `(label_file, path, document)`.
        detector: A predicate that distinguishes formats with the same suffixes. It receives the
            document of a JSON file, or the first non-blank line of a text file. Detectors are
            tried in registry order, and a format without one is the default.
        sidecar_suffixes: The suffixes of other files to extract from a zip for the reader.
        aliases: The names of labelling tools that export this format.
    """

    suffixes: tuple[str, ...]
    reader: str
    detector: str | None = None
    sidecar_suffixes: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()

    def load_reader(self) -> Callable[..., None]:
        """Import and return the reader function."""
        return _load_function("readers", self.reader)

    def is_match(self, content: object) -> bool:
        """Return whether the format has a detector that accepts `content`."""
        return bool(self.detector and _load_function("readers", self.detector)(content))


LABEL_FORMATS = {
    "geojson": LabelFormat(JSON_SUFFIXES, "geojson:read_geojson", "geojson:is_geojson"),
    "geopackage": LabelFormat(
        (".gpkg",), "ogr:read_ogr", sidecar_suffixes=(".gpkg-wal",), aliases=("qgis",)
    ),
    "shapefile": LabelFormat(
        (".shp",), "ogr:read_ogr", sidecar_suffixes=(".shx", ".dbf", ".prj", ".cpg")
    ),
    "coco": LabelFormat(JSON_SUFFIXES, "coco:read_coco", "coco:is_coco", aliases=("cvat",)),
    "label-studio": LabelFormat(
        JSON_SUFFIXES, "label_studio:read_label_studio", "label_studio:is_label_studio"
    ),
    "yolo": LabelFormat(
        TEXT_SUFFIXES, "yolo:read_yolo", sidecar_suffixes=(".names", ".yaml", ".yml")
    ),
    "voc": LabelFormat((".xml",), "voc:read_voc"),
    "dota": LabelFormat(TEXT_SUFFIXES, "dota:read_dota", "dota:is_dota"),
    "csv": LabelFormat((".csv", ".tsv"), "csv_boxes:read_csv"),
    "masks": LabelFormat(
        (".tif", ".tiff", ".png"), "masks:read_masks", sidecar_suffixes=(".pgw", ".tfw", ".wld")
    ),
}


class BatchFormat(NamedTuple):
    """The files that a labelling tool needs in addition to batch.geojson and the chips.

    Attributes:
        file_names: The files that the writer creates in the batch directory.
        writer: A function `(export)` in `skysift.formats.writers`. It must not overwrite any of
            `file_names`, because a labeller may have edited them.
    """

    file_names: tuple[str, ...] = ()
    writer: str | None = None

    def write(self, export: object) -> None:
        """Write the missing `file_names` for `export`, a `writers.batch_export.BatchExport`."""
        if self.writer:
            _load_function("writers", self.writer)(export)


BATCH_FORMATS = {
    "geojson": BatchFormat(),
    "qgis": BatchFormat(("batch.gpkg", "batch.qgs"), "qgis:write_qgis"),
    "cvat": BatchFormat(("annotations.json", "labels.json", "cvat.zip"), "cvat:write_cvat"),
    "label-studio": BatchFormat(("config.xml", "tasks.json"), "label_studio:write_label_studio"),
}


def _load_function(package: str, reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = resolve_name(f"skysift.formats.{package}.{reference}")
    return function
