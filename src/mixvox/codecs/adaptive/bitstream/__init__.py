"""The default codec's bitstream syntax and entropy models. Nothing here imports synthesis or the encoder.

A function named `code_*` both writes and reads, according to the direction of the range coder that it is given. The
encoder and the decoder therefore compute every probability with the same code. That code uses only integers, or floats
whose values are exact, so the result is the same on every machine.

    payload = `payload_header` (with `silence`), `low_frequency_layer`, then one or more `slices`
    packet  = one slice, which starts with `packet_header`
    slice   = `latents`, `coefficients`, `high_band`, in the order that `syntax` defines

Normative (bit-exact).
"""
