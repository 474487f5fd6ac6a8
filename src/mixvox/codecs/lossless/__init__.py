"""The lossless codec: backward-adaptive linear prediction by recursive least squares, and range coding.

No coefficient is stored, since the decoder fits the same predictor to the samples that it has decoded.
docs/formats/lossless.md specifies the payload.

| Module       | Purpose                                                                        |
| ------------ | ------------------------------------------------------------------------------ |
| `bitstream/` | The routines that write and read slices and their channels. They are bit-exact |
| `encoder`    | The analysis that chooses how to code each channel. Files do not depend on it  |
| `codec`      | The adapter to the `Codec` interface                                           |
"""
