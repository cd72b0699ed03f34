"""Real inputs for the selection benchmarks: a U-Net's embeddings of overlapping Airbus tiles."""

import math
import sys
from pathlib import Path

import numpy as np

from benchmarks import airbus
from benchmarks.datasets import CACHE_DIRECTORY
from skysift_core.imagery.grid import Window
from skysift_core.imagery.inspection import inspect_scene
from skysift_core.imagery.reader import open_scene

ROW_COUNT = 400_000
TILE_SIZE = 128
SCALE = 0.5
ORIENTATION_COUNT = 8
POOLING_GRID_SIZE = 8
"""An embedding is the mean of the feature maxima in a grid with this number of cells per side."""


def prepare_real_embeddings() -> Path:
    """Return the path of a .npy file [ROW_COUNT,128], which is computed on first use."""
    path = CACHE_DIRECTORY / "embeddings.npy"
    if not path.exists():
        print(f"computing {path}, which takes several minutes on a CPU", file=sys.stderr)
        np.save(path, compute_embeddings())
    return path


def compute_embeddings() -> np.ndarray:
    """Compute one feature map per scene and orientation, and pool overlapping tiles from it."""
    # Imported here, so that the benchmarks do not load torch once the embeddings are cached.
    import torch
    from torch.nn import functional

    from benchmarks.peers import load_eager_unet
    from skysift_core.networks.device import Device
    from skysift_core.networks.unet import OUTPUT_STRIDE
    from trainer.engine.transforms import apply_dihedral

    network, manifest = load_eager_unet(airbus.prepare_unet(TILE_SIZE, SCALE))
    device = Device.detect()
    network.to(device.torch_device, device.precision, memory_format=torch.channels_last)
    paths = airbus.list_scenes()
    rows_per_map = math.ceil(ROW_COUNT / (ORIENTATION_COUNT * len(paths)))
    cell_size = TILE_SIZE // OUTPUT_STRIDE // POOLING_GRID_SIZE
    rng = np.random.default_rng(0)
    samples = []
    for path in paths:
        scene = inspect_scene(str(path))
        with open_scene(scene) as reader:
            pixels = reader.read_window(Window(0, 0, scene.width, scene.height), SCALE).pixels
        for orientation in range(ORIENTATION_COUNT):
            oriented_pixels = apply_dihedral(pixels, orientation)
            image, _ = device.normalise_images(manifest, oriented_pixels[None], None)
            with torch.inference_mode():
                features = network.compute_features(image.to(device.precision))
                cell_maxima = functional.max_pool2d(features, cell_size).float()
                embedding_map = functional.avg_pool2d(cell_maxima, POOLING_GRID_SIZE, stride=1)[0]
                embeddings = embedding_map.flatten(1).T.cpu().numpy()
            samples.append(rng.choice(embeddings, rows_per_map, replace=False))
    return rng.permutation(np.vstack(samples))[:ROW_COUNT]
