"""Compares an existing output with the one that a job would write. Verification uses the same comparisons.

They examine contents only, because a file can change without changing its size or its modification time. Each `find_`
function returns a description of the first difference, in which "it" is the existing output, or None if there is none.
"""

import filecmp
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixvox.arrays import Float32
from mixvox.audio.output_formats import ORIGINAL_FORMAT
from mixvox.audio.raw_formats import RawFormat
from mixvox.audio.source_info import SourceInfo
from mixvox.codecs.base import COHERENCE_OPTION
from mixvox.codecs.registry import LOSSLESS_NAME, find_bundled_model
from mixvox.container.decoder import Decoder
from mixvox.container.encoder import build_header
from mixvox.container.file_info import Info
from mixvox.container.settings import Settings
from mixvox.corpus.audio_comparison import (
    REDUCED_DYNAMIC_RANGE_DB,
    AudioStream,
    DistortionScore,
    Tolerance,
    compare_audio,
)
from mixvox.corpus.exact_comparison import compare_exactly
from mixvox.files.streams import open_temporary_file

if TYPE_CHECKING:
    from mixvox.audio.reader import AudioReader
    from mixvox.corpus.decoding import FileDecoder

FINGERPRINT_BYTES = 8  # an output is compared with only one input, so only accidental collisions matter
MAX_TAGS_IN_MESSAGE = 5

# The sample formats of lossy outputs. None is a transform codec, such as MP3 or Opus.
LOSSY_SAMPLE_FORMATS = (None, "ulaw", "alaw", "u8", "s8")
LOSSY_NOISE_POWER = 1e-6  # well above the power of the smallest step of G.711
MAX_PADDING_FRAMES = 4096  # that a transform codec appends to complete its last frame
OPUS_SAMPLE_RATE = 48000  # Opus is decoded at this rate, whatever the rate of its input
OPUS_ROUNDING_FRAMES = 12  # at the end are not compared, because converting the length to that rate rounds it


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of a file. With hardware support, this is the fastest algorithm in hashlib."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def compute_fingerprint(file_digest: bytes, track_index: int, track_count: int, raw_format: RawFormat | None) -> str:
    """Return, in hexadecimal, a hash of an input's contents and of the parameters with which a track was read from it.

    It includes `track_count`, so a match also shows that the input has no other tracks. The fingerprint is stored in
    .mxv files, so the hashed bytes must never change: no job could resume over the outputs of an earlier version.
    """
    parameters: list[int | str | None] = [track_index, track_count]
    if raw_format is not None:
        parameters += raw_format.codec, raw_format.sample_rate, raw_format.channels
    return hashlib.sha256(file_digest + repr(parameters).encode()).digest()[:FINGERPRINT_BYTES].hex()


def have_same_bytes(first_path: Path, second_path: Path) -> bool:
    filecmp.clear_cache()  # it would reuse an earlier result for files of the same size and modification time
    return filecmp.cmp(first_path, second_path, shallow=False)


def find_setting_difference(actual: Info, keywords: Mapping[str, Any]) -> str | None:
    """Return how the settings of a .mxv file differ from those that `mixvox.encode` would store for `keywords`."""
    settings = Settings(**keywords)
    header = build_header(settings, actual.sample_rate, actual.channels)
    header = header._replace(model_bytes=len(settings.embedded_model))
    expected = Info.from_header(header, actual.frames, actual.size, {})
    stored, requested = ({"codec": info.codec, **info.settings} for info in (actual, expected))
    # If no model was requested, any bundled model matches, because it was the default of some release.
    if keywords.get("model") or (actual.model and not find_bundled_model(actual.codec, actual.model)):
        for values, info in ((stored, actual), (requested, expected)):
            values |= {"model": info.model, "embed_model": bool(info.embedded_bytes)}
    # Version 1 of the format stores no quality or bit rate, and a block length only if there are several blocks.
    if "block_seconds" not in stored:
        del requested["block_seconds"]
    if not stored.keys() & {"quality", "bitrate"} and keywords.get("quality") is None:
        requested.pop("quality", None)
    if COHERENCE_OPTION not in stored and COHERENCE_OPTION not in keywords:  # it was not the default of every release
        requested.pop(COHERENCE_OPTION, None)

    if not (names := [name for name in stored | requested if stored.get(name) != requested.get(name)]):
        return None
    stored_text, requested_text = (
        ", ".join(f"{name}={values[name]}" for name in names if name in values) for values in (stored, requested)
    )
    return f"it was made with {stored_text or 'other settings'}, not {requested_text or 'the defaults'}"


