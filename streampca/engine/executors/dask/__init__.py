"""This package runs passes on Dask. Importing its modules imports `distributed`."""
