import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from selection_service.prediction.polygonizer import Polygonizer


@given(st.integers(0, 999), st.integers(3, 12))
def test_tiled_polygonization_matches_connected_components(seed, tile_size):
    height, width, threshold = 24, 30, 0.45
    probability = np.random.default_rng(seed).random((height, width))
    polygonizer = Polygonizer(threshold)
    actual = []
    for top in range(0, height, tile_size):
        bottom = top + tile_size
        for left in range(0, width, tile_size):
            polygonizer.add_tile(probability[top:bottom, left : left + tile_size], left, top)
        shapes, scores = polygonizer.pop_completed(bottom if bottom < height else np.inf)
        actual += zip(shapely.area(shapes), scores, strict=True)
    components, component_count = ndimage.label(probability >= threshold)
    masks = [components == label for label in range(1, component_count + 1)]
    expected = [(mask.sum(), probability[mask].mean()) for mask in masks]
    np.testing.assert_allclose(sorted(actual), sorted(expected))
