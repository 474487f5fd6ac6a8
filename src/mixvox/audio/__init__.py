"""Conversion between mixvox's float32 samples and what users supply: files of other formats, and NumPy arrays.

`reader` is the entry point for reading a file, and `writing` for writing one. Both use FFmpeg, through PyAV.
`containers` parses what FFmpeg does not report, so that `foreign_metadata` can store a file's metadata as bytes.
In this package a frame count is a number of samples per channel, unless it says that the frames are a codec's.
"""
