"""Extraction of everything in an audio file except its audio, as bytes, so that unknown metadata is preserved too.

The bytes are divided into named sections. The names are stored in .mxv files, and docs/format.md lists them.
"""

import json
import re
from contextlib import suppress

from mixvox.audio import channel_layouts
from mixvox.audio.chapters import pack_chapters
from mixvox.audio.containers import flac, matroska, mp4, mpeg_audio, ogg, pcm_file, transport_stream
from mixvox.audio.containers.base import Sections, UnstorableError, check_metadata_size, read_range, wrap_bytes
from mixvox.audio.reader import AudioReader
from mixvox.audio.reading import headers
from mixvox.audio.reading.concatenated_file import ConcatenatedFile

_MPEG_AUDIO_FORMATS = "mp3", "aac"
_WRITABLE_FLAC_BIT_DEPTHS = 16, 24, 32
_INEXACT_PCM_CODEC = re.compile("pcm_([su]64|f16|f24)")  # 64-bit integers, and floats that FFmpeg rescales
_SECTION_DESCRIPTIONS = {  # keyed by a prefix of the section's name
    "leading": "the ID3 tag",
    "trailing": "the tags after the audio",
    "chapters": "the chapters",
    "flac": "FLAC's comments, pictures and other blocks",
    "ogg": "Ogg's comments",
    "mp4": "MP4's tags, cover and brand",
    "matroska": "Matroska's tags, attachments and track names",
    "program": "the programme's name",
}


def extract_metadata(reader: AudioReader, is_lossless: bool = False) -> Sections:
    """Return the input's non-empty sections, or raise `UnstorableError`. Call this before reading any audio.

    If `is_lossless`, the sections of a PCM file are *verbatim*: with its exact samples, they are all of its bytes.
    """
    if reader.other_streams:
        raise UnstorableError(reader.other_streams[0])
    first_file = reader.first_file
    if (size := first_file.end_offset) is None:
        return _extract_piped_header(first_file)
    is_verbatim = is_lossless and bool(first_file.pcm_frame_size and (first_file.is_raw or first_file.pcm_header))
    if first_file.is_raw:
        return _drop_empty_sections(_extract_gap(first_file, 0, size, size)) if is_verbatim else {}
    if is_lossless and reader.has_later_files:
        raise UnstorableError("concatenated files, whose boundaries a .mxv file does not store")
    if is_lossless and reader.sample_format and not _can_restore_samples(first_file):
        raise UnstorableError("a sample format that mixvox cannot restore exactly")

    sections, trailing = _extract_file_metadata(first_file, is_verbatim)
    for file in reader.open_later_files():
        if file.end_offset is None:
            return _extract_piped_header(first_file)
        later_sections, later_trailing = _extract_file_metadata(file)
        if "header" in sections or later_sections not in ({}, sections):
            raise UnstorableError("concatenated files that have their own metadata")
        trailing += later_trailing
        check_metadata_size(len(trailing))
    leading = read_range(first_file.read_at, -first_file.start_offset, 0)
    chapters = pack_chapters(reader.chapters)
    sections |= _drop_empty_sections({"leading": leading, "trailing": trailing, "chapters": chapters})
    check_metadata_size(sum(map(len, sections.values())))
    return sections


def _extract_piped_header(file: ConcatenatedFile) -> Sections:
    """Return the sections before the samples of `file`, the first in a pipe whose end has not arrived yet."""
    if not (header := file.pcm_header):
        return {}
    sections, _ = pcm_file.extract_metadata(wrap_bytes(file.head), header, header.data_offset, size=0)
    return _drop_empty_sections(sections)


def _extract_file_metadata(file: ConcatenatedFile, is_verbatim: bool = False) -> tuple[Sections, bytes]:
    """Return the sections that belong to the container of `file`, and the bytes between it and the next file."""
    assert file.end_offset is not None
    read, audio_stop = file.read_at, file.end_offset - file.start_offset
    size_with_tags = audio_stop + file.count_tag_bytes()
    sections: Sections = {}
    leading_junk = b""
    if file.pcm_header:
        samples_stop = file.find_samples_stop() - file.start_offset
        sections, audio_stop = pcm_file.extract_metadata(
            read, file.pcm_header, samples_stop, size_with_tags, is_verbatim
        )
        if is_verbatim:
            trailer_start = audio_stop - len(sections["trailer"])
            sections |= _extract_gap(file, file.pcm_header.data_offset, samples_stop, trailer_start)
        if sections:
            sections |= {"channel_order": _pack_channel_order(file), "low_aligned": b"\1" if file.left_shift else b""}
    elif file.format == "flac":
        sections, audio_stop = flac.extract_metadata(read), flac.find_audio_stop(read, audio_stop)
    elif file.format == "ogg":
        sections, audio_stop = ogg.extract_metadata(read, file.track_count), ogg.find_audio_stop(read, audio_stop)
    elif file.format == "mov":
        sections = mp4.extract_metadata(read, audio_stop)
    elif file.format == "matroska":
        sections = matroska.extract_metadata(read, audio_stop)
    elif file.format == "mpegts":
        sections = _extract_program(file, audio_stop)
    elif file.format in _MPEG_AUDIO_FORMATS:
        # Bytes before the first frame move to the end, or they would hide the restored file's Xing header from players.
        frame_range = mpeg_audio.find_frame_range(read, audio_stop)
        audio_stop, leading_junk = frame_range.stop, read(0, frame_range.start).strip(b"\0")
    elif file.format != "amr":
        raise UnstorableError("metadata in a container that mixvox cannot restore")
    trailing = leading_junk + read_range(read, audio_stop, size_with_tags)
    return _drop_empty_sections(sections), trailing if is_verbatim or trailing.strip(b"\0") else b""


