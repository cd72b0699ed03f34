"""Reader for delimited tables with one box or polygon per row, in the pixels of the row's image."""

import csv
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import shapely

from skysift.formats.readers.label_file import LabelFile, LabelOptions
from skysift.formats.readers.parsing import guard_file_read
from skysift_core.errors import InvalidArgumentError, InvalidLabelError, MalformedFileError
from skysift_core.geometry.wkb import encode_box_wkb, encode_polygon_wkb
from skysift_core.v1 import selection_pb2 as pb


class _Layout(Enum):
    """The meaning of the geometry columns."""

    CORNERS = auto()
    CENTRE_AND_SIZE = auto()
    CORNER_AND_SIZE = auto()
    POLYGON = auto()


# Each string lists the normalized names of one column, in order of preference.
_IMAGE_NAMES = (
    "imagepath imagename imagefile image filename filepath file path scene pick chip imageid"
)
_CLASS_NAMES = "classname labelname categoryname class label category type name classid categoryid"
# "width" and "height" come last: next to a more specific column they are the image's size.
_WIDTH_NAMES = "bboxwidth boxwidth objectwidth bboxw boxw w width"
_HEIGHT_NAMES = "bboxheight boxheight objectheight bboxh boxh h height"
_LAYOUT_COLUMNS = [
    (_Layout.POLYGON, ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]),
    (
        _Layout.CORNERS,
        [
            "xmin minx x1 left xtl",
            "ymin miny y1 top ytl",
            "xmax maxx x2 right xbr",
            "ymax maxy y2 bottom ybr",
        ],
    ),
    (
        _Layout.CENTRE_AND_SIZE,
        [
            "xcenter xcentre centerx cx xc",
            "ycenter ycentre centery cy yc",
            _WIDTH_NAMES,
            _HEIGHT_NAMES,
        ],
    ),
    (
        _Layout.CORNER_AND_SIZE,
        ["bboxx xmin left x", "bboxy ymin top y", _WIDTH_NAMES, _HEIGHT_NAMES],
    ),
    (_Layout.POLYGON, ["geometry wkt polygon"]),
]
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_FRACTION_OR_EMPTY = re.compile(r"(-?0?[.,]\d+(e-\d+)?|0|1([.,]0+)?)?", re.IGNORECASE)
# In "1,180" or "1.180", the separator may mark decimals or thousands.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class _Schema(NamedTuple):
    """The dialect and the column indices of a table."""

    delimiter: str
    header_line: int
    header: list[str]
    image_column: int
    class_column: int | None
    layout: _Layout
    geometry_columns: list[int]


def read_csv(label_file: LabelFile, paths: Sequence[Path]) -> None:
    """Add the rows of CSV files to `label_file`. A row with only an image lists it as empty."""
    for path in paths:
        _read_table(label_file, path)


def is_label_table(path: Path) -> bool:
    """Return whether a text file has a header with an image column and geometry columns."""
    try:
        _detect_schema(path, LabelOptions.class_property)
    except InvalidArgumentError:
        return False
    return True


def _read_table(label_file: LabelFile, path: Path) -> None:
    schema = _detect_schema(path, label_file.options.class_property)
    is_relative = schema.layout is not _Layout.POLYGON and all(
        _FRACTION_OR_EMPTY.fullmatch(row[column])
        for _, row in _iter_data_rows(path, schema)
        for column in schema.geometry_columns
    )
    image_names: dict[str, None] = {}  # An ordered set.
    for line_number, row in _iter_data_rows(path, schema):
        with label_file.guard_entry(path, f"line {line_number}") as origin:
            if any(row[len(schema.header) :]):
                raise MalformedFileError(
                    "the row has more fields than the header; quote fields that contain "
                    f"{schema.delimiter!r}"
                )
            image_name = row[schema.image_column]
            if not image_name:
                raise InvalidLabelError("the image field is empty; set it")
            fields = [row[column] for column in schema.geometry_columns]
            class_name = "" if schema.class_column is None else row[schema.class_column]
            if any(fields) or class_name:
                if class_name.isdecimal():
                    class_name = label_file.get_class_name(class_name)
                class_name = class_name or label_file.options.default_class or ""
                if not class_name:
                    raise InvalidLabelError(
                        "the row has no class; add a 'class' field, or set `default_class`"
                    )
                wkb = _encode_geometry(schema.layout, fields)
                label_file.add_object(
                    class_name, wkb, origin, relative=is_relative, image=image_name
                )
            image_names[image_name] = None
    label_file.images += (pb.ListedImage(name=name) for name in image_names)


