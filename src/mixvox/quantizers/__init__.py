"""Quantisers that are built from Gaussian models, and the theory that predicts their distortion.

    companded, allocation, companded_mixture   Samuelsson's companded mixture quantiser
    resolution, uniform                        Ozerov and Kleijn's constrained-resolution and -entropy quantisers
    high_rate, rate_distortion                 the high-rate theory of the two papers
    trellis, trellis_*, outlier_rows           entropy-coded trellis-coded quantisation, and an escape for outliers
    vectors, vector_*, neighbours              `MixtureQuantizer`, which applies these to arbitrary vectors
    search                                     the encoders' decisions, on which no decoder depends

A module that defines the meaning of stored codes is marked as normative. Throughout the package, *coefficients* are a
vector's values in the KLT domain of a component, and a *label* is the index of a component.
"""
