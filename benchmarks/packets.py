"""Compare mixvox's fixed-size packets with Opus's, on every second clip in DIRECTORY.

The part "clean" gives mixvox's share of Opus's bits when no packet is lost. The part "loss" gives scores when 10% of
the packets are lost, at random or in bursts, and has the same requirements as listeners.py. The part "time" gives the
microseconds for each packet, called from Python.
"""

import time
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from mixvox import PacketDecoder, PacketEncoder
from mixvox.dsp.pcm import convert_samples
from mixvox.evaluation.baseline_codecs import OpusStream
from mixvox.evaluation.metrics import compute_estoi, compute_pesq
from mixvox.training.corpus import Corpus

OPUS_BITRATES = {8000: (6, 8, 12, 16), 16000: (10, 12, 16, 24)}  # by sample rate
MIXVOX_BITRATES = 4, 6, 8, 12, 16, 24
RANDOM_LOSS_BITRATES, BURST_LOSS_BITRATE, TIMING_BITRATE = (12, 16, 24), 16, 16
LOSS_RATE = 0.1
MEAN_BURST_LENGTH = 3  # in packets


class AdaptiveStream:
    """An encoder and a decoder of mixvox packets, with the interface of `OpusStream`."""

    name = "adaptive"

    def __init__(self, sample_rate, frame_ms, packet_bytes, expected_loss):
        keywords = {"codec": self.name, "sample_rate": sample_rate, "frame_ms": frame_ms}
        encoder = PacketEncoder(**keywords, expected_loss=expected_loss)
        self.frame_length, self.lag = encoder.frame_length, encoder.lag
        self.encode_frame = lambda frame: encoder.encode(frame, packet_bytes)
        self.decode_packet = PacketDecoder("int16", **keywords).decode

    def close(self):
        pass


class GmmStream(AdaptiveStream):
    name = "gmm"


def list_mixvox_streams(sample_rate, frame_ms):
    return [AdaptiveStream, GmmStream] if (sample_rate, frame_ms) == (8000, 20) else [AdaptiveStream]


def split_into_frames(clip, stream):
    """Return `clip` as rows of int16 samples, with enough padding to flush the delay of `stream`."""
    padded = np.pad(clip, (0, stream.lag + -(len(clip) + stream.lag) % stream.frame_length))
    return convert_samples(padded, np.dtype(np.int16)).reshape(-1, stream.frame_length)


def drop_packets(packets, burst_length, seed):
    """Replace lost packets with None. Losses follow Gilbert's model, or are independent if `burst_length` is 0."""
    probability_after_loss = 1 - 1 / burst_length if burst_length else LOSS_RATE
    probability_after_arrival = LOSS_RATE * (1 - probability_after_loss) / (1 - LOSS_RATE)
    received, is_lost = [], False
    for packet, uniform in zip(packets, np.random.default_rng(seed).random(len(packets)), strict=True):
        is_lost = uniform < (probability_after_loss if is_lost else probability_after_arrival)
        received.append(None if is_lost else packet)
    return received


