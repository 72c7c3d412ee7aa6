"""Nightly jobs: their config files, their state on disk, and one run."""
