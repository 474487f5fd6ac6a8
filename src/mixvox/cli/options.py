"""The options and parameter types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from mixvox.audio.raw_formats import RAW_CODECS
from mixvox.errors import MixvoxError
from mixvox.files.streams import is_url

type CommandFunction = Callable[..., None]


class LocalPath(click.Path):
    """A path parameter that rejects URLs, which would otherwise be reported as missing files."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_url(value):
            raise MixvoxError(f"{value} is a URL, which mixvox never opens; copy the file, or pipe it through '-'")
        return super().convert(value, param, ctx)


INPUT_PATH = LocalPath(path_type=Path, allow_dash=True, readable=False)
OUTPUT_PATH = LocalPath(allow_dash=True, readable=False)  # It yields a str, since a Path would drop a trailing slash.
POSITIVE_INTEGER = click.IntRange(1)

add_model_option = click.option(
    "--model", type=LocalPath(dir_okay=False, resolve_path=True), help="Your own model file, from `mixvox train`."
)
add_force_option = click.option("-f", "--force", is_flag=True, help="Replace existing output.")


def add_input_options(command: CommandFunction) -> CommandFunction:
    """Add the options for reading audio in other formats. `pop_input_options` collects their values."""
    return _add_options(
        command,
        click.option("--no-tags", is_flag=True, help="Omit the input's own tags, metadata and name."),
        click.option("--extract-audio", is_flag=True, help="Encode the audio of a video instead of copying the file."),
        click.option("--only-audio", is_flag=True, help="Omit a directory's other files. Implies --extract-audio."),
        click.option("--track", type=POSITIVE_INTEGER, metavar="N", help="Read only this audio track.  [default: all]"),
        click.option(
            "--raw-coding",
            type=click.Choice(list(RAW_CODECS)),
            metavar="NAME",
            help=f"The codec or sample format of raw input, which has no header: {', '.join(RAW_CODECS)}.",
        ),
        click.option("--raw-rate", type=POSITIVE_INTEGER, metavar="HZ", help="The sample rate of raw input."),
        click.option(
            "--raw-channels", type=POSITIVE_INTEGER, metavar="N", help="The channel count of raw input.  [default: 1]"
        ),
    )


def pop_input_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `add_input_options` from `arguments`, and return them as keywords for `mixvox.corpus`."""
    names = "no_tags", "extract_audio", "only_audio", "track", "raw_coding", "raw_rate", "raw_channels"
    return {name: arguments.pop(name) for name in names}


class ExecutionOptions(NamedTuple):
    """Where a job runs and how much it prints. None of these changes its output files."""

    jobs: int | None  # the number of cores; None means all
    scheduler: str | None  # the address of a Dask scheduler
    quiet: bool


def add_execution_options(command: CommandFunction) -> CommandFunction:
    """Add the options in `ExecutionOptions`. `pop_execution_options` collects their values."""
    return _add_options(
        command,
        click.option("-j", "--jobs", type=POSITIVE_INTEGER, metavar="N", help="Cores to use.  [default: all]"),
        click.option("--scheduler", metavar="ADDRESS", help="Process a directory on this Dask cluster."),
        click.option("--quiet", is_flag=True, help="Print only warnings, errors and the count of omitted files."),
    )


def pop_execution_options(arguments: dict[str, Any]) -> ExecutionOptions:
    return ExecutionOptions(arguments.pop("jobs"), arguments.pop("scheduler"), arguments.pop("quiet"))


def _add_options(command: CommandFunction, *options: Callable[[CommandFunction], CommandFunction]) -> CommandFunction:
    """Apply the decorators `options` so that --help lists them in the given order."""
    for add_option in reversed(options):
        command = add_option(command)
    return command
