"""Gaussian mixture models, the algorithms that fit them, and the file format of every model in mixvox.

In the shapes of arrays, M is the number of components and K is the dimension, as in Samuelsson's paper.
"""
