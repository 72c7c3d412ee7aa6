"""These modules read files that bundle plain arrays: NumPy's `.npz`, and safetensors."""
