"""A source reads rectangles of a matrix, whatever format holds it."""
