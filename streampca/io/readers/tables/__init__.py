"""This package reads Parquet and delimited text."""
