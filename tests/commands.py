"""Helpers that run the commands in the test's own process, on files in the working directory."""

import shlex
from pathlib import Path

from click.testing import CliRunner

from mixvox import cli


def create_file(path, data):
    """Write `data` to `path`, creating any missing parent directories."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def run_command(command_line, expected_status=0, jobs=1):
    """Run `mixvox COMMAND_LINE`, check its exit status and return its output. A true `jobs` is appended as -j."""
    arguments = shlex.split(f"{command_line} -j{jobs}" if jobs else command_line)
    result = CliRunner().invoke(cli.mixvox, arguments, catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def list_file_names(directory):
    """Return the set of all files under `directory`, as paths relative to it."""
    return {str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()}
