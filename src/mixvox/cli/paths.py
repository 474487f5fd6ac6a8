"""Resolves a command's input and output arguments to files, and checks that the output may be written."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mixvox.audio.raw_formats import UNAMBIGUOUS_RAW_SUFFIXES
from mixvox.audio.suffixes import AUDIO_SUFFIXES, MXV_SUFFIXES
from mixvox.cli.console import print_warnings
from mixvox.corpus.output_names import get_track_path
from mixvox.corpus.overwrite_checks import check_not_overwriting, check_output_absent
from mixvox.corpus.task import ABANDONED_WARNING
from mixvox.errors import MixvoxError
from mixvox.files.atomic_file import find_abandoned_files
from mixvox.files.output import create_directory
from mixvox.files.streams import is_directory_path

if TYPE_CHECKING:
    from mixvox.corpus.classification import File

_STDIN_PATH = Path("-")
_KNOWN_SUFFIXES = AUDIO_SUFFIXES | UNAMBIGUOUS_RAW_SUFFIXES | MXV_SUFFIXES
# This bounds the search for abandoned temporary files. A script may fill a directory with millions of outputs by
# running one command for each, and a full listing in each command would take quadratic time.
_MAX_LISTED_ENTRIES = 10_000


def get_source_file(source: Path) -> File:
    """Return standard input if `source` is "-", and otherwise `source`."""
    return sys.stdin.buffer if source == _STDIN_PATH else source


def prepare_destination(
    source: Path,
    output: str | None,
    suffix: str,
    force: bool,
    model_path: str | None,
    track_index: int = 0,
    file_name: str | None = None,
) -> File:
    """Return the path or stream for the output of the file `source`, after checking that it may be written.

    `output` is the value of -o, and `suffix` is that of the output format. If `output` is a directory, it is created,
    and the file in it is named `file_name` or else after `source`, with the number of a non-zero `track_index` added.
    """
    if output == "-" or (output is None and source == _STDIN_PATH):
        if sys.stdout.isatty():
            raise MixvoxError("standard output is a terminal; redirect it, or name an output file with -o")
        # A buffered stream would report a failed write a second time, when it is flushed at exit.
        return getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    is_output_directory = output is None or is_directory_path(output)
    path = source.parent if output is None else Path(output)
    if is_output_directory:
        path = get_track_path(path / (file_name or source.stem + suffix), track_index)
    elif suffix and path.suffix.lower() in _KNOWN_SUFFIXES - {suffix}:
        raise click.UsageError(f"output {path} would be a {suffix} file under another format's name")
    source_stat = os.fstat(sys.stdin.fileno()) if source == _STDIN_PATH else source.stat()
    if path.is_file() and os.path.samestat(source_stat, path.stat()):
        raise MixvoxError(f"output {path} is the input; name another file with -o")
    check_not_overwriting(path, "the model", model_path)
    check_output_absent(path, force)
    if is_output_directory:
        create_directory(path.parent, source.parent)
    for abandoned_file in find_abandoned_files(path.parent, _MAX_LISTED_ENTRIES):
        print_warnings(abandoned_file, [ABANDONED_WARNING])
    return path


def get_output_directory(source_directory: Path, output: str | None) -> Path:
    """Return the value of -o for a job on `source_directory`, after checking that it can be a directory."""
    if output is None or output == "-" or Path(output).is_file():
        actual = "it is missing" if output is None else f"got {output}"
        raise MixvoxError(f"input {source_directory} is a directory, so -o must name a directory: {actual}")
    return Path(output)
