"""Signal processing that is independent of any codec: transforms, linear prediction, resampling and PCM formats."""
