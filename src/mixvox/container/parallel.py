"""A thread pool that codes blocks in parallel, returns them in order, and bounds how many are in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING

from mixvox.cores import count_usable_cores
from mixvox.errors import MixvoxError

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor


MAX_THREADS = 16  # the single thread that does the I/O cannot keep more busy, so more would only use memory
MAX_SAMPLES_IN_FLIGHT = 1 << 26  # reduces the thread count for blocks with many samples


class _Job[Result]:
    """A task and its result. It retains the task, so that the caller can run it if its worker thread is gone."""

    result: Result

    def __init__(self, task: Callable[[], Result]) -> None:
        self._task, self.is_done = task, False
        self.future: Future[None] | None = None

    def run_task(self, on_done: Callable[[], None] | None = None) -> None:
        self.result = self._task()
        self.is_done = True
        if on_done:
            on_done()


class OrderedThreadPool[Result]:
    """Runs tasks in up to `threads` threads (by default one per core), and returns results in submission order.

    After `close`, and in a forked child, which inherits no threads, the caller's thread runs the remaining tasks.
    """

    def __init__(self, threads: int | None, samples_per_task: int) -> None:
        if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
            raise MixvoxError(f"threads must be at least 1 and an integer, not {threads!r}")
        max_tasks_in_flight = max(1, MAX_SAMPLES_IN_FLIGHT // samples_per_task)
        self._thread_count = min(threads or count_usable_cores(), MAX_THREADS, max_tasks_in_flight)
        self._process_id = os.getpid()
        self._executor: ThreadPoolExecutor | None = None
        self._jobs: deque[_Job[Result]] = deque()

    def submit_task(self, task: Callable[[], Result], is_last: bool, on_done: Callable[[], None] | None = None) -> None:
        """Queue `task`. If a worker thread runs it, that thread then calls `on_done`."""
        self._jobs.append(job := _Job(task))
        is_only_task = is_last and self._executor is None  # which does not justify starting a thread
        if self._is_multithreaded() and not is_only_task:
            if self._executor is None:
                from concurrent.futures import ThreadPoolExecutor

                self._executor = ThreadPoolExecutor(self._thread_count)
            job.future = self._executor.submit(job.run_task, on_done)

    def wait_for_tasks(self, drain: bool) -> None:
        """Wait until at most one more task than there are threads is unfinished, or with `drain` until none is."""
        jobs = list(self._jobs)
        max_unfinished = self._thread_count + 1 if self._is_multithreaded() and not drain else 0
        for job in jobs[: max(len(jobs) - max_unfinished, 0)]:
            if job.future and self._is_multithreaded():
                job.future.result()
            elif not job.is_done:
                job.run_task()

    def pop_results(self) -> Iterator[Result]:
        """Yield the results in order, up to the first task that is unfinished."""
        while self._jobs and self._jobs[0].is_done:
            yield self._jobs.popleft().result

    def close(self, wait: bool = True) -> None:
        """Stop the worker threads. With `wait`, return only when the running tasks have finished."""
        if self._executor is not None and self._is_multithreaded():
            self._executor.shutdown(wait, cancel_futures=True)
        self._thread_count = 1

    def _is_multithreaded(self) -> bool:
        return self._thread_count > 1 and os.getpid() == self._process_id
