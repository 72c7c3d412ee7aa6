"""These modules read Dask's collections, whose blocks are computed when they are wanted."""