def find_fingerprint_difference(actual: Info, expected: str) -> str | None:
    """Return a difference if a .mxv file stores a fingerprint other than `expected`."""
    if actual.fingerprint in (None, expected):
        return None
    return f"it was encoded from other input: its fingerprint is {actual.fingerprint}, not {expected}"


def find_source_difference(actual: SourceInfo | None, expected: SourceInfo | None) -> str | None:
    """Return a difference if two .mxv files describe their source files differently."""
    return None if actual == expected else "it stores another name, format or track number for its source"


def find_name_difference(actual: Info, original: Path) -> str | None:
    """Return a difference if a .mxv file stores a source name that is not the name of `original`."""
    if actual.source_name in (None, original.name):
        return None
    return f"it stores the name {actual.source_name}, which --format original would write in place of {original.name}"


def find_tag_difference(actual: Mapping[str, str], expected: Mapping[str, str]) -> str | None:
    """Return how two sets of tags differ. The description omits the tags' values, which may be private."""
    changed_names = {name for name in actual.keys() & expected.keys() if actual[name] != expected[name]}
    for names, template in (
        (actual.keys() - expected.keys(), "it has the tags {}, which were not requested"),
        (expected.keys() - actual.keys(), "it lacks the tags {}"),
        (changed_names, "its tags {} differ"),
    ):
        if names:
            return template.format(", ".join(sorted(names)[:MAX_TAGS_IN_MESSAGE]))
    return None


def measure_distortion(
    reader: AudioReader,
    decoder: Decoder,
    frame_range: range,
    tolerance: Tolerance | None = None,
    max_padding_frames: int = 0,
) -> DistortionScore:
    """Return the distortion between the audio file of `reader` and `frame_range` of the .mxv file of `decoder`.

    The audio file may be longer by up to `max_padding_frames`. The default `tolerance` is that of the .mxv file,
    which for the lossless codec is equality.
    """
    if tolerance is None and decoder.info.codec == LOSSLESS_NAME:
        return reader.call_with_restart(lambda: _compare_exact_samples(reader, decoder, frame_range))

    def read_unpadded_chunks() -> Iterator[Float32]:
        for chunk in reader:
            excess_frames = reader.frames_read - len(frame_range)
            yield chunk[: max(len(chunk) - excess_frames, 0)] if 0 < excess_frames <= max_padding_frames else chunk

    def compare_streams() -> DistortionScore:
        reference = AudioStream(reader.sample_rate, reader.channels, read_unpadded_chunks())
        decoded = AudioStream(decoder.sample_rate, decoder.channel_count, decoder.decode_chunks(frame_range))
        return compare_audio(reference, decoded, tolerance or Tolerance.from_info(decoder.info))

    if reader.sample_rate < decoder.sample_rate or reader.channels < decoder.channel_count:
        reader.scan_format()  # a later part of the file may have the higher sample rate or channel count
    return reader.call_with_restart(compare_streams)


