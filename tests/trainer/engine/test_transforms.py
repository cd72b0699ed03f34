import numpy as np
import pytest

from trainer.engine.transforms import DIHEDRAL_COUNT, apply_dihedral, apply_dihedral_to_boxes


@pytest.mark.parametrize("dihedral_index", range(DIHEDRAL_COUNT))
def test_box_transform_matches_pixel_transform(dihedral_index):
    plane = np.zeros((20, 20))
    plane[2:5, 7:16] = 1
    rows, columns = apply_dihedral(plane, dihedral_index).nonzero()
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    actual = apply_dihedral_to_boxes(np.array([[7, 2, 16, 5]]), 20, dihedral_index)
    assert actual.tolist() == [expected]
