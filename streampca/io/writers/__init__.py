"""Writers of what a job leaves behind: arrays of scores, the model file and the history."""
