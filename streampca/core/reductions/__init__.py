"""Reductions, each of which sums tiles of rows into a small result that merges with others."""
