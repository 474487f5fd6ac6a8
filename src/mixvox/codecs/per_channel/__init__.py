"""The wrapper that makes a single-channel codec into a `Codec`.

It resamples to the coded rate, pads blocks, corrects their boundaries, and skips silent and duplicate channels.
"""
