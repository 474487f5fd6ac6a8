"""Messages and progress reports, which all go to standard error, and the formatting of the numbers in them."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar, Self

import click

if TYPE_CHECKING:
    import rich.progress

    from mixvox import Info

BAR_DELAY_SECONDS = 0.5  # A job that ends sooner shows no progress bar, and never imports Rich.
REDRAW_INTERVAL_SECONDS = 0.1
LOG_INTERVAL_SECONDS = 10
COHERENCE_NOTE = "with more bits wherever a microphone array needs them to keep its coherence"


def escape_unprintable(text: str) -> str:
    """Return `text` with its unprintable characters escaped. A file name may contain newlines or terminal escapes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_message(message: str) -> None:
    """Print one line, above the progress bar if one is shown."""
    if Progress.active_bar is None:
        with suppress(OSError):  # A full disk or a closed pipe on standard error must not stop the job.
            click.echo(escape_unprintable(message), err=True)
    else:
        Progress.active_bar.console.out(escape_unprintable(message), highlight=False)


def print_warnings(file_name: object, warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"mixvox: warning: {file_name}: {warning}")


def print_interrupted() -> None:
    if Progress.active_bar is not None:
        Progress.active_bar.stop()  # This also restores the terminal's cursor.
    click.echo("mixvox: interrupted", err=True)


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 file" or "1,200 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(byte_count: int) -> str:
    return format_count(byte_count, "byte") if byte_count < 1e6 else f"{byte_count / 1e6:,.1f} MB"


def format_duration(seconds: float) -> str:
    """Return a duration under a minute in seconds, and a longer one as H:MM:SS."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return f"{seconds:.2f} s" if seconds < 60 else f"{minutes // 60}:{minutes % 60:02}:{remaining_seconds:02}"


def format_file_info(info: Info) -> str:
    """Return a one-line description of a .mxv file."""
    text = (
        f"{format_size(info.size)}, {info.bitrate:.2f} kb/s; {format_duration(info.duration)}, {info.sample_rate} Hz, "
        f"{format_count(info.channels, 'channel')}; {info.codec}"
    )
    if info.model:
        text += f", model {info.model}"
    if info.embedded_bytes:
        text += f" ({format_size(info.embedded_bytes)}, in the file)"
    if info.bandwidth < info.sample_rate / 2:
        text += f"; keeps the band from 0 to {info.bandwidth / 1000:g} kHz"
    if "coherence" in info.settings:
        text += f"; {COHERENCE_NOTE}"
    return text


def enable_compilation_notice(quiet: bool = False) -> None:
    """Arrange for one message to explain the delay if a kernel has to be compiled. This imports Numba."""
    if not quiet:
        from mixvox.kernels.compiler.jit import register_first_compilation_callback

        message = "Compiling for this machine. This takes some seconds, the first time that a feature is used."
        register_first_compilation_callback(lambda: print_message(message))


class Progress:
    """Reports progress as a bar if standard error is a terminal, and otherwise as a line at intervals.

    It starts no thread, so it is safe to fork workers while it is open. Nested instances share one display.

        with Progress("Training", total=step_count) as progress:
            progress.add_completed(note=f"loss {loss:.3f}")
    """

    active_bar: ClassVar[rich.progress.Progress | None] = None

    def __init__(self, label: str, total: float | None = None, hidden: bool = False) -> None:
        self.label, self.total, self.completed, self._is_hidden = label, total, 0.0, hidden
        self._is_terminal = sys.stderr.isatty()
        self._next_report_time = time.monotonic() + (BAR_DELAY_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS)
        self._task_id: rich.progress.TaskID | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if Progress.active_bar is not None and self._task_id is not None:
            Progress.active_bar.remove_task(self._task_id)
            if not Progress.active_bar.tasks:
                Progress.active_bar.stop()
                Progress.active_bar = None

    def add_completed(self, amount: float = 1, note: str = "") -> None:
        self.set_completed(self.completed + amount, self.total, note)

    def set_completed(self, completed: float, total: float | None, note: str = "") -> None:
        self.completed, self.total = completed, total
        if self._is_hidden or time.monotonic() < self._next_report_time:
            return
        if self._is_terminal:
            self._draw_bar(note)
        else:
            amount = f"{completed / total:.0%}" if total else f"{completed:.0f}"
            print_message(f"{self.label}: {amount} {note}".rstrip())
        interval_seconds = REDRAW_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        self._next_report_time = time.monotonic() + interval_seconds

    def _draw_bar(self, note: str) -> None:
        from rich import progress
        from rich.console import Console

        if Progress.active_bar is None:
            Progress.active_bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[note]}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            Progress.active_bar.start()
        bar = Progress.active_bar
        if self._task_id is None:
            self._task_id = bar.add_task(escape_unprintable(self.label), note="")
        bar.update(
            self._task_id, completed=self.completed, total=self.total, note=escape_unprintable(note), refresh=True
        )
