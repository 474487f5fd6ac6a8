"""Entropy coding: the range coder, the probability models that drive it, and two codes that need no model.

    range_coder      the range coder, with bypass bits and an Exp-Golomb escape code
    tables           integers and flags under stored cumulative frequency tables (the default codec)
    gaussian         integers under a Gaussian of any scale (`ar-klt`, `mlt` and `MixtureQuantizer`)
    adaptive_binary  small integers under an adaptive binary model (the streams of `MixtureQuantizer`)
    mixed_radix      fixed-length codes of any size (the companded quantisers)
    varint           byte-aligned unsigned integers (headers)

Stored bytes depend on every result in this package. Functions may be added, but no result may change.

Normative (bit-exact).
"""
