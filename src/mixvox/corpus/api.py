"""The public functions that encode, decode and verify a directory tree. The commands call them too."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

from mixvox.audio.output_formats import ORIGINAL_FORMAT, OUTPUT_FORMATS
from mixvox.audio.suffixes import AUDIO_SUFFIXES, MXV_SUFFIXES
from mixvox.container.settings import ModelSource, Settings
from mixvox.cores import count_usable_cores
from mixvox.corpus.batch import Job, run_locally
from mixvox.corpus.classification import InputOptions, build_input_options, classify_file, is_mxv_file
from mixvox.corpus.directory_jobs import decode_entry, encode_entry, verify_entry
from mixvox.corpus.encoding import EncodeOptions
from mixvox.corpus.file_discovery import create_no_files_error
from mixvox.corpus.output_names import get_track_path
from mixvox.corpus.snapshot import Snapshot
from mixvox.corpus.task import ABANDONED_WARNING, NOT_AUDIO, Outcome, Task
from mixvox.corpus.task_planning import DirectoryMapping, FileListing, SingleTask, TaskSource
from mixvox.errors import MixvoxError
from mixvox.files.streams import check_local_path

type PathName = str | os.PathLike[str]
type _OutcomeStream = Iterator[tuple[Outcome, int]]  # each outcome, with the job's total number of tasks


class InputKeywords(TypedDict, total=False):
    """The keywords that control how originals are read. Each has the meaning of the command's option of that name."""

    only_audio: bool
    extract_audio: bool
    no_tags: bool
    track: int | None
    raw_coding: str | None
    raw_rate: int | None
    raw_channels: int | None


class ExecutionKeywords(TypedDict, total=False):
    """The keywords that control where a job runs and how it delivers its outcomes.

    Attributes:
        jobs: The number of cores to use. The default is all of them.
        scheduler: The address of the scheduler of a Dask cluster to run on.
        start_worker: If given, the workers are processes, and each calls this function first. Otherwise they are
            threads.
        on_outcome: Is called with each outcome when it is ready, and with the total number of tasks. The job then
            returns an empty list, so its memory use does not grow with the number of files.
    """

    jobs: int | None
    scheduler: str | None
    start_worker: Callable[[], None] | None
    on_outcome: Callable[[Outcome, int], None] | None


class VerifyKeywords(InputKeywords, ExecutionKeywords, total=False):
    """The keywords of `verify_directory`."""


def encode_directory(
    source: PathName, output: PathName, *, force: bool = False, tags: Mapping[str, str] | None = None, **keywords: Any
) -> list[Outcome]:
    """Encode a directory tree as `mixvox encode SOURCE -o OUTPUT` does, and return the outcome of each file.

    A file that cannot be encoded gets a failed outcome, and raises no error. `tags` are added to each file's own tags.
    The other keywords are the settings of `mixvox.encode`, `InputKeywords` and `ExecutionKeywords`. A .mxv file is
    transcoded if `quality`, `bitrate`, `codec` or `model` is given, and is otherwise copied.
    """
    execution = _pop_keywords(keywords, ExecutionKeywords)
    copy_other_files = not keywords.get("only_audio")
    input_options = build_input_options(**_pop_keywords(keywords, InputKeywords))
    keywords.pop("threads", None)  # `jobs` determines the number of threads
    Settings(**keywords, tags=tags).check_bitrate()  # raises an invalid setting once, rather than for every file
    tasks = _map_originals(_check_directory(source), check_local_path(output), input_options, copy_other_files)
    job = partial(encode_entry, options=EncodeOptions(input_options, dict(tags or {}), force, keywords))
    outcomes = _run_job(job, tasks, create_no_files_error(tasks.input_directory, "audio"), execution)
    return _collect_outcomes(outcomes, execution)


def decode_directory(
    source: PathName,
    output: PathName,
    *,
    format: str = "wav",
    bits: int | None = None,
    rate: int | None = None,
    start: float = 0,
    stop: float | None = None,
    salvage: bool = False,
    no_tags: bool = False,
    only_audio: bool = False,
    model: ModelSource | None = None,
    force: bool = False,
    **execution: Unpack[ExecutionKeywords],
) -> list[Outcome]:
    """Decode a directory tree as `mixvox decode SOURCE -o OUTPUT` does, and return the outcome of each file.

    A file that cannot be decoded gets a failed outcome, and raises no error. Each keyword has the meaning of the
    command's option of that name. `start` and `stop` are in seconds.
    """
    from mixvox.corpus.decoding import DecodeOptions
    from mixvox.corpus.restoration import plan_restoration

    options = DecodeOptions(format, bits, rate, start, stop, not no_tags, salvage, model, force)
    is_restoration = format == ORIGINAL_FORMAT
    tasks = DirectoryMapping(
        input_directory=_check_directory(source),
        output_directory=check_local_path(output),
        input_suffixes=MXV_SUFFIXES,
        output_suffix="" if is_restoration else OUTPUT_FORMATS[format].suffix,
        is_input=is_mxv_file,
        copy_other_files=not only_audio,
        plan_restoration=partial(plan_restoration, options=options) if is_restoration else None,
    )
    job = partial(decode_entry, options=options)
    outcomes = _run_job(job, tasks, create_no_files_error(tasks.input_directory, ".mxv"), execution)
    return _collect_outcomes(outcomes, execution)


