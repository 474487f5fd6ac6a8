"""The commands, run as real processes: pipes, signals, a full disk, workers and a cluster."""

import fcntl
import io
import os
import resource
import signal
import subprocess
import sys
import termios
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil  # comes with Dask
import pytest
import soundfile
from click.testing import CliRunner

import mixvox
from mixvox import cli

EXAMPLE = Path(__file__).parent.parent / "examples" / "speech.wav"
SPEECH, RATE = soundfile.read(EXAMPLE, dtype="int16")
MIXVOX = [sys.executable, "-c", "from mixvox.cli import main; main()"]


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixvox.write("a.mxv", SPEECH, RATE, codec="gmm")
    Path("in").mkdir()


def run_process(command_line, **keywords):
    return subprocess.run([*MIXVOX, *command_line.split()], capture_output=True, timeout=120, **keywords)


def restore_signals():
    """Reset the signals that a shell or nohup may have set to be ignored, since a command would inherit that."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


def start_process(command_line, **keywords):
    return subprocess.Popen(
        [*MIXVOX, *command_line.split()], stderr=subprocess.PIPE, preexec_fn=restore_signals, **keywords
    )


def wait_until(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail("the command ended or stalled before it could be interrupted")
        time.sleep(0.01)


def is_blocked_on_stdin(process):
    unread_byte_count = fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4))
    return not any(unread_byte_count) and psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING


def list_imported_modules(command_line):
    report = run_process(command_line, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, check=True).stderr.decode()
    return {row.rpartition("|")[2].strip() for row in report.splitlines()}


def test_commands_import_only_what_they_use():
    assert not list_imported_modules("--help") & {"numpy", "rich"}
    assert not list_imported_modules("encode --help") & {"numpy", "rich"}
    assert list_imported_modules("info a.mxv") & {"numpy", "numba", "av", "rich"} == {"numpy"}
    soundfile.write("b.flac", SPEECH, RATE)
    for command_line in ("encode b.flac -f", "decode b.mxv -f"):
        run_process(command_line)  # The first run may compile kernels, which imports more.
        assert "scipy.linalg" not in list_imported_modules(command_line)


def test_encode_and_decode_read_and_write_pipes():
    coded = run_process("encode - -o - --codec gmm", input=EXAMPLE.read_bytes(), check=True).stdout
    assert coded == Path("a.mxv").read_bytes()
    soundfile.write(flac := io.BytesIO(), SPEECH, RATE, format="FLAC")
    assert run_process("encode - --codec gmm", input=flac.getvalue(), check=True).stdout == coded
    decoded = run_process("decode - -o -", input=coded, check=True).stdout
    np.testing.assert_array_equal(
        soundfile.read(io.BytesIO(decoded), dtype="int16")[0], mixvox.decode(coded, dtype="int16")[0]
    )


def test_decode_prints_one_line_and_leaves_no_file_when_disk_is_full():
    mixvox.read("a.mxv")  # This fills the kernel cache, which the command could not write.
    result = run_process(
        "decode a.mxv -o in/a.wav", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert (result.returncode, result.stderr) == (1, b"mixvox: in/a.wav: File too large\n")
    assert not list(Path("in").iterdir())


@pytest.mark.parametrize("command_line", ["encode in/a.wav -o - --codec gmm", "info --json a.mxv"])
def test_short_write_to_unbuffered_standard_output_is_an_error(command_line):
    soundfile.write("in/a.wav", SPEECH, RATE)
    limit_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
    with Path("output").open("wb") as output:
        keywords = {"stdout": output, "stderr": subprocess.PIPE, "preexec_fn": limit_size}
        result = subprocess.run(
            [*MIXVOX, *command_line.split()], env=os.environ | {"PYTHONUNBUFFERED": "1"}, **keywords
        )
    assert result.returncode and b"File too large" in result.stderr


def test_workers_import_nothing_from_the_working_directory():
    for number in range(5):
        soundfile.write(f"in/{number}.wav", SPEECH, RATE)
    for module in ("signal", "multiprocessing"):
        Path(f"{module}.py").write_text("open('imported', 'w')")
    subprocess.run(
        [Path(sys.executable).with_name("mixvox"), "encode", "in", "-o", "out", "-c", "gmm", "-j2"], check=True
    )
    assert not Path("imported").exists()


def test_ctrl_c_in_directory_job_stops_workers_and_leaves_only_complete_files():
    soundfile.write("in/0.wav", SPEECH, RATE)
    soundfile.write("in/1.wav", np.tile(SPEECH, 200), RATE)
    for name in ("in/2.wav", "in/3.wav"):
        os.link("in/1.wav", name)
    with start_process("encode in -o out --codec gmm -j 2", start_new_session=True) as process:
        wait_until(process, lambda: len(list(Path("out").glob(".*.part"))) == 2)
        os.killpg(process.pid, signal.SIGINT)
        message = process.communicate(timeout=60)[1]  # It returns when the workers have closed the pipe too.
    assert (process.returncode, message) == (-signal.SIGINT, b"mixvox: interrupted\n")
    assert [path.name for path in Path("out").iterdir()] == ["0.mxv"]


def check_directory_job(options):
    for number in range(4):
        soundfile.write(f"in/{number}.flac", SPEECH, RATE)
    Path("in/2.flac").write_text("no audio")
    result = CliRunner().invoke(cli.mixvox, f"encode in -o out --codec gmm {options}")
    assert result.exit_code == 1
    assert "2.flac: not audio" in result.output and "3 files done" in result.output
    np.testing.assert_array_equal(
        [mixvox.read(path)[0] for path in Path("out").iterdir()], [mixvox.read("a.mxv")[0]] * 3
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_directory_job_runs_on_worker_processes():
    check_directory_job("-j 2")


@pytest.fixture
def scheduler():
    import dask
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=3, threads_per_worker=1, processes=False, silence_logs=100, **loopback) as cluster,
    ):
        yield cluster.scheduler_address


def test_directory_job_runs_on_dask_cluster(scheduler):
    check_directory_job(f"--scheduler {scheduler}")


def test_only_the_file_that_kills_its_dask_worker_fails(scheduler):
    from distributed import get_worker

    from mixvox.corpus.cluster import run_on_cluster
    from mixvox.corpus.task import Task

    def run_task(task, threads):
        if task.source.name == "fatal":
            worker = get_worker()
            # To the scheduler, a closed connection is the same as a worker that has died.
            worker.loop.add_callback(worker.batched_stream.abort)
        return task.source.name

    tasks = [Task(Path(name)) for name in ("a", "b", "fatal", "c")]
    # The large task count puts all the tasks in one batch.
    results = {task.source.name: result for task, result in run_on_cluster(run_task, tasks, 10_000, scheduler)}
    assert "fatal: it killed the workers" in results.pop("fatal")
    assert results == {name: name for name in "abc"}


@pytest.mark.parametrize(
    ("package", "expected_message"), [(None, "has no mixvox"), (mixvox.cli.__spec__, "has mixvox")]
)
def test_mismatched_installation_on_cluster_prints_one_line(package, expected_message, scheduler, monkeypatch):
    import importlib.util

    from mixvox.corpus import cluster

    cluster._get_local_installation()  # This caches the real installation before `find_spec` is patched.
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: package if name == "mixvox" else find_spec(name, *rest)
    )
    result = CliRunner().invoke(cli.mixvox, f"verify . --scheduler {scheduler}")
    (message,) = result.output.splitlines()
    assert result.exit_code == 1 and expected_message in message
