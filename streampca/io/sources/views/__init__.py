"""A view is a source that changes another's values as they are read."""
