"""Preprocessing of the stored rows, before their components are found."""
