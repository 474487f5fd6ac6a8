"""Runs a job on many files on a Dask cluster. Every worker must see the same files at the same paths."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache, partial
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client, KilledWorker
from distributed.comm.core import CommClosedError

from mixvox.corpus.batch import Batch, Job, TaskResult, create_batches, run_batch, submit_batches
from mixvox.corpus.task import Task
from mixvox.errors import MixvoxError

MIN_ASSUMED_WORKERS = 32  # batches are queued for at least this many workers, because more may join during the job
PING_INTERVAL_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = 2
CONNECTION_LOST = "the connection to the scheduler was lost"
# These loggers print tracebacks for failures that the command reports in one line, some after the client has closed.
SILENCED_LOGGERS = ("asyncio", "distributed", "distributed.client", "tornado.application")


def run_on_cluster[Value](
    job: Job[Value], tasks: Iterable[Task], task_count: int, scheduler: str
) -> Generator[TaskResult[Value]]:
    """Yield each task, with absolute paths, and the result of `job`, in order of completion.

    `scheduler` is the address of the cluster's scheduler. A failure of the cluster raises `MixvoxError`.
    """
    for name in SILENCED_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    with _ClusterExecutor(scheduler) as pool:
        _check_installations(pool)
        worker_count = max(MIN_ASSUMED_WORKERS, sum(pool.call_async(pool.client.nthreads).result().values()))
        process_batch = partial(_run_batch_on_worker, _get_local_installation(), job)
        batches = create_batches(map(Task.make_absolute, tasks), task_count, worker_count)
        tasks_to_retry: list[Task] = []
        for batch, future in submit_batches(pool, process_batch, batches, worker_count):
            try:
                yield from zip(batch, future.result(), strict=True)
            except KilledWorker:
                tasks_to_retry += batch
            except MixvoxError:
                _check_installations(pool)  # the cause may be a worker that joined after the first check
                raise
        # Dask fails every batch that a worker had when it died. Retrying each task alone isolates the cause.
        for task in tasks_to_retry:
            try:
                yield task, pool.submit(process_batch, [task]).result()[0]
            except KilledWorker:
                yield task, f"{task.source}: it killed the workers that processed it, perhaps for lack of memory"


class _ClusterExecutor(Executor):
    """An executor whose futures always end with a result, `KilledWorker` or `MixvoxError`.

    The futures of `Client.get_executor` stay pending forever if fetching a result fails or the scheduler stops
    responding.

    A cancelled task is not retried: it may still be running, and an operator may have cancelled it on purpose.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        try:
            self.client: Any = Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
        except Exception as error:
            reason = _summarize_error(error)
            raise MixvoxError(f"cannot connect to the Dask scheduler at {address}: {reason}") from error
        self._disconnection: asyncio.Task[str] | None = None

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return self.call_async(partial(self.client.submit, function, *arguments, pure=False, **keywords))

    def call_async(self, client_method: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Call `client_method` in the client's event loop, where Dask's methods return awaitables."""
        coroutine = self._await_while_connected(client_method)
        return asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with suppress(OSError):  # includes TimeoutError; a lost scheduler cannot acknowledge
            self.client.close(timeout=CLOSE_TIMEOUT_SECONDS)

    async def _await_while_connected(self, client_method: Callable[[], Awaitable[Any]]) -> Any:
        """Return the result of `client_method`, or raise `MixvoxError` if it fails or the connection is lost first."""
        self._disconnection = self._disconnection or asyncio.create_task(self._wait_for_disconnection())
        try:
            call = asyncio.ensure_future(client_method())
            await asyncio.wait([call, self._disconnection], return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                return call.result()
            call.cancel()
            reason = self._disconnection.result()
        except KilledWorker, MixvoxError:
            raise
        except CommClosedError:
            reason = CONNECTION_LOST
        except (Exception, asyncio.CancelledError) as error:
            reason = _summarize_error(error)
        raise MixvoxError(f"the job failed on the Dask cluster at {self._address}: {reason}; run again to resume")

    async def _wait_for_disconnection(self) -> str:
        """Ping the scheduler until the connection is lost, and return the reason."""
        timeout_seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            while self.client.status == "running" and not self.client.scheduler_comm.closed():
                await asyncio.wait_for(self.client.nthreads(), timeout_seconds)
                await asyncio.sleep(PING_INTERVAL_SECONDS)
        except TimeoutError:
            return f"the scheduler sent no response within {timeout_seconds:g} s"
        except OSError:
            pass
        return CONNECTION_LOST


def _summarize_error(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]]).rstrip(".")


def _run_batch_on_worker[Value](expected_installation: str | None, job: Job[Value], batch: Batch) -> list[Value | str]:
    """Run `batch` in one thread, provided that this worker has the same installation of mixvox as the client."""
    if (actual_installation := _get_local_installation()) != expected_installation:
        raise MixvoxError(f"a worker has mixvox {actual_installation}, but the client has {expected_installation}")
    return run_batch(job, 1, batch)


def _check_installations(pool: _ClusterExecutor) -> None:
    """Raise `MixvoxError` unless the scheduler and every worker have the same installation of mixvox as the client."""
    probe, expected = _create_installation_probe(), _get_local_installation()
    # A worker may leave during this check, which is not an error. Each batch checks its own worker again.
    by_address = pool.call_async(partial(pool.client.run, probe, on_error="ignore")).result()
    installations = {f"the worker at {address}": installation for address, installation in by_address.items()}
    installations["the scheduler"] = pool.call_async(partial(pool.client.run_on_scheduler, probe)).result()
    for node, actual in installations.items():
        if actual != expected:
            problem = "has no mixvox" if actual is None else f"has mixvox {actual}"
            raise MixvoxError(f"{node} {problem}; the scheduler and every worker need the client's version, {expected}")


@cache
def _get_local_installation() -> str | None:
    return _create_installation_probe()()


def _create_installation_probe() -> Callable[[], str | None]:
    """Return a function that identifies the installation of mixvox in the process that calls it.

    Dask serialises a nested function by value rather than by name, so the function also runs where mixvox is missing.
    """

    def identify_installation() -> str | None:
        """Return the version and a checksum of the sources, which identifies an unreleased build; or None."""
        import importlib.metadata
        import importlib.util
        import pathlib
        import zlib

        if (package := importlib.util.find_spec("mixvox")) is None or package.origin is None:
            return None
        source_paths = sorted(pathlib.Path(package.origin).parent.rglob("[!.]*.py"))
        checksum = zlib.crc32(b"".join(path.read_bytes() for path in source_paths))
        distributions = importlib.metadata.distributions(name="mixvox")
        version = next((distribution.version for distribution in distributions), None)
        return f"{version or 'unpackaged'} (sources {checksum:08x})"

    return identify_installation
