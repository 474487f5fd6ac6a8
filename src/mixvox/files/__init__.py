"""Byte I/O on paths, pipes and file objects.

streams      opening inputs, and tests on paths and streams
live_input   a pipe from a recorder, which a signal ends cleanly
output       opening outputs; every file that mixvox writes goes through this module or `atomic_file`
atomic_file  an output that appears under its final name only when it is complete
permissions  an output's permissions, derived from those of its sources
"""
