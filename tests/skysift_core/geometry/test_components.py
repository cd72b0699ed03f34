import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from skysift_core.geometry.components import ComponentFinder

TILE_SIZE = 8


def find_components_by_tile(probability, threshold):
    row_count, column_count = (length // TILE_SIZE for length in probability.shape)
    tiles = probability.reshape(row_count, TILE_SIZE, column_count, TILE_SIZE).swapaxes(1, 2)
    finder = ComponentFinder(threshold, column_count)
    for tile_index, tile in enumerate(tiles.reshape(-1, TILE_SIZE, TILE_SIZE)):
        finder.add_tile(tile_index, tile)
    return finder.merge_fragments()


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 4), st.floats(0.3, 0.9))
def test_tiled_components_equal_untiled_components(seed, row_count, column_count, threshold):
    rng = np.random.default_rng(seed)
    probability = rng.random((row_count * TILE_SIZE, column_count * TILE_SIZE))
    labels, _ = ndimage.label(probability >= threshold)
    expected = [
        (xs.start, ys.start, xs.stop, ys.stop, probability[labels == label].mean())
        for label, (ys, xs) in enumerate(ndimage.find_objects(labels), 1)
    ]
    boxes, scores, _ = find_components_by_tile(probability, threshold)
    actual = [(*box, score) for box, score in zip(boxes, scores, strict=True)]
    np.testing.assert_allclose(sorted(actual), sorted(expected))


def test_object_across_four_tiles_is_one_component():
    probability = np.zeros((16, 16))
    probability[5:11, 6:12] = 0.9
    assert find_components_by_tile(probability, 0.5).boxes.tolist() == [[6, 5, 12, 11]]
