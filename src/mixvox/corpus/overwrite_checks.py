"""Checks that a command's output path does not overwrite a file that must be kept."""

import os
from pathlib import Path

from mixvox.errors import MixvoxError


def check_not_overwriting(output: Path, role: str, *files: str | os.PathLike[str] | None) -> None:
    """Raise `MixvoxError` if `output` is the same file as one of `files`, which need not exist yet.

    `role` describes `files` in the message, for example "the model". Entries of `files` that are None are ignored.
    """
    for file in filter(None, files):
        both_exist = output.exists() and Path(file).exists()
        if output.samefile(file) if both_exist else os.path.realpath(output) == os.path.realpath(file):
            raise MixvoxError(f"{output} is {role}; name another output")


def check_output_absent(output: Path, force: bool) -> None:
    """Raise `MixvoxError` if `output` is an existing regular file and `force` is false."""
    if output.is_file() and not force:
        raise MixvoxError(f"{output} exists; add --force to replace it")
