"""Failures of a Dask cluster on the loopback interface, as the command reports them."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import dask
import pytest
from distributed import Client, LocalCluster, Scheduler

from mixvox.corpus.cluster import run_on_cluster
from mixvox.corpus.task import Task

FILE_COUNT = 3
HANG_TIMEOUT_SECONDS = 120  # only ends a test that hangs


@pytest.fixture(autouse=True)
def empty_mxv_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(FILE_COUNT):
        (tmp_path / f"{index}.mxv").touch()


@contextmanager
def start_cluster(worker_count=0):
    """Yield a cluster on the loopback interface. If `worker_count` is 0, submitted batches stay pending."""
    addresses = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=worker_count, threads_per_worker=1, processes=False, silence_logs=100, **addresses
    ) as cluster:
        yield cluster


@contextmanager
def start_command(address, connect_timeout="30s"):
    """Yield a subprocess that runs `mixvox verify`. Its stderr includes Dask's logs and anything printed at exit."""
    command = [sys.executable, "-c", "from mixvox.cli import main; main()", "verify", ".", "--scheduler", address]
    environment = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": connect_timeout}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_submission(cluster, process):
    while len(cluster.scheduler.tasks) < FILE_COUNT:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
            pytest.fail(process.stderr.read())


def assert_one_line_error(process, *expected_texts):
    _, output = process.communicate(timeout=HANG_TIMEOUT_SECONDS)
    assert (process.returncode, len(output.splitlines())) == (1, 1), output
    assert output.startswith("mixvox: ") and all(text in output for text in expected_texts), output


def cancel_tasks(cluster):
    (client_id,) = (name for name in cluster.scheduler.clients if name.startswith("Client"))
    keys = list(cluster.scheduler.tasks)
    cluster.loop.add_callback(cluster.scheduler.stimulus_cancel, keys, client_id, True, "maintenance", "line 1\nline 2")


def restart_cluster(cluster):
    with Client(cluster) as client:
        client.restart()


def close_scheduler(cluster):
    cluster.close()


def abort_connection(cluster):
    for stream in list(cluster.scheduler.client_comms.values()):
        cluster.loop.add_callback(stream.abort)


def end_report_stream(cluster):
    """Send the message that follows an internal scheduler error. The client stops reading, and cancels nothing."""
    for stream in list(cluster.scheduler.client_comms.values()):
        cluster.loop.add_callback(stream.send, {"op": "stream-closed"})
        cluster.sync(stream.close)


@pytest.mark.parametrize(
    ("inject_fault", "expected_text"),
    [
        (cancel_tasks, "maintenance"),
        (restart_cluster, "scheduler-restart"),
        (close_scheduler, "connection"),
        (abort_connection, "connection"),
        (end_report_stream, "connection"),
    ],
)
def test_fault_with_pending_batches_gives_one_line_error(inject_fault, expected_text):
    with start_cluster() as cluster, start_command(address := cluster.scheduler_address) as process:
        wait_for_submission(cluster, process)
        inject_fault(cluster)
        assert_one_line_error(process, address, expected_text, "resume")


def test_unresponsive_scheduler_gives_one_line_error():
    with start_cluster() as cluster, start_command(cluster.scheduler_address, "3s") as process, ExitStack() as stack:
        wait_for_submission(cluster, process)
        unblocked = threading.Event()
        stack.callback(unblocked.set)
        cluster.loop.add_callback(unblocked.wait)  # the sockets stay open
        assert_one_line_error(process, "no response within 3 s")


def test_no_workers_timeout_gives_one_line_error():
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "10ms"}),
        start_cluster() as cluster,
        start_command(cluster.scheduler_address) as process,
    ):
        assert_one_line_error(process, "timed out")


def test_failure_while_fetching_result_gives_one_line_error(monkeypatch):
    """Dask's own executor leaves its future pending forever after this."""

    async def drop_connection(scheduler, comm, keys, serializers=None):
        comm.abort()

    monkeypatch.setattr(Scheduler, "gather", drop_connection)
    with start_cluster(worker_count=1) as cluster, start_command(cluster.scheduler_address) as process:
        assert_one_line_error(process, "connection", "resume")


@pytest.mark.parametrize("scheme", ["tcp", "unknown"])
def test_unreachable_scheduler_gives_one_line_error(scheme):
    with socket.socket() as reserved_socket:  # bound but not listening
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{reserved_socket.getsockname()[1]}"
        with start_command(address, "200ms") as process:
            assert_one_line_error(process, f"cannot connect to the Dask scheduler at {address}")


def test_job_waits_for_first_worker(tmp_path):
    with start_cluster() as cluster:

        def generate_tasks():
            yield from (Task(path) for path in tmp_path.glob("*.mxv"))
            cluster.scale(1)

        results = run_on_cluster(
            lambda task, threads: task.source.stem, generate_tasks(), FILE_COUNT, cluster.scheduler_address
        )
        assert sorted(outcome for _, outcome in results) == ["0", "1", "2"]
