"""The encoder of the default codec. It only chooses what to store, so any release may change it.

The exceptions are `features` and `analysis`, which must match the trained models.

`block` encodes one block of a file, and `frame_encoder` is the part that files and packets share.

    spectrogram, silence_detection     the signal's transforms, and its digital silence
    frame_levels                       each frame's reference level and voice activity, in files. It uses
                                       interferers, tones, reference_level, stationarity, segments and segment_spectra
    level_tracker                      the same from past samples alone, in packets
    low_frequency_analysis             the optional layer for loud rumble or hum
    features, analysis                 the analysis network's inputs; the latents and indices that it selects
    high_band_analysis                 the parameters of the band above 8 kHz
    rate_control                       the rate parameter for a quality or a size

The *reference level* of a frame is the RMS that the encoder scales to 1, since the networks are trained at that level.
"""
