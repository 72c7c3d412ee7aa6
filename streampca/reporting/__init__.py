"""This package makes the plots, the HTML report, and a model's summary in a notebook."""
