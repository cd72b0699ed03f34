"""Raster input: scene metadata, tile grids, georeferencing and pixel access."""
