"""A reduction sums tiles of rows into a small result that merges with its neighbours."""