def _iter_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped fields of every row."""
    with guard_file_read(path), path.open(encoding="utf-8-sig", newline="") as stream:
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                yield reader.line_num, [field.strip() for field in row]
        except csv.Error as error:
            raise MalformedFileError(
                f"{path}, line {reader.line_num}: {error}; correct it"
            ) from None


def _iter_data_rows(path: Path, schema: _Schema) -> Iterator[tuple[int, list[str]]]:
    """Yield rows padded to the header's length, except blanks, comments and repeated headers."""
    header = schema.header
    for line_number, row in _iter_rows(path, schema.delimiter):
        if line_number > schema.header_line and any(row) and row != header and row[0][:1] != "#":
            yield line_number, row + [""] * (len(header) - len(row))


def _normalize_column_name(name: str) -> str:
    return re.sub(r"\(px\)|[\W_]", "", name.casefold())


def _detect_schema(path: Path, class_property: str) -> _Schema:
    """Find the first row that has an image column and geometry columns, under any delimiter."""
    is_default_property = class_property == LabelOptions.class_property
    class_names = _CLASS_NAMES if is_default_property else _normalize_column_name(class_property)
    for delimiter in _DELIMITERS:
        for line_number, header in islice(_iter_rows(path, delimiter), _HEADER_SEARCH_ROWS):
            names = list(map(_normalize_column_name, header))
            image_column = _find_column(names, _IMAGE_NAMES)
            if image_column is None or (match := _match_layout(names)) is None:
                continue
            layout, geometry_columns = match
            class_column = _find_column(names, class_names)
            for column in (image_column, *geometry_columns, class_column):
                if column is not None and names.count(names[column]) > 1:
                    raise MalformedFileError(
                        f"{path} has two columns named {header[column]!r}; remove one"
                    )
            return _Schema(
                delimiter, line_number, header, image_column, class_column, layout, geometry_columns
            )
    raise MalformedFileError(
        f"{path} has no header with an image column and box columns; "
        "start it with image,xmin,ymin,xmax,ymax,class and save it as UTF-8"
    )


def _match_layout(names: list[str]) -> tuple[_Layout, list[int]] | None:
    """Return the first layout whose columns are all among `names`, and their indices."""
    for layout, column_synonyms in _LAYOUT_COLUMNS:
        columns = [_find_column(names, synonyms) for synonyms in column_synonyms]
        if None not in columns:
            return layout, [column for column in columns if column is not None]
    return None


def _find_column(names: list[str], synonyms: str) -> int | None:
    return next((names.index(name) for name in synonyms.split() if name in names), None)


def _encode_geometry(layout: _Layout, fields: list[str]) -> bytes:
    if len(fields) == 1:  # WKT, or a list of coordinates.
        if fields[0][:1].isalpha():
            return shapely.from_wkt(fields[0]).wkb
        return encode_polygon_wkb(list(map(float, re.findall(r"[^][(),\s]+", fields[0]))))
    if layout is _Layout.POLYGON:
        return encode_polygon_wkb(list(map(_parse_number, fields)))
    if layout is _Layout.CORNERS:
        left, top, right, bottom = map(_parse_number, fields)
    else:
        left, top, width, height = map(_parse_number, fields)
        if layout is _Layout.CENTRE_AND_SIZE:
            left, top = left - width / 2, top - height / 2
        right, bottom = left + width, top + height
    if min(right - left, bottom - top) < 1:
        # A sub-pixel or inverted box suggests that a thousands separator was read as a point.
        if ambiguous_field := next(filter(_AMBIGUOUS_NUMBER.fullmatch, fields), None):
            raise _build_ambiguous_number_error(ambiguous_field)
        if right < left or bottom < top:
            raise InvalidLabelError(
                "the box has a negative width or height; check the order of the columns"
            )
    return encode_box_wkb(left, top, right, bottom)


def _parse_number(field: str) -> float:
    """Parse a number that may have a decimal comma or thousands separators."""
    try:
        return float(field)
    except ValueError:
        if not field:
            raise InvalidLabelError("a coordinate is empty; set it, or delete the row") from None
        if _AMBIGUOUS_NUMBER.fullmatch(field):
            raise _build_ambiguous_number_error(field) from None
        thousands_separator = "." if field.rfind(",") > field.rfind(".") else ","
        text = field.replace("\N{MINUS SIGN}", "-")
        text = re.sub(rf"[\s'{thousands_separator}](?=\d{{3}}\b)", "", text)
        return float(text.replace(",", "."))


def _build_ambiguous_number_error(field: str) -> MalformedFileError:
    return MalformedFileError(
        f"{field!r} may have a decimal separator or a thousands separator; "
        "write numbers with a decimal point and no thousands separator"
    )
