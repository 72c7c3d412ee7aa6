"""The planning and running of passes over rows, with no knowledge of verbs."""