def transmit_clips(stream_class, clips, sample_rate, frame_ms, bitrate, expected_loss=0, burst_length=None):
    """Yield each clip with its decoded copy. Packets are lost unless `burst_length` is None."""
    for seed, clip in enumerate(clips):
        with closing(stream_class(sample_rate, frame_ms, bitrate * frame_ms // 8, expected_loss)) as stream:
            packets = [stream.encode_frame(frame) for frame in split_into_frames(clip, stream)]
            if burst_length is not None:
                packets = drop_packets(packets, burst_length, seed)
            decoded = np.concatenate(list(map(stream.decode_packet, packets, [*packets[1:], None], strict=False)))
        yield clip, decoded[stream.lag :][: len(clip)] / np.float32(32768)


def measure_curve(stream_class, clips, sample_rate, frame_ms, bitrates):
    """Print and return a row of (bit rate, PESQ, ESTOI) for each of `bitrates`."""
    points = []
    for bitrate in bitrates:
        pairs = transmit_clips(stream_class, clips, sample_rate, frame_ms, bitrate)
        scores = [(compute_pesq(*pair, sample_rate), compute_estoi(*pair, sample_rate)) for pair in pairs]
        pesq, estoi = np.nanmean(scores, axis=0)
        points.append((bitrate, pesq, estoi))
        print(f"| {stream_class.__name__} | {bitrate} | {pesq:.2f} | {estoi:.3f} |", flush=True)
    return np.array(points)


def benchmark_without_loss(clips, sample_rate, frame_ms):
    from quality import compute_bitrate_ratio

    opus_points = measure_curve(OpusStream, clips, sample_rate, frame_ms, OPUS_BITRATES[sample_rate])
    for stream_class in list_mixvox_streams(sample_rate, frame_ms):
        mixvox_points = measure_curve(stream_class, clips, sample_rate, frame_ms, MIXVOX_BITRATES)
        pesq_ratio, estoi_ratio = (compute_bitrate_ratio(mixvox_points, opus_points, column) for column in (1, 2))
        print(f"Share of Opus's bits: PESQ {pesq_ratio:.2f} ESTOI {estoi_ratio:.2f}")


def benchmark_with_loss(clips, sample_rate, frame_ms):
    """Print PESQ and Distill-MOS for Opus and then for mixvox, each without and with in-band FEC."""
    from listeners import predict_mos

    conditions = [*((0, bitrate) for bitrate in RANDOM_LOSS_BITRATES), (MEAN_BURST_LENGTH, BURST_LOSS_BITRATE)]
    for burst_length, bitrate in conditions:
        cells = []
        for stream_class in (OpusStream, AdaptiveStream):
            for expected_loss in (0, LOSS_RATE):
                pairs = transmit_clips(stream_class, clips, sample_rate, frame_ms, bitrate, expected_loss, burst_length)
                scores = [(compute_pesq(clip, decoded, sample_rate), predict_mos(decoded)) for clip, decoded in pairs]
                cells.append("{:.2f}, {:.2f}".format(*np.nanmean(scores, axis=0)))
        print(f"| {'In bursts' if burst_length else 'At random'} | {bitrate} |", " | ".join(cells), "|", flush=True)


def time_calls(function, *argument_lists):
    """Return the results of mapping `function`, and its median and 99.9th percentile times in µs as a table cell."""
    results, durations = [], []
    for arguments in zip(*argument_lists, strict=False):
        start_time = time.perf_counter()
        results.append(function(*arguments))
        durations.append(time.perf_counter() - start_time)
    # The first call is excluded, because it loads the kernels.
    return results, "{:.0f} ({:.0f})".format(*1e6 * np.quantile(durations[1:], (0.5, 0.999)))


def benchmark_timing(clips, sample_rate, frame_ms):
    for stream_class in (OpusStream, *list_mixvox_streams(sample_rate, frame_ms)):
        with closing(stream_class(sample_rate, frame_ms, TIMING_BITRATE * frame_ms // 8, 0)) as stream:
            packets, encode_times = time_calls(stream.encode_frame, split_into_frames(np.concatenate(clips), stream))
            _, decode_times = time_calls(stream.decode_packet, packets, packets[1:])
            print(f"| {stream.name} | {encode_times} | {decode_times} |")


PARTS = {"clean": benchmark_without_loss, "loss": benchmark_with_loss, "time": benchmark_timing}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.argument("part", type=click.Choice(list(PARTS)))
@click.option("--rate", "sample_rate", type=click.Choice(list(OPUS_BITRATES)), default=16000)
@click.option("--frame-ms", type=click.Choice([20, 40, 60]), default=40)
def main(directory, part, sample_rate, frame_ms):
    clips = list(Corpus.from_paths([directory]).read_clips(sample_rate))[::2]
    PARTS[part](clips, sample_rate, frame_ms)


if __name__ == "__main__":
    main()
