"""Executors, which run a pass's tasks on threads or on a Dask cluster."""
