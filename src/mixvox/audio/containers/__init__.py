"""Parsers for what FFmpeg does not report about other audio files: where the audio lies, and all the other bytes.

Nothing here decodes audio. The functions read one file through a `ReadAt`, and raise `MalformedError` if they cannot
parse it. A `size` parameter is that file's size in bytes.

    base              random access, limits and errors
    chunks            the chunk syntax of WAV, Wave64, AIFF and CAF
    pcm_header        what the headers of those formats, AU and SPHERE declare about the samples
    tag_count         the limit on the number of tags
    mpeg_audio        the extent of the frames in MP3 and AAC files
    transport_stream  the check for unlisted streams

`pcm_file`, `flac`, `ogg`, `mp4` and `matroska` each have `extract_metadata`, which returns a file's metadata as bytes,
and `restore_metadata`, which inserts those bytes into a newly encoded file.
"""
