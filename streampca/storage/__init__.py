"""Access to bytes: the places that are read, and the targets that are written."""
