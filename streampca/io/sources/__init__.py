"""Sources: picklable readers of rectangles of a matrix, whatever format holds it."""
