"""A route gets from prepared rows to a model, and `Fit` drives it."""
