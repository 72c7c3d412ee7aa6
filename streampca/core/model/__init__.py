"""A model's data, and the maps and diagnostics that follow from it."""
