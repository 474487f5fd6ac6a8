"""The default codec for two or more channels. docs/formats/stereo.md specifies it.

Two adjacent channels that hold the same sound are aligned in time, and rotated into a *main* signal that has most of
their energy and a *side* signal that has the rest. `codecs.adaptive` then codes both. The noise that its decoder adds
to the main signal comes from the direction of the sound, and the side signal needs few bits.

    codec               the adapter through which the container uses it, and the decoder
    syntax              the parameters of a pair, which are its delay and its angles
    rotation            the transform and its inverse
    encoder             the choice of pairs, and the coding of their two signals
    analysis            the encoder's choice of a pair's parameters
    microphone_arrays   the encoder's detection of channels that must stay coherent
"""
