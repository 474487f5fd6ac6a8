"""Encoding of a block's channels, in pairs where that saves bits."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mixvox.arrays import Array, Float32
from mixvox.codecs.adaptive.encoder.block import BlockEncoder, encode_payload, encode_to_target, quantize_peak
from mixvox.codecs.adaptive.encoder.masking import Masker
from mixvox.codecs.adaptive.model import PackedModel
from mixvox.codecs.base import COHERENCE_OPTION, RateTarget
from mixvox.codecs.per_channel.mono_codec import Payloads, Signals
from mixvox.codecs.stereo.analysis import align_channels, analyze_pair
from mixvox.codecs.stereo.microphone_arrays import select_array_qualities
from mixvox.codecs.stereo.rotation import rotate_to_main_and_side
from mixvox.codecs.stereo.syntax import ANGLE_STEPS, TICKS_PER_SECOND, PairHeader, pack_pair_header
from mixvox.units import bitrate_to_bytes


def encode_signals(
    model: PackedModel, signals: Signals, coded_rate: int, targets: Mapping[int, RateTarget]
) -> Payloads:
    """Implement `MonoCodec.encode_signals`."""
    payloads: Payloads = {}
    keeps_coherence = any(COHERENCE_OPTION in target.options for target in targets.values())
    array_qualities = select_array_qualities(signals, coded_rate) if keeps_coherence else {}
    for index, signal in sorted(signals.items()):
        if index in payloads:
            continue
        can_pair = index + 1 in signals and not array_qualities.keys() & {index, index + 1}
        header = analyze_pair(signal, signals[index + 1], coded_rate) if can_pair else PairHeader()
        target = targets[index]
        if header.angles:
            payloads[index], payloads[index + 1] = _encode_pair(
                model, signal, signals[index + 1], header, coded_rate, (target, targets[index + 1])
            )
            continue
        if index in array_qualities:
            target = replace(target, quality=max(target.quality or 0, array_qualities[index]))
        prefix = pack_pair_header(header, coded_rate)
        target = replace(target, overhead_bytes=target.overhead_bytes + len(prefix))
        payloads[index] = prefix + encode_payload(model, signal, coded_rate, target)
    return payloads


def _encode_pair(
    model: PackedModel,
    first: Float32,
    second: Float32,
    header: PairHeader,
    coded_rate: int,
    targets: tuple[RateTarget, RateTarget],
) -> tuple[bytes, bytes]:
    """Return the header with the main payload, and the side payload. They share the sum of the targets' bit rates."""
    main, side = align_channels(first, second, header.delay)
    rotate_to_main_and_side(main, side, header, coded_rate)
    target = targets[0]
    if target.bitrate is not None and targets[1].bitrate is not None:
        bitrate = (target.bitrate + targets[1].bitrate) / 2
        alignment_bytes = bitrate_to_bytes(bitrate, abs(header.delay) / coded_rate)
        overhead_bytes = (target.overhead_bytes + targets[1].overhead_bytes) / 2 + alignment_bytes
        target = replace(target, bitrate=bitrate, overhead_bytes=overhead_bytes)
    main_encoder = BlockEncoder(model, main, coded_rate, target)

    def get_masker(positions: Array) -> Masker:
        """Return the main signal as it is heard in the weaker channel, on the scale of the side signal there."""
        segments = np.searchsorted(header.start_ticks, positions * TICKS_PER_SECOND / coded_rate, "right") - 1
        radians = np.array(header.angles)[segments] * (math.pi / ANGLE_STEPS)
        weights = np.abs([np.cos(radians), np.sin(radians)])
        return main_encoder.create_masker(positions, weights.min(axis=0) / weights.max(axis=0))

    encoders = main_encoder, BlockEncoder(model, side, coded_rate, target, get_masker)
    has_loud_high_band = any(encoder.frame_levels.has_loud_high_band for encoder in encoders)
    first_headroom, second_headroom = (
        quantize_peak(float(max(channel.max(), -channel.min())), has_loud_high_band) for channel in (first, second)
    )
    prefix = pack_pair_header(header._replace(headrooms=(first_headroom, second_headroom)), coded_rate)
    target = replace(target, overhead_bytes=target.overhead_bytes + len(prefix) / 2)
    main_payload, side_payload = encode_to_target(encoders, target)
    return prefix + main_payload, side_payload
