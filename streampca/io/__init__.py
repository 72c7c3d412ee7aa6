"""Readers, conventions, adapters, sources and writers. Nothing here knows the options."""
