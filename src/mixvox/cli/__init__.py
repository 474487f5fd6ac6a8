"""The command line. Each command has its own module, which is imported only when that command runs."""

import glob
import os
import sys
from importlib import import_module
from typing import Any

import click

from mixvox.cli.console import print_interrupted, print_message
from mixvox.cli.process import configure_process
from mixvox.errors import MixvoxError, format_error

# Each command is the function `command` in the module of the same name. The summaries are here, so that
# `mixvox --help` imports none of those modules.
COMMAND_SUMMARIES = {
    "encode": "Compress an audio file, or a directory of them.",
    "decode": "Convert a .mxv file, or a directory of them, to WAV, FLAC, Opus, MP3, M4A or its original format.",
    "info": "Describe .mxv files.",
    "verify": "Check .mxv files and directories for corruption, or against their originals.",
    "compare": "Write an HTML page that compares mixvox with Opus and AMR, by scores and by ear.",
    "train": "Train a model on your own recordings.",
    "reproduce": "Run the experiments of the two papers that mixvox is built on.",
}
# The extra that installs each optional dependency.
EXTRA_BY_MODULE = {
    "torch": "train",
    "transformers": "train",
    "matplotlib": "evaluate",
    "pesq": "evaluate",
    "pystoi": "evaluate",
    "distributed": "cluster",
}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"mixvox.cli.{cmd_name}").command if cmd_name in COMMAND_SUMMARIES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and convert every error that a user can cause to a one-line message and an exit status."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader closed the pipe, as `head` does. Click then exits without a message.
        except click.UsageError as error:
            message, exit_status = error.format_message(), error.exit_code
        except (MixvoxError, OSError, MemoryError) as error:
            message, exit_status = format_error(error), 1
        except ModuleNotFoundError as error:
            if error.name not in EXTRA_BY_MODULE:
                raise
            message = f"this command requires the package {error.name}; install mixvox[{EXTRA_BY_MODULE[error.name]}]"
            exit_status = 1
        print_message(f"mixvox: {message}")
        sys.exit(exit_status)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mixvox")
def mixvox() -> None:
    """A speech codec with one learned model for every bit rate."""


def main() -> None:
    configure_process(on_interrupt=print_interrupted)
    arguments = expand_wildcards(sys.argv[1:]) if sys.platform == "win32" else sys.argv[1:]
    mixvox(arguments)


def expand_wildcards(arguments: list[str]) -> list[str]:
    """Return `arguments` with `~`, `*` and `?` expanded, which the shells of Windows leave to each program.

    Click's own expansion is not used, because it also treats the brackets of "call [1].wav" as a pattern.
    """
    expanded = []
    for argument in arguments:
        path = os.path.expanduser(argument)  # noqa: PTH111  (a Path would drop a trailing slash)
        matches = sorted(glob.glob(path.replace("[", "[[]"), recursive=True)) if set(path) & set("*?") else []  # noqa: PTH207
        expanded += matches or [path]
    return expanded
