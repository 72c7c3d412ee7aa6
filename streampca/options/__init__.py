"""This package declares the options. It imports nothing heavy, since `--help` reads it."""
