"""The .mxv container: a header, independently coded blocks of audio, and an index for seeking.

`writer` and `reader` hold the public functions. Writing goes through `settings` and `encoder`. Reading goes through
`decoder` and `layout`, which falls back on `recovery` for a corrupt file. The `syntax` package defines the bytes.
"""
