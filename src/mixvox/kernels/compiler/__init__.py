"""The decorators that compile kernels, and their disk cache. These modules use Numba's internals."""
