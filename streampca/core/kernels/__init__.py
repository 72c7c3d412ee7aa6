"""The kernels are the inner loops: BLAS calls, Gram products and the pooling of means."""
