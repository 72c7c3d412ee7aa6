"""Conventions such as CF and AnnData say what the arrays of a store mean."""
