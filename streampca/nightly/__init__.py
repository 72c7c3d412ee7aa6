"""Nightly jobs: their config files, their stored state, and one incremental run."""
