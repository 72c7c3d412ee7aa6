"""The inner loops of both passes: compiled ones, and BLAS where there are none."""
