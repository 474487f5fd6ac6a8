"""Test inputs: the example recording in formats that libsndfile, FFmpeg and mixvox write, and common kinds of tag."""

import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from mixvox.audio.writing.export import choose_encoder_config, export_audio
from mixvox.audio.writing.tracks import Track

SPEECH, RATE = soundfile.read(Path(__file__).parent.parent / "examples" / "speech.wav", dtype="float32")
RANDOM_BYTES = np.random.default_rng(0).bytes(20000)  # incompressible, like embedded cover art


def encode_with_soundfile(file_format, subtype=None, samples=SPEECH, rate=RATE, **options):
    """Return the file that libsndfile writes."""
    soundfile.write(stream := io.BytesIO(), samples, rate, subtype, format=file_format, **options)
    return stream.getvalue()


def encode_with_ffmpeg(file_format, codec, *tracks, rate=RATE, layout="mono", gap=0, options=None):
    """Return a file of `tracks` (by default `SPEECH`) at `rate`. Its timestamps skip `gap` seconds after 0.5 s."""
    with av.open(stream := io.BytesIO(), "w", file_format, options) as container:
        audio_streams = [container.add_stream(codec, rate, layout=layout) for _ in tracks or [SPEECH]]
        for audio_stream, samples in zip(audio_streams, tracks or [SPEECH], strict=True):
            samples = soxr.resample(samples, RATE, rate)
            for start in [*range(0, len(samples), 320), None]:
                frame = None
                if start is not None:
                    frame = av.AudioFrame.from_ndarray(samples[start : start + 320].reshape(1, -1), "flt", layout)
                    frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
                for packet in audio_stream.encode(frame):
                    if gap and packet.pts * packet.time_base > 0.5:
                        packet.pts = packet.dts = packet.pts + round(gap / packet.time_base)
                    container.mux(packet)
    return stream.getvalue()


def _build_id3v2_tag():
    picture = b"\0image/jpeg\0\3\0" + RANDOM_BYTES
    frames = b"APIC" + struct.pack(">IH", len(picture), 0) + picture + bytes(99)
    syncsafe_size = bytes(len(frames) >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\3\0\0" + syncsafe_size + frames


def _build_ape_tag():
    item = struct.pack("<II", len(RANDOM_BYTES), 2) + b"Cover Art (Front)\0" + RANDOM_BYTES
    header, footer = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, flags << 29) for flags in (5, 4))
    return header + item + footer


ID3V2 = _build_id3v2_tag()
APE = _build_ape_tag()
ID3V1 = b"TAGtitle".ljust(128, b"\0")
LYRICS3 = b"LYRICSBEGINLYR00005hello000024LYRICS200"


def export_samples(samples, rate, file_format, bits=None, channel_layout=None):
    """Return the file that mixvox itself writes, given the samples in two chunks."""
    track = Track(rate, samples.shape[1], channel_layout, len(samples), np.array_split(samples, 2))
    export_audio(stream := io.BytesIO(), track, file_format, choose_encoder_config(file_format, bits, None))
    return stream.getvalue()
