"""Synthetic airfields for segmentation: runways, buildings, and aprons with a few aircraft."""

from pathlib import Path

import numpy as np
import shapely
from shapely import affinity

from skysift.demo.canvas import AIRLINER, Canvas, build_symmetric_polygon
from skysift.simulation.oracle import LabelledBox

_DELTA_WING = build_symmetric_polygon(
    [(0, -0.5), (0.07, -0.15), (0.36, 0.36), (0.08, 0.36), (0.06, 0.5), (0, 0.5)]
)
_DELTA_WING_PROBABILITY = 0.3
_RUNWAY_COUNT = 3
_MAX_APRON_COUNT = 3
_PIXELS_PER_BUILDING = 8000
_STANDS_PER_ROW = 3
_STAND_SIZE = 40
_APRON_SIZE = _STANDS_PER_ROW * _STAND_SIZE


def write_airfield(path: Path, seed: int, size: int = 768) -> list[LabelledBox]:
    """Write a GeoTIFF of `size` x `size` pixels to `path`, and return the aircraft's boxes."""
    canvas = Canvas(seed, size)
    rng = canvas.rng
    for _ in range(_RUNWAY_COUNT):
        runway = canvas.sample_rectangle(size, rng.uniform(8, 24))
        canvas.draw_polygon(runway, canvas.sample_grey(70, 130))
    for _ in range(size * size // _PIXELS_PER_BUILDING):
        building = canvas.sample_rectangle(*rng.uniform(4, 28, 2))
        canvas.draw_polygon(building, canvas.sample_grey(60, 245), shadow=True)
    aircraft: list[shapely.Polygon] = []
    for corner in rng.uniform(0, size - _APRON_SIZE, (_MAX_APRON_COUNT, 2)):
        apron = shapely.box(*corner, *corner + _APRON_SIZE)
        if not any(apron.intersects(outline) for outline in aircraft):
            canvas.draw_polygon(apron, canvas.sample_grey(95, 165))
            aircraft += _draw_aircraft(canvas, corner)
    canvas.save(path)
    return [("aircraft", outline.bounds) for outline in aircraft]


def _draw_aircraft(canvas: Canvas, apron_corner: np.ndarray) -> list[shapely.Polygon]:
    """Draw aircraft of one type on random stands of an apron, and return their outlines."""
    rng = canvas.rng
    if rng.random() < _DELTA_WING_PROBABILITY:
        template, colour = _DELTA_WING, canvas.sample_grey(55, 110)
    else:
        template, colour = AIRLINER, canvas.sample_grey(200, 245)
    outlines = []
    for stand_index in rng.permutation(_STANDS_PER_ROW**2)[: rng.integers(2, 6)]:
        length = rng.uniform(18, 30)
        outline = affinity.rotate(affinity.scale(template, length, length), rng.uniform(0, 360))
        centre = apron_corner + (np.array(divmod(stand_index, _STANDS_PER_ROW)) + 0.5) * _STAND_SIZE
        outline = affinity.translate(outline, *centre)
        canvas.draw_polygon(outline, colour, shadow=True)
        outlines.append(outline)
    return outlines