def measure_transcoding_distortion(original: Decoder, transcoded: Decoder) -> DistortionScore:
    """Return the distortion between two .mxv files, with the tolerance of `transcoded`."""
    is_exact = transcoded.info.codec == LOSSLESS_NAME
    decode = Decoder.decode_native_chunks if is_exact else Decoder.decode_chunks
    reference, decoded = (
        AudioStream(decoder.sample_rate, decoder.channel_count, decode(decoder, range(decoder.frame_count)))
        for decoder in (original, transcoded)
    )
    if is_exact:
        return compare_exactly(reference, decoded)
    return compare_audio(reference, decoded, Tolerance.from_info(transcoded.info))


def _compare_exact_samples(reader: AudioReader, decoder: Decoder, frame_range: range) -> DistortionScore:
    reference = AudioStream(reader.sample_rate, reader.channels, reader.read_chunks(is_exact=True))
    decoded = AudioStream(decoder.sample_rate, decoder.channel_count, decoder.decode_native_chunks(frame_range))
    return compare_exactly(reference, decoded)


def find_decoded_difference(file_decoder: FileDecoder, output: Path) -> str | None:
    """Return how the audio file `output` differs from the file that `file_decoder` would write."""
    from mixvox.audio.reader import open_audio

    decoder, is_restoration = file_decoder.decoder, file_decoder.output_format == ORIGINAL_FORMAT
    raw_format = None
    if is_restoration and decoder.source and decoder.source.container == "raw":
        raw_format = RawFormat.from_codec(decoder.source.codec, decoder.sample_rate, decoder.channel_count)
    with open_temporary_file() as probe:
        file_decoder.write_probe(probe)
        with open_audio(probe, raw_format=raw_format) as expected, open_audio(output, raw_format=raw_format) as actual:
            if (actual_format := _describe_format(actual)) != (expected_format := _describe_format(expected)):
                return f"it holds {actual_format}, not {expected_format}"
            if difference := find_tag_difference(actual.tags, expected.tags):
                return difference
            if _extract_structure(actual, is_restoration) != _extract_structure(expected, is_restoration):
                return "it has other tracks or metadata"
            if file_decoder.is_exact_in(actual.sample_format):
                return measure_distortion(actual, decoder, file_decoder.frame_range).difference
            return _find_audio_difference(actual, decoder, file_decoder.frame_range)


def _describe_format(reader: AudioReader) -> str:
    return f"{reader.sample_format or reader.codec} in {reader.first_file.format}"


def _extract_structure(reader: AudioReader, is_restoration: bool) -> object:
    """Return the track count, the chapters' tags and the metadata of an output, for comparison with another's."""
    from mixvox.audio.foreign_metadata import extract_comparable_metadata

    sections = extract_comparable_metadata(reader)
    # In a file that is not a restored original, all other sections only repeat the tags and the chapters.
    metadata = sections if is_restoration else sections.get("mp4_movie_boxes")
    return reader.track_count, [chapter.tags for chapter in reader.chapters], metadata


def _find_audio_difference(reader: AudioReader, decoder: Decoder, frame_range: range) -> str | None:
    """Return how the audio of a decoded output differs from `frame_range`, beyond what its own format loses."""
    sample_rate, tolerance = decoder.sample_rate, Tolerance.from_info(decoder.info)
    tolerance = tolerance._replace(bandwidth_hz=min(tolerance.bandwidth_hz, sample_rate / 2))
    if reader.sample_format in LOSSY_SAMPLE_FORMATS:  # their relative error is largest at low levels
        tolerance = tolerance._replace(
            dynamic_range_db=REDUCED_DYNAMIC_RANGE_DB, limit_scale=1, noise_power=LOSSY_NOISE_POWER
        )
    if reader.codec == "opus":
        decoder.set_sample_rate(OPUS_SAMPLE_RATE)
        start, stop = (index * OPUS_SAMPLE_RATE // sample_rate for index in (frame_range.start, frame_range.stop))
        frame_range = range(start, stop)[:-OPUS_ROUNDING_FRAMES]
    max_padding_frames = 0 if reader.sample_format else MAX_PADDING_FRAMES
    return measure_distortion(reader, decoder, frame_range, tolerance, max_padding_frames).difference
