"""The byte syntax of the .mxv container, as docs/format.md specifies it.

`structures` defines the parsed form of a file, `cursor` reads fields and verifies their CRCs, and `fields` codes the
fields that all versions share. `version1` and `version2` assemble those into headers, blocks, indexes and footers, and
`versions` detects which one a file uses. `chunks` and `provenance` are the optional parts of version 2.

Stored files depend on every module here except `range_reader`, which only supplies the bytes. None of them imports from
the rest of `mixvox.container`.
"""
