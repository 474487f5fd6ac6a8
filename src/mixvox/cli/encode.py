"""`mixvox encode`: compresses an audio file, a live recording or a directory."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from mixvox.cli import process
from mixvox.cli.console import enable_compilation_notice, format_file_info, print_message
from mixvox.cli.jobs import run_directory_job, run_file_job
from mixvox.cli.options import (
    INPUT_PATH,
    OUTPUT_PATH,
    add_execution_options,
    add_force_option,
    add_input_options,
    add_model_option,
    pop_execution_options,
    pop_input_options,
)
from mixvox.cli.paths import get_output_directory, get_source_file, prepare_destination
from mixvox.codecs import registry


def _parse_assignments(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text[1:]:
            raise click.BadParameter(f"expected NAME=VALUE, got '{text}'")
    return dict(text.split("=", 1) for text in texts)


_add_assignment_option = partial(click.option, multiple=True, callback=_parse_assignments, metavar="NAME=VALUE")
_CODEC_NAME = click.Choice(registry.list_codec_names())


@click.command()
@click.argument("source", metavar="IN", type=INPUT_PATH)
@click.option("-o", "--output", type=OUTPUT_PATH, help="The .mxv file, or a directory.  [default: beside IN]")
@click.option("-q", "--quality", type=float, help="Constant quality, from 0 to 10.")
@click.option("-b", "--bitrate", type=float, metavar="KBPS", help="The file's total bit rate, instead of a quality.")
@click.option("-c", "--codec", type=_CODEC_NAME, help=f"[default: {registry.DEFAULT_NAME}]")
@_add_assignment_option("--option", "codec_options", help="Set one of the codec's own options.")
@_add_assignment_option("--tag", "tags", help="Add a tag.")
@add_input_options
@add_model_option
@click.option("--embed-model/--no-embed-model", default=True, help="Store your own model in the file.  [default: yes]")
@click.option("--block-seconds", type=int, default=10, show_default=True, help="Shorter blocks limit corruption.")
@add_force_option
@add_execution_options
def command(
    source: Path, output: str | None, codec_options: dict[str, Any], tags: dict[str, str], force: bool, **arguments: Any
) -> None:
    """Compress the audio file IN, or every one under the directory IN. "-" is standard input or output.

    A .mxv file is transcoded if --quality, --bitrate, --codec or --model is given.
    """
    process.limit_blas_threads()
    process.defer_garbage_collection(source)
    live_input = None if source.is_dir() else process.open_live_input(source)
    from mixvox.container.settings import Settings
    from mixvox.corpus.classification import build_input_options
    from mixvox.corpus.encoding import EncodeOptions, encode_file
    from mixvox.corpus.input_file import detect_mxv_input

    # After these are removed, `arguments` holds only the keywords of `Settings`.
    execution, input_keywords = pop_execution_options(arguments), pop_input_options(arguments)
    input_options = build_input_options(**input_keywords)
    if not source.is_dir():
        destination = prepare_destination(
            source, output, ".mxv", force, arguments["model"], input_options.first_track_index
        )
    enable_compilation_notice(execution.quiet)
    settings = Settings(**arguments)
    settings.check_bitrate()
    settings.check_options(codec_options)

    if source.is_dir():
        from mixvox.corpus.api import encode_directory

        keywords = {"force": force, "tags": tags, **input_keywords, **arguments, **codec_options}
        directory_job = partial(encode_directory, source, get_output_directory(source, output), **keywords)
        run_directory_job("Encoding", directory_job, execution, lists_copy_reasons=True)
        return

    options = EncodeOptions(input_options, tags, force, arguments | codec_options)
    source_file, is_mxv_input = detect_mxv_input(live_input or get_source_file(source))
    file_job = partial(encode_file, options=options)
    if is_mxv_input:
        from mixvox.corpus.transcoding import transcode_file

        file_job = partial(transcode_file, options=options)
    outcome = run_file_job("Encoding", file_job, [source_file, destination], execution)
    if outcome.error:  # A live recording ended early, and what had arrived was saved.
        print_message(f"mixvox: {outcome.error}")
        process.exit_after_recording()
    if not execution.quiet:
        for file_name, info in outcome.coded.items():
            print_message(f"{file_name}: {format_file_info(info)}")
