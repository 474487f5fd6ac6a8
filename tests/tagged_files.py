"""Audio files with many kinds of metadata, built from raw bytes or with libsndfile, FFmpeg and mutagen."""

import base64
import io
import struct
from fractions import Fraction
from functools import cache

import av
import mutagen
import numpy as np
from mutagen import apev2, flac, id3, mp4
from recordings import ID3V1, RANDOM_BYTES, RATE, SPEECH, encode_with_ffmpeg, encode_with_soundfile

SPEECH_EXCERPT = SPEECH[8000:32000]
MARKER = "retain-this-text"
SHIFT_JIS_TITLE = "会議の録音".encode("shift_jis")
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b550000000a49444154789c636000000002000148afa4710000"
    "000049454e44ae426082"
)
COVER = PNG + RANDOM_BYTES * 4  # larger than an Ogg page
CHAPTERS = [(0, 0.5, "Opening"), (0.5, 1.0, "Middle"), (1.0, 1.5, "Ending")]


def pack_chunk(name, body, byte_order="<"):
    return name + struct.pack(f"{byte_order}I", len(body)) + body + bytes(len(body) % 2)


def build_wav(before=b"", after=b"", subtype="PCM_16", samples=SPEECH_EXCERPT):
    """Return a WAV file with the chunks `before` and `after` on either side of its data chunk."""
    wav = encode_with_soundfile("WAV", subtype, samples)
    data_offset = wav.index(b"data")
    return pack_chunk(b"RIFF", wav[8:data_offset] + before + wav[data_offset:] + after)


def build_padded_wav(valid_bits, container_bits, *, is_extensible, is_low_aligned=False, samples=SPEECH_EXCERPT):
    """Return a WAV file whose samples have `valid_bits` at the top, or the bottom, of `container_bits`."""
    sample_size, channels = container_bits // 8, samples.size // len(samples)
    integers = np.rint(samples * 2.0 ** (valid_bits - 1)).astype("<i4")
    integers <<= 0 if is_low_aligned else container_bits - valid_bits
    format_fields = struct.pack("<HIIH", channels, RATE, RATE * sample_size * channels, sample_size * channels)
    if is_extensible:
        subformat = bytes.fromhex("0100000000001000800000aa00389b71")
        body = b"\xfe\xff" + format_fields + struct.pack("<HHHI", container_bits, 22, valid_bits, 0) + subformat
    else:
        body = b"\1\0" + format_fields + struct.pack("<H", valid_bits)
    data = integers.reshape(-1, 1).view("u1")[:, :sample_size].tobytes()
    return pack_chunk(b"RIFF", b"WAVE" + pack_chunk(b"fmt ", body) + pack_chunk(b"data", data))


