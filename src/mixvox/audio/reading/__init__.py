"""The components of `AudioReader`.

FFmpeg is designed for playback, and silently skips what it cannot read. These modules account for every byte of an
input instead. An input is treated as one or more concatenated files, each of which may have tags before and after it.

    input_bytes        random access to the input, and a window on it that FFmpeg reads as a file
    signatures         the search for the offsets at which files and tags start
    headers            corrections for headers that FFmpeg misreads, and errors for those that it rejects
    demuxer            FFmpeg's demuxer on a window
    opening            the creation of a demuxer and a decoder for the file at an offset
    concatenated_file  one open file of the input: its extent, header and streams
    packet_reader      that file's packets, resynchronisation, and the check of the bytes after the last packet
    decoding           packets to samples, with silence for timestamp gaps and corrupt packets
    conversion         samples to the reader's sample rate and channel layout
"""
