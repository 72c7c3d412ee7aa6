"""Solvers, which turn the sums of a route into a model."""
