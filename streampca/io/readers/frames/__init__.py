"""These modules read the tables of pandas, Arrow, Polars, DuckDB and Dask."""
