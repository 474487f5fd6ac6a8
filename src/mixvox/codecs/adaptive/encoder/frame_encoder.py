"""The encoder of frames that files and packets share. It analyses once, and then encodes at any rate parameters."""

import numpy as np

from mixvox.arrays import Array, Float32, Int32
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams
from mixvox.codecs.adaptive.bitstream.syntax import code_frames
from mixvox.codecs.adaptive.encoder.analysis import CoreBandAnalysis
from mixvox.codecs.adaptive.encoder.features import compute_features
from mixvox.codecs.adaptive.encoder.high_band_analysis import analyze_high_band, quantize_high_band
from mixvox.codecs.adaptive.encoder.spectrogram import Spectrogram, extract_core_band
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.adaptive.spec import BIN_COUNT, SLICE_FRAMES
from mixvox.dsp.mdct import compute_mdct, get_mdct_plan
from mixvox.entropy.tables import MAX_BYTES_PER_VALUE


class FrameEncoder:
    def __init__(
        self,
        model: PackedModel,
        spectrogram: Spectrogram,
        inverse_gains: Float32,
        is_inactive: Array,
        has_size_target: bool,
    ) -> None:
        """Analyse `spectrogram`. `inverse_gains` scale each of its frames to a reference level of 1.

        Only the last `len(is_inactive)` frames are coded. Any earlier ones are context for the analysis network.
        """
        self._model, self._hop = model, spectrogram.hops.shape[1]
        context_count = len(spectrogram.mdct) - len(is_inactive)
        coded = slice(context_count, None)
        self._mdct, self._inverse_gains = spectrogram.mdct[coded], inverse_gains[coded]

        mdst = compute_mdct(get_mdct_plan(self._hop), spectrogram.hops, is_mdst=True, stride=1)
        is_slice_start = np.arange(len(mdst)) % SLICE_FRAMES == context_count
        core_samples = spectrogram.core_hops.ravel()
        features = compute_features(
            spectrogram.core_mdct, extract_core_band(mdst), core_samples, inverse_gains, is_slice_start
        )
        self._core_analysis = CoreBandAnalysis(
            model, spectrogram.core_mdct[coded], self._inverse_gains, features, is_inactive
        )

        self._high_band = HighBand.create_empty(len(is_inactive), self._hop)
        if self._hop > BIN_COUNT:
            is_click = spectrogram.sparse_peaks[coded] > 0
            self._high_band_analysis = analyze_high_band(
                self._mdct, mdst[coded], self._inverse_gains, self._high_band.band_edges, is_click, has_size_target
            )

    def create_streams(self) -> SliceStreams:
        """Return empty output streams, whose capacity is sufficient at every rate parameter."""
        max_values_per_frame = 2 * self._hop + self._model.widths.latent_count
        return SliceStreams.create_writer(len(self._inverse_gains), MAX_BYTES_PER_VALUE * max_values_per_frame)

    def encode_frames(self, streams: SliceStreams, rate_parameters: Int32) -> list[bytes]:
        """Quantise the frames, append them to `streams`, and return the bytes of each entropy slice."""
        frames = Frames.create_empty(self._model.widths, min(self._hop, BIN_COUNT), rate_parameters)
        self._core_analysis.select_latents(frames)
        if self._hop > BIN_COUNT:
            quantize_high_band(
                self._mdct, self._inverse_gains, self._high_band_analysis, rate_parameters, self._high_band
            )
        code_frames(streams, self._model, frames, self._high_band, lambda: self._core_analysis.select_indices(frames))
        return streams.finish_streams()
