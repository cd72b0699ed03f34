"""Synthetic towns for detection: dense, cluttered scenes with a long-tailed class distribution."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import shapely
from shapely import affinity

from skysift.demo.canvas import AIRLINER, Canvas, Colour, build_symmetric_polygon
from skysift.simulation.oracle import LabelledBox


class BlockType(NamedTuple):
    """A kind of city block, which is a square grid of plots with at most one object each."""

    plot_size: int
    """The size of a plot in pixels."""
    class_probabilities: dict[str, float]
    """The probability that a plot contains each class. Otherwise the plot is empty."""


CAR_PARK_BLOCK = BlockType(15, {"car": 0.55})
_BLOCK_TYPES = {
    "car park": CAR_PARK_BLOCK,
    "houses": BlockType(40, {"house": 0.65, "car": 0.2, "pool": 0.04}),
    "yard": BlockType(30, {"truck": 0.25, "car": 0.25, "tank": 0.06, "bus": 0.04}),
    "apron": BlockType(40, {"aircraft": 0.3, "truck": 0.15}),
    "field": BlockType(40, {}),
}
_RARE_CLASS_PROBABILITIES = {
    "car park": {"van": 0.008, "pickup": 0.004, "taxi": 0.0012},
    "houses": {"shed": 0.03, "solar roof": 0.012, "court": 0.008},
    "yard": {"container": 0.02, "tanker": 0.008},
    "apron": {"helicopter": 0.05},
}
# Blocks are sampled uniformly, so the repetitions are their weights.
_BLOCK_NAMES = ["car park"] * 5 + ["houses"] * 6 + ["yard"] * 4 + ["apron"] + ["field"] * 4

DEFAULT_BLOCKS = [_BLOCK_TYPES[name] for name in _BLOCK_NAMES]
"""Blocks with seven classes."""
LONG_TAILED_BLOCKS = [
    BlockType(plot_size, class_probabilities | _RARE_CLASS_PROBABILITIES.get(name, {}))
    for name, (plot_size, class_probabilities) in zip(_BLOCK_NAMES, DEFAULT_BLOCKS, strict=True)
]
"""The same blocks with nine more rare classes. As in xView, most resemble a common class."""

_BLOCK_SIZE = 128
_STREET_WIDTH = 8
_PIXELS_PER_CLUTTER_ITEM = 3000
# A smaller plot is a parking space: its object is aligned, and it cannot contain a tree.
_MIN_OPEN_PLOT_SIZE = 20
_ORIGIN = shapely.Point(0, 0)
_VEHICLE_COLOURS = [(235, 235, 230), (200, 200, 210), (190, 45, 40), (45, 80, 170), (30, 30, 35)]
_GLASS_COLOUR = (60, 70, 85)
_ROOF_COLOUR = (130, 105, 95)
_TREE_COLOUR = (45, 80, 40)
_HELICOPTER = build_symmetric_polygon(
    [(0, -12), (2.5, -12), (2.5, -5), (10, -5), (10, -3), (2.5, -3), (2.5, 12), (0, 12)]
)


class _TownStyle(NamedTuple):
    """The appearance that varies between towns, so that one scene does not represent them all."""

    roof_colour: Colour
    scale_factor: float


class _Sprite(NamedTuple):
    """An object's body and one marking on it, in pixels and centred on the origin."""

    body: shapely.Polygon
    body_colour: Colour
    marking: shapely.Polygon
    marking_colour: Colour


