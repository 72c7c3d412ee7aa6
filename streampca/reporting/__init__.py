"""The plots, the HTML report, and a model's summary in a notebook.

Most modules reduce a model and its scores to what a plot shows. Only `drawing` and `page` import
matplotlib.
"""
