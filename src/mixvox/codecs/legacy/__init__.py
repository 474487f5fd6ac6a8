"""The decoder for the first generation of the `adaptive` codec, which mixvox 0.1.0 wrote.

docs/formats/adaptive-1.md specifies the payload. Stored files depend on the whole package: parsing must give the same
bits on every machine, and synthesis the same samples apart from rounding.

    payload ── syntax.parse_payload ──► Symbols ── decoder.synthesize_samples ──► samples

| Symbols       | Parsed by       | Synthesised by                |
| ------------- | --------------- | ----------------------------- |
| normalization | `normalization` | `normalization`               |
| frames        | `latents`       | (they control the core band)  |
| core band     | `coefficients`  | `synthesis` and `post_filter` |
| high band     | `high_band`     | `high_band`                   |

A *frame* is one 10 ms hop of an MDCT, and frames are coded in pairs. A coefficient is stored as an *index*, which is an
integer number of quantiser steps. The *core band* is the spectrum under 8 kHz, and the *high band* is the rest.
Logarithms are to base 2, of amplitudes relative to the reference level.

Normative (bit-exact).
"""
