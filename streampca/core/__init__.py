"""The mathematics, with no I/O: moments, the eigensolve, the model and its maps."""
