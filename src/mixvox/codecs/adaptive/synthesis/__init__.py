"""The tools that turn the default codec's parsed symbols into samples, with one module for each tool.

Parsing never depends on anything here, so another implementation may use any floating-point precision and any order of
operations, but should keep the networks' integer rounding. `synthesizer` runs the tools that work on frames, and
`decoder` then runs those that work on a whole block:

| Module                | Tool                                                                               |
| --------------------- | ---------------------------------------------------------------------------------- |
| `network`             | Computes the curves that control the other tools                                   |
| `refinement`          | Moves each coefficient from the centre of its quantiser cell to a better estimate  |
| `excitation`          | Derives a flat harmonic spectrum from the coded band                               |
| `noise_filling`       | Replaces the coefficients whose index is 0 with that excitation and with noise     |
| `high_band`           | Extends the bandwidth above 8 kHz, or dequantises the coefficients coded there     |
| `post_filter`         | Brings the power of each band closer to a target                                   |
| `low_frequency_layer` | Adds the separately coded signal under 100 Hz                                      |
| `silence`             | Restores the digital silences                                                      |

`scaling`, `moving_averages` and `random_signs` hold what several tools share.

Normative (within a tolerance).
"""
