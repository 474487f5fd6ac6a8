"""Runs a job of `mixvox.corpus` on one file or on a directory, and reports its progress, warnings and summary."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mixvox.cli import process
from mixvox.cli.console import (
    COHERENCE_NOTE,
    Progress,
    format_count,
    format_duration,
    format_size,
    print_message,
    print_warnings,
)
from mixvox.cli.options import ExecutionOptions
from mixvox.cores import count_usable_cores
from mixvox.corpus.summary import Summary
from mixvox.corpus.task import NOT_AUDIO, Outcome
from mixvox.files.streams import get_file_name
from mixvox.units import bytes_to_bitrate

if TYPE_CHECKING:
    from mixvox.corpus.classification import File

_MAX_LISTED_KINDS = 8  # The summary names at most this many kinds of copied files, and as many of omitted ones.


def run_file_job(
    label: str, job: Callable[..., Outcome], files: Sequence[File], execution: ExecutionOptions
) -> Outcome:
    """Call `job` with `files`, which are the source and any destination. Show its progress and print its warnings."""
    with Progress(label, hidden=execution.quiet) as progress:
        outcome = job(*files, report_progress=progress.set_completed, threads=execution.jobs or count_usable_cores())
    print_warnings(get_file_name(files[0]), outcome.warnings)
    return outcome


def run_directory_job(
    label: str,
    job: Callable[..., object],
    execution: ExecutionOptions,
    on_outcome: Callable[[Outcome], None] | None = None,
    lists_copy_reasons: bool = False,
) -> None:
    """Call `job`, a function of `mixvox.corpus.api` with its own arguments bound, and report on it.

    Errors and warnings are printed as each file ends, and then a summary. If any file failed, exit with status 1.
    """
    summary = Summary()

    def report_outcome(outcome: Outcome, task_count: int) -> None:
        summary.add_outcome(outcome)
        if on_outcome:
            on_outcome(outcome)
        if outcome.error:
            print_message(f"mixvox: {outcome.error}")
        print_warnings(outcome.source, outcome.warnings)
        completed = min(progress.completed + 1, task_count)
        progress.set_completed(completed, task_count, f"{completed:.0f} of {task_count} files")

    with Progress(label, hidden=execution.quiet) as progress:
        job(
            jobs=execution.jobs,
            scheduler=execution.scheduler,
            start_worker=process.configure_worker,
            on_outcome=report_outcome,
        )
    failure_count = summary.status_counts["failed"]
    has_copied_audio = bool(summary.copied_counts.keys() - {NOT_AUDIO})
    if failure_count or summary.excluded_counts or has_copied_audio or not execution.quiet:
        print_message(_format_summary(summary, lists_copy_reasons))
    if summary.worst_distortions and not execution.quiet:
        print_message("The least like their originals, where over 1 is a difference:")
        for (score, seconds, channel, _), path in summary.worst_distortions:
            print_message(f"  {score:.2f}  {path} at {seconds:.1f} s in channel {channel + 1}")
    if failure_count:
        sys.exit(1)


def _format_summary(summary: Summary, lists_copy_reasons: bool) -> str:
    """Return one line with the totals of the converted files, and then every other count that is not zero."""
    status_counts = summary.status_counts
    totals = f"{format_count(status_counts['done'], 'file')} done"
    if seconds := summary.duration_seconds:
        bitrate = bytes_to_bitrate(summary.coded_bytes, seconds)
        totals += f": {format_duration(seconds)} in {format_size(summary.coded_bytes)}, {bitrate:.2f} kb/s"

    copied_label = "other files" if status_counts["copied"] > 1 else "other file"
    if lists_copy_reasons:
        # A reason is a clause about one file, such as "it holds video", which becomes "2 with video".
        reason_counts = Counter(
            {f"{count} {reason.replace('it holds', 'with')}": count for reason, count in summary.copied_counts.items()}
        )
        copied_label += f" copied whole ({_format_top_kinds(reason_counts)})"
    counts_by_label = {
        f"with only the band from 0 to {bandwidth_hz / 1000:g} kHz": count
        for bandwidth_hz, count in summary.band_limited_counts.items()
    }
    counts_by_label |= {
        COHERENCE_NOTE: summary.coherent_file_count,
        copied_label: status_counts["copied"],
        "already there": status_counts["skipped"],
        f"left out ({_format_top_kinds(summary.excluded_counts)})": status_counts["left_out"],
        "with warnings": summary.warned_file_count,
        "failed": status_counts["failed"],
    }
    return "; ".join([totals, *(f"{count} {label}" for label, count in counts_by_label.items() if count)])


def _format_top_kinds(counts: Counter[str]) -> str:
    names = [name for name, _ in counts.most_common(_MAX_LISTED_KINDS)]
    if len(counts) > _MAX_LISTED_KINDS:
        names.append("others")
    return ", ".join(names)
