"""Encoding, decoding and verification of single files and of directory trees.

A directory job starts in `api`. `task_planning` creates a `Task` for each directory entry, `batch` or `cluster`
distributes the tasks to workers, and `directory_jobs` or `verification` processes each task and returns an `Outcome`.
`encoding`, `decoding` and `integrity` process one file, and the commands also call them directly.
"""
