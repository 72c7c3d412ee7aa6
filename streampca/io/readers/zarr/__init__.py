"""This package reads Zarr v2 and v3."""
