"""This package reads HDF5, and so NetCDF 4, h5ad and MATLAB v7.3 files."""
