"""The default codec's decoder for files: it parses a payload's symbols, then synthesises samples from them.

Only the slices that the requested samples depend on are parsed, and the result equals the same range of a full decode.

Normative (parsing is bit-exact, and synthesis is within a tolerance).
"""

import zlib
from typing import NamedTuple

import numpy as np

from mixvox.arrays import Float32
from mixvox.codecs.adaptive.bitstream.frames import Frames
from mixvox.codecs.adaptive.bitstream.high_band import HighBand
from mixvox.codecs.adaptive.bitstream.low_frequency_layer import read_low_frequency_indices
from mixvox.codecs.adaptive.bitstream.payload_header import PayloadHeader, compute_hop, unpack_payload
from mixvox.codecs.adaptive.bitstream.slices import SliceStreams
from mixvox.codecs.adaptive.bitstream.syntax import code_frames
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.adaptive.spec import BIN_COUNT, SLICE_FRAMES
from mixvox.codecs.adaptive.synthesis.low_frequency_layer import add_low_frequency_layer
from mixvox.codecs.adaptive.synthesis.random_signs import SIGNS_PER_FRAME
from mixvox.codecs.adaptive.synthesis.scaling import clip_to_peak, compute_gains
from mixvox.codecs.adaptive.synthesis.silence import restore_silences
from mixvox.codecs.adaptive.synthesis.synthesizer import SYNTHESIS_RADIUS, Synthesizer
from mixvox.dsp.streaming_resample import compute_source_range, resample_chunks
from mixvox.errors import DamagedError
from mixvox.units import ceil_div

_HOPS_PER_CHUNK = 128  # few enough that the arrays stay in the processor's cache from one synthesis tool to the next


class _Region(NamedTuple):
    """The part of a block that is to be decoded."""

    sample_range: range  # the requested samples of the block
    coded_range: range  # the same samples in the coded signal, from which the digital silences were removed
    hop_range: range  # the hops that cover `coded_range`; hop n lies between the centres of frames n and n + 1
    hop: int  # in samples at the decoding rate
    coded_hop: int  # in samples at the coded rate


class _Symbols(NamedTuple):
    """The parsed contents of the slices that a region depends on."""

    first_frame: int  # the index in the block of row 0 of `frames` and `high_band`
    frames: Frames
    high_band: HighBand
    low_frequency_indices: Float32 | None  # for the whole block, if it has a low-frequency layer


def decode_payload(
    model: PackedModel, payload: bytes, sample_count: int, coded_rate: int, sample_range: range, decoding_rate: int
) -> Float32:
    """Return `sample_range` of a block that has `sample_count` samples at `coded_rate`.

    `sample_range` counts samples at `decoding_rate`, which is `coded_rate` or a lower one with the same frame duration.
    """
    header, streams = unpack_payload(payload, sample_count, coded_rate)
    if decoding_rate != coded_rate and header.silences.spans:
        # A silence is not a whole number of samples at the lower rate, so decode at the coded rate and resample.
        source_range = compute_source_range(sample_range, sample_count, coded_rate, decoding_rate)
        source = decode_payload(model, payload, sample_count, coded_rate, source_range, coded_rate)[:, None]
        chunks = resample_chunks([source], source_range, sample_range, coded_rate, decoding_rate)
        return np.concatenate(list(chunks))[:, 0]

    region = _locate_region(header, sample_range, coded_rate, decoding_rate)
    symbols = _parse_symbols(model, header, streams, region)
    return _synthesize_samples(model, header, symbols, region, seed=zlib.crc32(payload))