def _extract_gap(file: ConcatenatedFile, samples_start: int, samples_stop: int, trailer_start: int) -> Sections:
    """Return the frame count of a PCM file, and the partial frame and the padding that may follow its last frame."""
    frame_count, excess_bytes = divmod(max(samples_stop - samples_start, 0), file.pcm_frame_size)
    return {"frames": b"%d" % frame_count, "gap": read_range(file.read_at, samples_stop - excess_bytes, trailer_start)}


def _can_restore_samples(file: ConcatenatedFile) -> bool:
    """Return whether a file in a lossless coding can be written again with its own sample format and coding."""
    if file.format == "flac":
        return file.decoder.bits_per_raw_sample in _WRITABLE_FLAC_BIT_DEPTHS
    if not file.pcm_header:
        return True
    if not file.pcm_frame_size or _INEXACT_PCM_CODEC.match(file.decoder.name):  # such as Shorten in SPHERE
        return False
    samples_stop = file.find_samples_stop() - file.start_offset
    return not file.left_shift or headers.is_sign_extended(file.pcm_header, file.read_at, samples_stop)


def _extract_program(file: ConcatenatedFile, size: int) -> Sections:
    """Return the metadata of a transport stream's only programme, or raise `UnstorableError`."""
    programs = file.container.programs
    if len(programs) > 1:
        raise UnstorableError("several programmes")
    expected_ids = {stream.id for stream in file.container.streams} | {program.pmt_pid for program in programs}
    transport_stream.check_packet_ids(file.read_at, size, expected_ids)
    return {"program": json.dumps(programs[0].metadata).encode()} if programs and programs[0].metadata else {}


def _pack_channel_order(file: ConcatenatedFile) -> bytes:
    """Return the index in `file` of each stored channel, or no bytes if `file` uses WAV's order, as .mxv files do."""
    layout = file.decoder.layout
    if not (layout_name := channel_layouts.get_layout_name(layout)):
        return b""
    stored_layout = channel_layouts.resolve_layout(layout.nb_channels, layout_name)
    order = channel_layouts.compute_channel_map(layout, stored_layout)
    return b"" if order == list(range(len(order))) else bytes(index or 0 for index in order)


def _drop_empty_sections(sections: Sections) -> Sections:
    return {name: data for name, data in sections.items() if data}


def extract_comparable_metadata(reader: AudioReader) -> Sections:
    """Return the input's sections without the fields that depend on the audio's length, or none if unstorable."""
    with suppress(UnstorableError):
        sections = extract_metadata(reader)
        if (header := reader.first_file.pcm_header) and "header" in sections:
            if header.chunk_format:
                sections |= {"header": b"".join(pcm_file.select_foreign_chunks(sections)), "trailer": b""}
            else:
                sections["header"] = header.patch_fields(sections["header"], data_size=0, frame_count=0).rstrip()
        return {name: data for name, data in sections.items() if name != "chapters"}
    return {}


def find_metadata_difference(actual: Sections, expected: Sections) -> str | None:
    """Return a message if `actual`, a .mxv file's metadata, differs from `expected`, its original's; else None."""
    if missing_names := [name for name in expected if name not in actual]:
        descriptions = dict.fromkeys(_describe_section(name, expected) for name in missing_names)
        return f"it lacks its original's metadata ({', '.join(descriptions)})"
    if extra_names := actual.keys() - expected.keys():
        return f"it has metadata sections that were not requested ({', '.join(sorted(extra_names))})"
    if changed_names := [name for name in expected if actual[name] != expected[name]]:
        return f"its metadata differs from its original's (sections: {', '.join(changed_names)})"
    return None


def _describe_section(name: str, sections: Sections) -> str:
    if name in ("header", "trailer") and (chunk_names := pcm_file.list_foreign_chunk_names(sections)):
        return f"the chunks {' and '.join(chunk_names)}"
    return next((text for prefix, text in _SECTION_DESCRIPTIONS.items() if name.startswith(prefix)), "the header")
