"""This package gets from what the user gave to prepared rows: opening, matching and selecting."""
