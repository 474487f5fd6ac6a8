"""Kernels, which are inner loops that Numba compiles, and the arithmetic that codecs share between them.

This is the only package that imports Numba or llvmlite.
"""
