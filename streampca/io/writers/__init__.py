"""This package writes what a job leaves behind: arrays of scores, the model and the history."""
