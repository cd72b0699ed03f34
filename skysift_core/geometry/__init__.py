"""Box and polygon operations on numpy arrays and shapely geometries."""
