"""What a job writes: arrays of scores, the model file, and publishing them whole."""