def mux_streams(muxer, codec, *, track_count=1, chapters=(), extra_stream=None, tags=None):
    """Return a file that FFmpeg muxes. `extra_stream` adds a "video" stream, a "cover" or an "attachment"."""
    with av.open(stream := io.BytesIO(), "w", muxer) as container:
        container.metadata.update(tags or {})
        time_base = Fraction(1, 1000)
        container.set_chapters(
            [
                {"id": number, "start": int(start * 1000), "end": int(stop * 1000), "time_base": time_base}
                | {"metadata": {"title": title}}
                for number, (start, stop, title) in enumerate(chapters, 1)
            ]
        )
        tracks = [container.add_stream(codec, RATE, layout="mono") for _ in range(track_count)]
        tracks[-1].metadata.update(language="deu", handler_name="Interview")
        tracks[-1].disposition = av.stream.Disposition.default
        packets = []
        if extra_stream == "video":
            video, picture = container.add_stream("mpeg4", 1, width=16, height=16), av.VideoFrame(16, 16)
            picture.pts = 0
            packets += [*video.encode(picture), *video.encode()]
        elif extra_stream:
            mime_type, data = ("image/png", COVER) if extra_stream == "cover" else ("font/ttf", RANDOM_BYTES)
            container.add_attachment("file", mime_type, data)
        for index, track in enumerate(tracks):
            frame = av.AudioFrame.from_ndarray(np.roll(SPEECH_EXCERPT, 5000 * index)[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            packets += [*track.encode(frame), *track.encode()]
        container.mux(packets)
    return stream.getvalue()


def edit_tags(data, add_tags):
    """Return the file `data` after `add_tags` has modified it as a mutagen file."""
    file = mutagen.File(stream := io.BytesIO(data))
    add_tags(file)
    stream.seek(0)
    file.save(stream)
    return stream.getvalue()


def _create_picture():
    picture = flac.Picture()
    picture.data, picture.mime = COVER, "image/png"
    return picture


def _add_vorbis_tags(file):
    file["artist"], file["description"], file["comment"] = ["First", MARKER], "one", "other"
    if isinstance(file, flac.FLAC):
        file.add_picture(_create_picture())
    else:
        file["metadata_block_picture"] = base64.b64encode(_create_picture().write()).decode()


def _add_id3_tags(file):
    file.tags.add(id3.TPE1(encoding=3, text=["First", MARKER]))
    file.tags.add(id3.WCOP(url="https://example.org/licence"))
    file.tags.add(id3.APIC(mime="image/png", data=COVER))


def _add_mp4_tags(file):
    file["\xa9ART"], file["covr"] = ["First", MARKER], [mp4.MP4Cover(COVER, mp4.MP4Cover.FORMAT_PNG)]
    file["----:com.example:note"], file["stik"] = [b"a free-form item"], [2]


def _append_ape_tag(data):
    tag = apev2.APEv2()
    tag["Note"] = MARKER
    tag.save(stream := io.BytesIO(data))
    return stream.getvalue()


_INFO_CHUNK = pack_chunk(b"LIST", b"INFO" + pack_chunk(b"INAM", SHIFT_JIS_TITLE + b"\0"))
_CUE_CHUNK = pack_chunk(b"cue ", struct.pack("<III4sIII", 1, 1, 800, b"data", 0, 0, 800))
_IXML_CHUNK = pack_chunk(b"iXML", MARKER.encode() + b"!")
_UNPRINTABLE_CHUNKS = pack_chunk(b"\xa9nam", RANDOM_BYTES[:99]) + pack_chunk(b"ID3\0", RANDOM_BYTES)
_STEREO_EXCERPT = np.stack([SPEECH_EXCERPT, SPEECH_EXCERPT[::-1]], axis=1)
_TRANSCRIPT = f"text: {MARKER}\n".encode() * 2000

# These hold uncompressed samples, so with a lossless codec they are restored byte for byte.
PCM_FILES = {
    "before.wav": lambda: build_wav(before=_IXML_CHUNK + _INFO_CHUNK),
    "after.wav": lambda: build_wav(after=_CUE_CHUNK + _IXML_CHUNK + _INFO_CHUNK) + ID3V1,
    "odd.wav": lambda: build_wav(after=_IXML_CHUNK, subtype="PCM_U8", samples=SPEECH_EXCERPT[1:]),
    "odd-names.wav": lambda: build_wav(after=_UNPRINTABLE_CHUNKS + _IXML_CHUNK),
    "truncated-chunk.wav": lambda: build_wav(after=pack_chunk(b"blob", RANDOM_BYTES))[:-5],
    "appended.wav": lambda: build_wav() + _TRANSCRIPT,
    "appended.au": lambda: encode_with_soundfile("AU", "PCM_16", SPEECH_EXCERPT) + _TRANSCRIPT,
    "appended.sph": lambda: encode_with_soundfile("NIST", "PCM_16", SPEECH_EXCERPT) + b"PK\3\4" + RANDOM_BYTES,
    "plain.wav": build_wav,
    "plain-24.wav": lambda: encode_with_soundfile("WAV", "PCM_24", SPEECH_EXCERPT),
    "padded.wav": lambda: build_padded_wav(16, 24, is_extensible=True),
    "arecord.wav": lambda: build_padded_wav(24, 32, is_extensible=False, is_low_aligned=True),
    "double.wav": lambda: build_wav(before=_IXML_CHUNK, subtype="DOUBLE"),
    "long.rf64": lambda: encode_with_soundfile("RF64", "PCM_24", SPEECH_EXCERPT),
    "sony.w64": lambda: encode_with_soundfile("W64", "FLOAT", SPEECH_EXCERPT),
    "apple.aiff": lambda: mux_streams("aiff", "pcm_s24be", tags={"title": MARKER}),
    "apple.caf": lambda: mux_streams("caf", "pcm_s16le", tags={"title": MARKER}),
    "sun.au": lambda: mux_streams("au", "pcm_s16be", tags={"title": MARKER}),
    "SA1.WAV": lambda: encode_with_soundfile("NIST", "PCM_16", SPEECH_EXCERPT),
    "call.sln16": lambda: encode_with_soundfile("RAW", "PCM_16", SPEECH_EXCERPT, endian="LITTLE"),
    "no suffix": lambda: build_wav(before=_IXML_CHUNK),
}
# These hold compressed audio, and each has MARKER in its metadata.
COMPRESSED_FILES = {
    "cover.flac": lambda: edit_tags(encode_with_soundfile("FLAC", "PCM_24", SPEECH_EXCERPT), _add_vorbis_tags),
    "cover.opus": lambda: edit_tags(mux_streams("opus", "libopus", chapters=CHAPTERS), _add_vorbis_tags),
    "cover.oga": lambda: edit_tags(mux_streams("ogg", "flac"), _add_vorbis_tags),
    "stereo.ogg": lambda: edit_tags(encode_with_soundfile("OGG", "VORBIS", _STEREO_EXCERPT), _add_vorbis_tags),
    "cover.mp3": lambda: edit_tags(mux_streams("mp3", "libmp3lame", chapters=CHAPTERS), _add_id3_tags) + ID3V1,
    "ape.aac": lambda: _append_ape_tag(encode_with_ffmpeg("adts", "aac", SPEECH_EXCERPT)),
    "unknown-tag.mp3": lambda: encode_with_soundfile("MP3", None, SPEECH_EXCERPT) + MARKER.encode() * 40,
    "leading-text.mp3": lambda: MARKER.encode() + b"\0" + encode_with_soundfile("MP3", None, SPEECH_EXCERPT),
    "appended.flac": lambda: encode_with_soundfile("FLAC", None, SPEECH_EXCERPT) + MARKER.encode(),
    "appended.opus": lambda: mux_streams("opus", "libopus") + _TRANSCRIPT,
    "book.m4b": lambda: edit_tags(mux_streams("ipod", "aac", chapters=CHAPTERS), _add_mp4_tags),
    "lossless.m4a": lambda: edit_tags(mux_streams("ipod", "alac"), _add_mp4_tags),
    "two.m4a": lambda: mux_streams("ipod", "aac", track_count=2, tags={"title": MARKER}),
    "two.ogg": lambda: mux_streams("ogg", "libopus", track_count=2, tags={"title": MARKER}),
    "two.mka": lambda: mux_streams(
        "matroska", "flac", track_count=2, chapters=CHAPTERS, extra_stream="cover", tags={"a": MARKER}
    ),
    "call.webm": lambda: mux_streams("webm", "libopus", tags={"title": MARKER}),
    "radio.ts": lambda: mux_streams("mpegts", "aac", tags={"service_name": MARKER}),
    "adpcm.wav": lambda: build_wav(before=_IXML_CHUNK, subtype="IMA_ADPCM"),
}


@cache
def build_file(name):
    """Return the bytes of one of `PCM_FILES` or `CODED_FILES`."""
    return (PCM_FILES | COMPRESSED_FILES)[name]()
