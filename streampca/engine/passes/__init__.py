"""Passes, each of which sweeps the rows once, to sum them or to map them to outputs."""