def verify_directory(
    coded: PathName | Sequence[PathName],
    against: PathName | None = None,
    *,
    quick: bool = False,
    model: ModelSource | None = None,
    **keywords: Unpack[VerifyKeywords],
) -> list[Outcome]:
    """Verify .mxv files as `mixvox verify CODED --against AGAINST` does, and return the outcome of each file.

    It is safe to delete the originals only if every outcome is `ok`. Without `against`, `coded` may be several paths,
    and the files are checked only for corruption.
    """
    paths = [check_local_path(path) for path in ([coded] if isinstance(coded, str | os.PathLike) else coded)]
    input_keywords: dict[str, Any] = dict(keywords)
    execution = _pop_keywords(input_keywords, ExecutionKeywords)
    input_options = build_input_options(**input_keywords)
    if against is None:
        job = partial(verify_entry, quick=quick, model=model)
        outcomes = _run_job(job, FileListing(paths), create_no_files_error(paths[0], ".mxv"), execution)
    elif quick or len(paths) != 1:
        raise MixvoxError(f"against requires one coded path and quick=False: got {len(paths)} paths, quick={quick}")
    else:
        only_audio = bool(keywords.get("only_audio"))
        outcomes = _verify_originals(paths[0], check_local_path(against), input_options, only_audio, model, execution)
    return _collect_outcomes(outcomes, execution)


def _verify_originals(
    coded: Path,
    originals: Path,
    input_options: InputOptions,
    only_audio: bool,
    model: ModelSource | None,
    execution: Mapping[str, Any],
) -> _OutcomeStream:
    """Yield the outcome of verifying each original, then a failure for each directory that changed meanwhile."""
    from mixvox.corpus.verification import Verification

    real_originals = Path(os.path.realpath(originals, strict=True))
    tasks: TaskSource
    if not originals.is_dir():
        track_index = input_options.first_track_index
        mxv_path = get_track_path(coded / f"{originals.stem}.mxv", track_index) if coded.is_dir() else coded
        tasks = SingleTask(Task(originals, mxv_path, is_explicit=True))
    elif not coded.is_dir():
        raise MixvoxError(f"{coded} must be a directory, because the originals, {originals}, are one")
    elif Path(os.path.realpath(coded)).is_relative_to(real_originals):
        raise MixvoxError(f"{coded} is inside {originals}, so deleting the originals would delete it too; move it out")
    else:
        tasks = _map_originals(originals, coded, input_options, copy_other_files=True)
    snapshot = Snapshot(originals)
    job = Verification(real_originals, input_options, only_audio, model)
    yield from _run_job(job, tasks, create_no_files_error(originals, "audio"), execution)
    for path in snapshot.find_changes():
        problem = "this file or another in its directory was added, changed or removed during verification"
        yield Outcome("failed", path, error=f"{path}: {problem}; verify again"), 0


def _map_originals(
    input_directory: Path, output_directory: Path, input_options: InputOptions, copy_other_files: bool
) -> DirectoryMapping:
    """Return the mapping from originals to .mxv files. Encoding and verification must use the same one."""

    def has_mxv_output(path: Path) -> bool:
        with classify_file(path, input_options) as classification:
            return classification.kind in ("audio", "mxv")

    return DirectoryMapping(input_directory, output_directory, AUDIO_SUFFIXES, ".mxv", has_mxv_output, copy_other_files)


def _run_job(
    job: Job[Outcome], tasks: TaskSource, no_audio_error: MixvoxError, execution: Mapping[str, Any]
) -> _OutcomeStream:
    """Yield the outcome of `job` for each task, then raise `no_audio_error` if no task had any audio."""
    if unknown_keywords := execution.keys() - ExecutionKeywords.__annotations__.keys():
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown_keywords))}")
    if (jobs := execution.get("jobs")) is not None and jobs < 1:
        raise MixvoxError(f"jobs must be at least 1: got {jobs}")
    task_count, abandoned_files = tasks.scan_tree()
    for path in abandoned_files:
        yield Outcome("left_out", path, reason="temporary files", warnings=[ABANDONED_WARNING]), task_count
    if scheduler := execution.get("scheduler"):
        from mixvox.corpus.cluster import run_on_cluster

        results = run_on_cluster(job, tasks, task_count, scheduler)
    else:
        results = run_locally(job, tasks, task_count, jobs or count_usable_cores(), execution.get("start_worker"))
    has_audio = False
    with closing(results):
        for task, result in results:
            outcome = Outcome("failed", error=result) if isinstance(result, str) else result
            has_audio |= task.entry_type == "file" and outcome.status != "left_out" and outcome.reason != NOT_AUDIO
            yield replace(outcome, source=task.source), task_count
    if not has_audio:
        raise no_audio_error


def _collect_outcomes(outcomes: _OutcomeStream, execution: Mapping[str, Any]) -> list[Outcome]:
    """Return the outcomes sorted by path, or pass each to the `on_outcome` callback and return an empty list."""
    if not (on_outcome := execution.get("on_outcome")):
        return sorted((outcome for outcome, _ in outcomes), key=lambda outcome: outcome.source)
    for outcome, task_count in outcomes:
        on_outcome(outcome, task_count)
    return []


def _pop_keywords(keywords: dict[str, Any], typed_dict: type) -> dict[str, Any]:
    """Remove from `keywords` the entries that `typed_dict` declares, and return them."""
    return {name: keywords.pop(name) for name in typed_dict.__annotations__ if name in keywords}


def _check_directory(source: PathName) -> Path:
    if not (path := check_local_path(source)).is_dir():
        raise MixvoxError(f"{path} is not a directory")
    return path
