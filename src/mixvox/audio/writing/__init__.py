"""Writing audio files of other formats.

tracks   encoding samples, either as PCM bytes or through FFmpeg into a container
export   a file in an output format that the user chose
restore  a file in the format of the source that was encoded, with that source's metadata
"""
