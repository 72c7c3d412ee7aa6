"""From prepared rows to a model: the routes, and the `Fit` that drives them."""
