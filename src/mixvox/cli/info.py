"""`mixvox info`: describes .mxv files from their headers."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

import mixvox
from mixvox.cli.console import escape_unprintable, format_file_info, format_size, print_message
from mixvox.cli.options import INPUT_PATH
from mixvox.cli.paths import get_source_file
from mixvox.corpus import file_discovery
from mixvox.errors import MixvoxError, format_error


@click.command()
@click.argument("paths", nargs=-1, required=True, type=INPUT_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
def command(paths: tuple[Path, ...], as_json: bool) -> None:
    """Describe .mxv files, and all those under directories, without reading their audio."""
    has_failed, file_paths = False, []
    for path in paths:
        if not (mxv_paths := sorted(file_discovery.find_mxv_files([path]))):
            raise file_discovery.create_no_files_error(path, ".mxv")
        file_paths += mxv_paths
    for path in file_paths:
        try:
            if path not in paths:  # A pipe is read only if the user named it.
                file_discovery.check_regular_file(path)
            info = mixvox.info(get_source_file(path))
        except (MixvoxError, OSError) as error:
            print_message(f"mixvox: {format_error(error)}")
            is_link_to_ancestor = isinstance(error, file_discovery.NotAFileError) and path.is_dir()
            has_failed |= not is_link_to_ancestor
            continue
        if as_json:
            # The keys are documented output, and so are the field names of `Info`.
            fields = {"path": str(path), **asdict(info), "duration": info.duration, "bitrate": info.bitrate}
            click.echo(json.dumps(fields))
        else:
            click.echo(escape_unprintable("; ".join([f"{path}: {format_file_info(info)}", *_format_details(info)])))
    sys.exit(int(has_failed))


def _format_details(info: mixvox.Info) -> Iterator[str]:
    """Yield a phrase for each optional field that the file has."""
    if info.settings:
        values = (f"{value:.12g}" if isinstance(value, float) else value for value in info.settings.values())
        yield "made with " + ", ".join(f"{name}={value}" for name, value in zip(info.settings, values, strict=True))
    if info.channel_layout:
        yield f"layout {info.channel_layout}"
    if info.fingerprint:
        yield f"fingerprint {info.fingerprint}"
    if info.source_name or info.sample_format:
        yield "from " + ", ".join(filter(None, (info.source_name, info.sample_format)))
    if info.metadata_bytes:
        yield f"metadata {format_size(info.metadata_bytes)}"
    if info.tags:
        yield "tags " + ", ".join(f"{name}={value!r}" for name, value in info.tags.items())