def _locate_region(header: PayloadHeader, sample_range: range, coded_rate: int, decoding_rate: int) -> _Region:
    hop = compute_hop(decoding_rate)
    start, stop = map(header.silences.count_coded_samples, (sample_range.start, sample_range.stop))
    hop_range = range(start // hop, ceil_div(stop, hop))
    return _Region(sample_range, range(start, stop), hop_range, hop, compute_hop(coded_rate))


def _parse_symbols(model: PackedModel, header: PayloadHeader, streams: list[bytes], region: _Region) -> _Symbols:
    """Read the slices that `region` depends on, and the low-frequency layer.

    A slice stores the latents of all its frames before any coefficient, so it cannot be read in part.
    """
    frame_count = len(header.rate_parameters)
    frame_range = _find_required_frames(region.hop_range, frame_count)
    first_slice, stop_slice = frame_range.start // SLICE_FRAMES, ceil_div(frame_range.stop, SLICE_FRAMES)
    first_frame = first_slice * SLICE_FRAMES
    rate_parameters = header.rate_parameters[first_frame : stop_slice * SLICE_FRAMES]

    frames = Frames.create_empty(model.widths, min(region.coded_hop, BIN_COUNT), rate_parameters)
    # The high band comes last in a slice, so it is left unread if the decoding rate does not reach it.
    high_band = HighBand.create_empty(len(rate_parameters), region.coded_hop if region.hop > BIN_COUNT else BIN_COUNT)
    code_frames(SliceStreams.create_reader(streams[first_slice:stop_slice]), model, frames, high_band)

    stream = header.low_frequency_layer.stream
    low_frequency_indices = read_low_frequency_indices(model.tables.values, stream, frame_count) if stream else None
    return _Symbols(first_frame, frames, high_band, low_frequency_indices)


def _synthesize_samples(
    model: PackedModel, header: PayloadHeader, symbols: _Symbols, region: _Region, seed: int
) -> Float32:
    """Return the samples of `region`. `seed` is the seed of the random signs of the block's first frame."""
    hops = _synthesize_hops(model, header, symbols, region, seed)
    if (indices := symbols.low_frequency_indices) is not None:
        add_low_frequency_layer(indices, header.low_frequency_layer.attenuation, region.hop_range, hops)
    clip_to_peak(hops, header.headroom)

    coded_samples = hops.ravel()[region.coded_range.start % region.hop :][: len(region.coded_range)]
    samples = restore_silences(coded_samples, header.silences, region.sample_range)
    if not np.isfinite(samples).all():
        raise DamagedError(f"payload decodes to {np.count_nonzero(~np.isfinite(samples))} samples that are not finite")
    return samples


def _synthesize_hops(
    model: PackedModel, header: PayloadHeader, symbols: _Symbols, region: _Region, seed: int
) -> Float32:
    """Return the (hops, hop) samples of `region.hop_range`, by running the `Synthesizer` on one chunk at a time."""
    first_frame, hop = symbols.first_frame, region.hop
    frames = symbols.frames._replace(bin_count=min(hop, BIN_COUNT))
    gains = compute_gains(header.attenuations[first_frame:][: len(frames.rate_parameters)], hop)
    seed += first_frame * SIGNS_PER_FRAME

    hops = np.empty((len(region.hop_range), hop), np.float32)
    for offset in range(0, len(hops), _HOPS_PER_CHUNK):
        chunk = hops[offset : offset + _HOPS_PER_CHUNK]
        first_hop = region.hop_range.start + offset - first_frame  # counted from row 0 of `frames`
        frame_range = _find_required_frames(range(first_hop, first_hop + len(chunk)), len(gains))
        synthesizer = Synthesizer(model, hop, region.coded_hop)
        output = synthesizer.synthesize_frames(frames, symbols.high_band, gains, frame_range, seed)
        chunk[:] = output[first_hop + 1 - frame_range.start :][: len(chunk)]  # frame n + 1 completes hop n
    return hops


def _find_required_frames(hop_range: range, frame_count: int) -> range:
    """Return the frames, out of `frame_count`, whose symbols affect the samples of `hop_range`."""
    return range(max(hop_range.start - SYNTHESIS_RADIUS, 0), min(hop_range.stop + 1 + SYNTHESIS_RADIUS, frame_count))
