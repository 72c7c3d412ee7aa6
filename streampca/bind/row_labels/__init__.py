"""These modules read the labels of rows, and turn them into cuts, weights, groups and terms."""
