"""Plots, the HTML report, and a model's summary in a notebook."""
