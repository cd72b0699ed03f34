"""The networks and their inference runners. This package imports no gRPC or raster library."""
