"""This package reads a nightly job's config file, keeps its state on disk, and does one run."""
