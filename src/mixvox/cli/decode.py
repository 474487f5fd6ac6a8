"""`mixvox decode`: converts a .mxv file, or a directory of them, to another audio format."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from mixvox.audio.output_formats import ORIGINAL_FORMAT, OUTPUT_FORMATS
from mixvox.cli import process
from mixvox.cli.console import enable_compilation_notice, format_file_info, print_message
from mixvox.cli.jobs import run_directory_job, run_file_job
from mixvox.cli.options import (
    INPUT_PATH,
    OUTPUT_PATH,
    add_execution_options,
    add_force_option,
    add_model_option,
    pop_execution_options,
)
from mixvox.cli.paths import get_output_directory, get_source_file, prepare_destination
from mixvox.errors import MixvoxError
from mixvox.files.streams import get_file_name, is_directory_path

_FORMAT_HELP = (
    "ulaw and alaw are WAV files, and original is the file that was encoded.  [default: by the output's suffix, or wav]"
)


def _parse_time(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Return the seconds in `text`, which has the form [[H:]M:]S."""
    if text is None:
        return None
    try:
        fields = [float(field) for field in reversed(text.split(":"))]
    except ValueError:
        fields = []
    if not 1 <= len(fields) <= 3 or not all(0 <= field < math.inf for field in fields):
        raise click.BadParameter(f"expected a time such as 90.5 or 1:30.5, got '{text}'")
    return math.fsum(field * 60**index for index, field in enumerate(fields))


def _infer_output_format(source: Path, output: str | None) -> str:
    """Return the format that has the output file's suffix, or "wav" if there is none."""
    suffix = "" if output is None or source.is_dir() or is_directory_path(output) else Path(output).suffix.lower()
    return next((name for name in OUTPUT_FORMATS if OUTPUT_FORMATS[name].suffix == suffix), "wav")


@click.command()
@click.argument("source", metavar="IN", type=INPUT_PATH)
@click.option("-o", "--output", type=OUTPUT_PATH, help="The audio file, or a directory.  [default: beside IN]")
@click.option("--format", "output_format", type=click.Choice([*OUTPUT_FORMATS, ORIGINAL_FORMAT]), help=_FORMAT_HELP)
@click.option("--rate", type=int, metavar="HZ", help="Resample.  [default: the file's own, or 8000 for ulaw and alaw]")
@click.option("--bits", type=click.Choice([16, 24, 32]), help="32 is floating point.  [default: the source's, or 16]")
@click.option("--start", callback=_parse_time, default="0", metavar="TIME", help="In seconds, or as [H:]M:S.")
@click.option("--stop", callback=_parse_time, metavar="TIME", help="[default: the end]")
@click.option("--salvage", is_flag=True, help="Replace corrupt blocks with silence, and decode all others.")
@click.option("--no-tags", is_flag=True, help="Omit the tags and all other metadata.")
@click.option("--only-audio", is_flag=True, help="Omit a directory's other files.")
@add_model_option
@add_force_option
@add_execution_options
def command(
    source: Path, output: str | None, output_format: str | None, only_audio: bool, no_tags: bool, **arguments: Any
) -> None:
    """Decode the .mxv file IN, or every one under the directory IN. "-" is standard input or output."""
    process.limit_blas_threads()
    process.defer_garbage_collection(source)
    from mixvox.container.settings import parse_sample_rate
    from mixvox.corpus.decoding import DecodeOptions, decode_file

    execution = pop_execution_options(arguments)
    output_format = output_format or _infer_output_format(source, output)
    if arguments["rate"] is not None:
        parse_sample_rate(arguments["rate"])  # An invalid rate has exit status 1, unlike the usage errors below.
    try:
        options = DecodeOptions(output_format, keep_tags=not no_tags, **arguments)
    except MixvoxError as error:
        raise click.UsageError(str(error)) from error
    enable_compilation_notice(execution.quiet)

    if source.is_dir():
        from mixvox.corpus.api import decode_directory

        keywords = {"format": output_format, "only_audio": only_audio, "no_tags": no_tags, **arguments}
        directory_job = partial(decode_directory, source, get_output_directory(source, output), **keywords)
        run_directory_job("Decoding", directory_job, execution)
        return

    file_name, suffix = None, "" if output_format == ORIGINAL_FORMAT else OUTPUT_FORMATS[output_format].suffix
    additional_tracks: tuple[Path, ...] = ()
    if output_format == ORIGINAL_FORMAT and source.is_file():
        from mixvox.corpus.restoration import plan_restoration

        file_name, _, additional_tracks = plan_restoration(source, options)
        suffix = Path(file_name).suffix.lower()
    destination = prepare_destination(source, output, suffix, options.force, arguments["model"], file_name=file_name)
    file_job = partial(decode_file, options=options, additional_tracks=additional_tracks)
    outcome = run_file_job("Decoding", file_job, [get_source_file(source), destination], execution)
    if not execution.quiet:
        print_message(f"{get_file_name(destination)}: decoded from {format_file_info(*outcome.coded.values())}")
