"""The default codec: an MDCT transform coder with a learned hyperprior and context model.

Small networks with integer weights choose each frame's quantiser steps and each coefficient's probability distribution.
docs/formats/adaptive.md specifies the payload.

| Module       | Purpose                                                                         |
| ------------ | ------------------------------------------------------------------------------- |
| `spec`       | The constants and the layer shapes, which the encoder and training also read    |
| `model`      | A model file, validated and packed for the kernels                              |
| `bitstream/` | The routines that both write and read the symbols. They are bit-exact           |
| `synthesis/` | The tools that turn symbols into samples. They are normative within a tolerance |
| `decoder`    | Parsing, then synthesis                                                         |
| `encoder/`   | The analysis that chooses the symbols. Stored files do not depend on it         |
| `codec`      | The adapter to the `MonoCodec` interface                                        |
"""
