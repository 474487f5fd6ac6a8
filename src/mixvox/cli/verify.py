"""`mixvox verify`: checks .mxv files for corruption, or against the files that they were encoded from."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from mixvox.cli import process
from mixvox.cli.console import enable_compilation_notice, print_message
from mixvox.cli.jobs import run_directory_job, run_file_job
from mixvox.cli.options import (
    INPUT_PATH,
    LocalPath,
    add_execution_options,
    add_input_options,
    add_model_option,
    pop_execution_options,
    pop_input_options,
)
from mixvox.cli.paths import get_source_file
from mixvox.corpus.task import Outcome


@click.command()
@click.argument("paths", nargs=-1, required=True, type=INPUT_PATH)
@click.option(
    "--against",
    type=LocalPath(exists=True, path_type=Path, readable=False),
    metavar="ORIGINALS",
    help="Check that the coded files contain everything in this file or directory.",
)
@click.option("--quick", is_flag=True, help="Check only the checksums, without decoding.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each file.")
@add_input_options
@add_model_option
@add_execution_options
def command(
    paths: tuple[Path, ...], against: Path | None, quick: bool, as_json: bool, model: str | None, **arguments: Any
) -> None:
    """Check .mxv files, and all those under directories, for corruption. The exit status is 1 if any fails.

    With --against, check that each original has an intact .mxv file with the same audio and metadata, and that each
    other file has a copy. Pass the same input options as were passed to `encode`.
    """
    process.limit_blas_threads()
    execution, input_keywords = pop_execution_options(arguments), pop_input_options(arguments)
    if against and quick:
        raise click.UsageError("--against and --quick are mutually exclusive")
    if against and len(paths) > 1:
        raise click.UsageError(f"--against requires one coded file or directory, got {len(paths)}")
    if against and against.is_dir() and not paths[0].is_dir():
        raise click.UsageError(f"--against {against} is a directory, but {paths[0]} is not")
    if not quick:
        enable_compilation_notice(execution.quiet)

    if against or as_json or len(paths) > 1 or paths[0].is_dir():
        from mixvox.corpus.api import verify_directory

        directory_job = partial(verify_directory, paths, against, quick=quick, model=model, **input_keywords)
        run_directory_job("Verifying", directory_job, execution, on_outcome=_print_json_row if as_json else None)
        return

    from mixvox.corpus.integrity import verify_file

    run_file_job("Verifying", partial(verify_file, quick=quick, model=model), [get_source_file(paths[0])], execution)
    if not execution.quiet:
        print_message(f"{paths[0]}: no damage")


def _print_json_row(outcome: Outcome) -> None:
    """Print `outcome` as one JSON object. Its keys are documented output, and all of them are always present."""
    if outcome.status == "left_out":
        return
    row: dict[str, Any] = {
        "path": str(outcome.source),
        "ok": outcome.ok,
        "problem": outcome.error,
        "coded": list(outcome.coded),
    }
    row |= dict.fromkeys(("duration", "score", "seconds", "channel"))
    if outcome.ok or outcome.coded:
        row["duration"] = sum(info.duration for info in outcome.coded.values())
    if (distortion := outcome.worst_distortion) and math.isfinite(distortion.score):
        row |= {"score": round(distortion.score, 3), "seconds": distortion.seconds, "channel": distortion.channel + 1}
    click.echo(json.dumps(row))
