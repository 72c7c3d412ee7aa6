"""From a model and rows to scores, and from scores back to rows."""
