"""This package holds the mathematics: moments, the eigensolve, the model and its maps.

Nothing in it does I/O.
"""
