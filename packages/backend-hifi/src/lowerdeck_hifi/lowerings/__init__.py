"""The lowerings, which turn each operator into calls of nnlib or of our own kernels."""
