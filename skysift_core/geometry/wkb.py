"""Direct WKB encoding of coordinates, which is ten times as fast as through a shapely object."""

import struct
from collections.abc import Sequence

_LITTLE_ENDIAN = 1
_POLYGON_TYPE = 3
_MULTIPOLYGON_TYPE = 6
# The byte order, the geometry type, and the number of rings or polygons.
_HEADER = struct.Struct("<BII")
# A header, the number of points, and five points.
_BOX = struct.Struct("<BIII10d")


def encode_box_wkb(left: float, top: float, right: float, bottom: float) -> bytes:
    """Encode an axis-aligned box as a polygon."""
    ring = right, top, right, bottom, left, bottom, left, top, right, top
    return _BOX.pack(_LITTLE_ENDIAN, _POLYGON_TYPE, 1, 5, *ring)


def encode_polygon_wkb(*rings: Sequence[float]) -> bytes:
    """Encode a polygon from its exterior ring and its holes, each [x0, y0, x1, y1, ...].

    An open ring is closed. A ring with an odd number of coordinates raises `ValueError`.
    """
    chunks = [_HEADER.pack(_LITTLE_ENDIAN, _POLYGON_TYPE, len(rings))]
    for ring in rings:
        closed_ring = ring if ring[:2] == ring[-2:] else [*ring, *ring[:2]]
        if len(ring) % 2:
            raise ValueError("a polygon ring has an odd number of coordinates")
        chunks.append(struct.pack(f"<I{len(closed_ring)}d", len(closed_ring) // 2, *closed_ring))
    return b"".join(chunks)


def encode_multipolygon_wkb(polygons: Sequence[bytes]) -> bytes:
    """Combine WKB polygons into a multipolygon. A single polygon is returned unchanged."""
    if len(polygons) == 1:
        return polygons[0]
    return b"".join([_HEADER.pack(_LITTLE_ENDIAN, _MULTIPOLYGON_TYPE, len(polygons)), *polygons])
