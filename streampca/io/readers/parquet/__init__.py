"""These modules read Parquet: its footer, its row groups and their pages."""
