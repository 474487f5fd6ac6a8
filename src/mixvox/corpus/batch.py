"""Runs a job on many files in batches, on the cores of this machine. `cluster` reuses the batching."""

import gc
import multiprocessing
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from mixvox.corpus.task import Task
from mixvox.errors import MixvoxError, format_error
from mixvox.files.atomic_file import AtomicFile, sync_directory

# A job is called as `job(task, threads=...)`, with the additional keyword `commit` if the task has a destination.
type Job[Value] = Callable[..., Value]
type TaskResult[Value] = tuple[Task, Value | str]  # a string is an error message
type Batch = list[Task]

# Batching amortises the latency of fsync and of communication with a worker over many small files.
MAX_BATCH_FILES = 32
TARGET_BATCH_BYTES = 1 << 20  # a batch is complete when its inputs reach this size
MIN_BATCHES_PER_WORKER = 8  # so that all workers finish at about the same time
MAX_PENDING_BATCHES_PER_WORKER = 4
MAX_SERIAL_TASKS = 2  # a job with no more tasks than this starts no workers
SYNC_THREADS = 8  # a file system serves concurrent fsync calls with one write of its journal
MAX_WINDOWS_WORKERS = 61  # the limit of ProcessPoolExecutor on Windows


def run_locally[Value](
    job: Job[Value], tasks: Iterable[Task], task_count: int, core_count: int, start_worker: Callable[[], None] | None
) -> Generator[TaskResult[Value]]:
    """Yield each task with the result of `job`, in order of completion.

    If `start_worker` is given, the workers are processes, and each calls it first. Otherwise they are threads.
    """
    batches = create_batches(tasks, task_count, core_count)
    is_serial = core_count == 1 or task_count <= MAX_SERIAL_TASKS
    # The first batch always runs in this process, so that the kernels are compiled once, before any worker starts.
    for batch in batches if is_serial else islice(batches, 1):
        yield from zip(batch, run_batch(job, core_count, batch), strict=True)

    max_workers = min(core_count, MAX_WINDOWS_WORKERS) if sys.platform == "win32" else core_count
    initial_batches = list(islice(batches, max_workers))
    if not (worker_count := len(initial_batches)):
        return
    pool = _create_pool(worker_count, start_worker)
    try:
        process_batch = partial(run_batch, job, core_count // worker_count)
        for batch, future in submit_batches(pool, process_batch, chain(initial_batches, batches), worker_count):
            yield from zip(batch, future.result(), strict=True)
    except BrokenExecutor as error:
        raise MixvoxError("a worker was killed, perhaps for lack of memory; run again to resume") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _create_pool(worker_count: int, start_worker: Callable[[], None] | None) -> Executor:
    if start_worker is None:
        return ThreadPoolExecutor(worker_count)
    gc.collect()  # PyAV's FLAC encoder leaves garbage that owns threads. A forked child that freed it would deadlock.
    # A forked worker inherits the loaded codec and, unlike a new interpreter, never imports from the working directory.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    return ProcessPoolExecutor(worker_count, mp_context=context, initializer=start_worker)


def create_batches(tasks: Iterable[Task], task_count: int, worker_count: int) -> Iterator[Batch]:
    """Yield `tasks` in order, in batches that are limited by their number of files and by their input size."""
    max_files = min(MAX_BATCH_FILES, task_count // (worker_count * MIN_BATCHES_PER_WORKER))
    batch, batch_bytes = [], 0
    for task in tasks:
        batch.append(task)
        with suppress(OSError):  # the job reports an unreadable input
            batch_bytes += task.source.stat().st_size if task.entry_type == "file" else 0
        if len(batch) >= max_files or batch_bytes >= TARGET_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def submit_batches[Value](
    pool: Executor, process_batch: Callable[[Batch], Value], batches: Iterator[Batch], worker_count: int
) -> Iterator[tuple[Batch, Future[Value]]]:
    """Submit `batches` to `pool`, and yield each with its future when that completes.

    The number of pending batches is bounded, so memory use does not grow with the number of files.
    """
    pending: dict[Future[Value], Batch] = {}
    while True:
        for batch in islice(batches, MAX_PENDING_BATCHES_PER_WORKER * worker_count - len(pending)):
            try:
                pending[pool.submit(process_batch, batch)] = batch
            except BrokenExecutor as error:
                failed_future: Future[Value] = Future()
                failed_future.set_exception(error)
                pending[failed_future] = batch
        if not pending:
            return
        for future in wait(pending, return_when=FIRST_COMPLETED).done:
            yield pending.pop(future), future


def run_batch[Value](job: Job[Value], threads: int, batch: Batch) -> list[Value | str]:
    """Return the result of `job` or an error message for each task, after every output has been durably committed."""
    committer, results = _BackgroundCommitter(), []
    try:
        for task_index, task in enumerate(batch):
            commit_keyword = {"commit": partial(committer.start_commit, task_index)} if task.destination else {}
            results.append(_run_task(partial(job, threads=threads, **commit_keyword), task))
    finally:
        errors = committer.wait_for_commits()
    return [format_error(errors[index]) if index in errors else result for index, result in enumerate(results)]


def _run_task[Value](job: Job[Value], task: Task) -> Value | str:
    """Return the result of `job` for `task`, or the message of the error that it raises."""
    try:
        return job(task)
    except (MixvoxError, OSError) as error:
        return format_error(error)
    except ModuleNotFoundError:
        raise  # every other task would fail in the same way
    except Exception as error:  # a bug that one file triggers must not stop the whole job
        return f"{task.source}: {error!r}"


class _BackgroundCommitter:
    """Syncs and renames finished outputs in background threads, so that coding overlaps with disk I/O."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(SYNC_THREADS)
        self._commits: list[tuple[int, Future[None]]] = []  # each with the index of its task
        self._directories: set[Path] = set()

    def start_commit(self, task_index: int, file: AtomicFile) -> None:
        self._directories.add(file.path.parent)
        self._commits.append((task_index, self._pool.submit(file.commit, sync=True)))

    def wait_for_commits(self) -> dict[int, BaseException]:
        """Wait for every commit, sync the directories, and return the errors by task index."""
        self._pool.shutdown()
        for directory in self._directories:
            sync_directory(directory)
        return {task_index: error for task_index, future in self._commits if (error := future.exception())}