def write_town(
    path: Path, seed: int, size: int = 512, block_types: Sequence[BlockType] = DEFAULT_BLOCKS
) -> list[LabelledBox]:
    """Write a GeoTIFF of `size` x `size` pixels to `path`, and return its objects' boxes.

    Each city block has a type that is sampled uniformly from `block_types`.
    """
    canvas = Canvas(seed, size)
    rng = canvas.rng
    grid_offset = rng.uniform(0, _BLOCK_SIZE, 2)
    style = _TownStyle(canvas.jitter_colour(_ROOF_COLOUR, 45), rng.uniform(0.8, 1.1))
    for _ in range(size * size // _PIXELS_PER_CLUTTER_ITEM):
        clutter = canvas.sample_rectangle(*rng.uniform(3, 16, 2))
        canvas.draw_polygon(clutter, canvas.sample_grey(50, 240), shadow=True)
    boxes = []
    for block_position in product(range(-1, size // _BLOCK_SIZE), repeat=2):
        corner = grid_offset + np.multiply(block_position, _BLOCK_SIZE)
        block_type = block_types[int(rng.integers(len(block_types)))]
        boxes += _draw_block(canvas, style, block_type, corner, size)
    canvas.save(path)
    return boxes


def _draw_block(
    canvas: Canvas, style: _TownStyle, block_type: BlockType, corner: np.ndarray, scene_size: int
) -> list[LabelledBox]:
    """Draw the block whose top left is at `corner`, and return the boxes of its objects."""
    rng = canvas.rng
    plot_size, probabilities = block_type
    if probabilities and "house" not in probabilities:
        pavement = shapely.box(*corner, *corner + _BLOCK_SIZE - _STREET_WIDTH)
        canvas.draw_polygon(pavement, canvas.sample_grey(85, 150))
    outcomes = [*probabilities, ""]
    outcome_probabilities = [*probabilities.values(), 1 - sum(probabilities.values())]
    boxes: list[LabelledBox] = []
    for plot_position in product(range((_BLOCK_SIZE - _STREET_WIDTH) // plot_size), repeat=2):
        centre = corner + (np.array(plot_position) + 0.5) * plot_size
        class_name = str(rng.choice(outcomes, p=outcome_probabilities))
        if centre.min() < plot_size / 2 or centre.max() > scene_size - plot_size / 2:
            continue
        if class_name:
            is_aligned = plot_size < _MIN_OPEN_PLOT_SIZE
            boxes.append((class_name, _draw_object(canvas, style, class_name, centre, is_aligned)))
        elif plot_size > _MIN_OPEN_PLOT_SIZE and rng.random() < 0.5:
            tree = _build_disc(rng.uniform(3, 11), shapely.Point(centre))
            canvas.draw_polygon(tree, canvas.jitter_colour(_TREE_COLOUR), shadow=True)
    return boxes


def _draw_object(
    canvas: Canvas, style: _TownStyle, class_name: str, centre: np.ndarray, is_aligned: bool
) -> tuple[float, float, float, float]:
    """Draw one object with a random size and rotation, and return its bounding box."""
    rng = canvas.rng
    scale_factor = style.scale_factor * rng.uniform(0.85, 1.05)
    sprite = _sample_sprites(canvas, style.roof_colour)[class_name]
    angle = rng.normal(0, 5) if is_aligned else rng.uniform(0, 360)

    def to_scene_pixels(polygon: shapely.Polygon) -> shapely.Polygon:
        scaled = affinity.scale(polygon, scale_factor, scale_factor, origin=_ORIGIN)
        return affinity.translate(affinity.rotate(scaled, angle, origin=_ORIGIN), *centre)

    body = to_scene_pixels(sprite.body)
    canvas.draw_polygon(body, canvas.jitter_colour(sprite.body_colour), shadow=True)
    canvas.draw_polygon(
        to_scene_pixels(sprite.marking), canvas.jitter_colour(sprite.marking_colour)
    )
    return body.bounds


def _sample_sprites(canvas: Canvas, roof_colour: Colour) -> dict[str, _Sprite]:
    """Return a sprite per class. The order of the random draws determines the scene of a seed."""
    paint = _VEHICLE_COLOURS[canvas.rng.integers(len(_VEHICLE_COLOURS))]
    trailer_colour = canvas.sample_grey(120, 240)
    tank_colour = canvas.sample_grey(70, 230)
    tank_lid_colour = canvas.sample_grey(70, 230)
    shaded_roof_colour = tuple(channel * 3 // 4 for channel in roof_colour)
    box, disc = _build_box, _build_disc
    return {
        "car": _Sprite(box(7, 12), paint, box(5, 2, -2), _GLASS_COLOUR),
        "truck": _Sprite(box(8, 23), trailer_colour, box(8, 5, -9), paint),
        "house": _Sprite(box(20, 26), roof_colour, box(20, 13, 6.5), shaded_roof_colour),
        "bus": _Sprite(box(8, 24), paint, box(4, 12), (225, 220, 205)),
        "pool": _Sprite(box(14, 22), (220, 215, 200), box(10, 18), (70, 170, 215)),
        "tank": _Sprite(disc(11), tank_colour, disc(6), tank_lid_colour),
        "van": _Sprite(box(8, 14), paint, box(6, 2, -5), _GLASS_COLOUR),
        "pickup": _Sprite(box(7, 13), paint, box(5, 5, 3), _GLASS_COLOUR),
        "taxi": _Sprite(box(7, 12), (215, 185, 70), box(5, 2, -2), _GLASS_COLOUR),
        "shed": _Sprite(box(13, 15), roof_colour, box(13, 2), _GLASS_COLOUR),
        "solar roof": _Sprite(box(20, 26), roof_colour, box(12, 8, 6.5), (35, 45, 95)),
        "court": _Sprite(box(16, 28), (70, 125, 95), box(16, 1.5), (225, 225, 225)),
        "container": _Sprite(box(8, 20), paint, box(1, 20), paint),
        "tanker": _Sprite(box(8, 23), (205, 205, 205), box(2, 14, 3), paint),
        "helicopter": _Sprite(_HELICOPTER, paint, disc(2), _GLASS_COLOUR),
        "aircraft": _Sprite(affinity.scale(AIRLINER, 32, 32), (235, 235, 235), disc(1), paint),
    }


def _build_box(width: float, length: float, centre_y: float = 0) -> shapely.Polygon:
    return shapely.box(-width / 2, centre_y - length / 2, width / 2, centre_y + length / 2)


def _build_disc(radius: float, centre: shapely.Point = _ORIGIN) -> shapely.Polygon:
    return cast(shapely.Polygon, centre.buffer(radius))
