"""A grid of chips on one canvas, for picks that cannot be displayed at map positions."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from skysift_core.errors import AmbiguousLabelsError, UnmatchedLabelsError

_GAP_PIXELS = 64


def compute_sheet_offsets(picks: Sequence[Mapping[str, Any]]) -> list[tuple[int, int]]:
    """Return the (col, row) pixel offset of each pick's chip, in a row-major square grid."""
    cell_width = max(pick["chip_width"] for pick in picks) + _GAP_PIXELS
    cell_height = max(pick["chip_height"] for pick in picks) + _GAP_PIXELS
    column_count = math.ceil(math.sqrt(len(picks)))
    return [
        (index % column_count * cell_width, index // column_count * cell_height)
        for index in range(len(picks))
    ]


class ContactSheet:
    """A spatial index of the chips on a contact sheet. The y axis points up, as in a GIS."""

    def __init__(self) -> None:
        self.pick_ids: list[str] = []
        self._chip_bounds: list[tuple[float, ...]] = []

    def add_pick(self, pick: Mapping[str, Any]) -> None:
        """Index the chip of a row of the picks layer, if the row has a sheet offset."""
        if "sheet_col" in pick:
            left, top = float(pick["sheet_col"]), -float(pick["sheet_row"])
            right, bottom = left + pick["chip_width"], top - pick["chip_height"]
            self._chip_bounds.append((left, bottom, right, top))
            self.pick_ids.append(pick["id"])

    @cached_property
    def _chip_tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*np.transpose(self._chip_bounds)))

    def transform_to_chip(self, wkb: bytes) -> tuple[str, bytes]:
        """Return the id of the pick whose chip a geometry overlaps, and its WKB in chip pixels."""
        shape = shapely.from_wkb(wkb)
        chip_indices = self._chip_tree.query(shape)
        if len(chip_indices) == 0:
            raise UnmatchedLabelsError("the geometry overlaps no chip; move or delete it")
        if len(chip_indices) > 1:
            raise AmbiguousLabelsError(
                f"the geometry overlaps {len(chip_indices)} chips; move or delete it"
            )
        [chip_index] = chip_indices
        left, _, _, top = self._chip_bounds[chip_index]
        chip_shape = shapely.transform(shape, lambda points: (points - (left, top)) * (1, -1))
        return self.pick_ids[chip_index], chip_shape.wkb
