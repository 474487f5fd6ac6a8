"""Tests that no error, signal or fork loses a live recording, whose input cannot be read a second time."""

import errno
import io
import os
import signal
import socket
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from commands import list_file_names
from recordings import RATE, SPEECH, encode_with_soundfile
from test_processes import MIXVOX, is_blocked_on_stdin, start_process, wait_until

import mixvox

SETTINGS = {"codec": "mlt", "block_seconds": 1}
PCM = (SPEECH * 32768).astype("<i2").tobytes()
ENCODE_STDIN_COMMAND = "encode - -o call.mxv --codec mlt --block-seconds 1 --raw-coding s16le --raw-rate 16000"


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    """Change to `tmp_path`, and populate the kernel cache so that no subprocess has to compile."""
    monkeypatch.chdir(tmp_path)
    mixvox.decode(mixvox.encode(SPEECH[:999], RATE, **SETTINGS))


def run_program(body, **keywords):
    """Run `body` in a new interpreter, where `speech`, `rate` and `settings` are defined."""
    program = f"""import os, sys, threading, time, mixvox.kernels.compiler.jit, soundfile
speech, rate = soundfile.read({str(Path(__file__).parent.parent / "examples/speech.wav")!r})
settings = {SETTINGS!r}
{body}"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=90, **keywords)


def count_salvaged_frames(path):
    """Return how many frames can be salvaged from an unfinished file, or 0 if it is complete or unreadable."""
    try:
        with pytest.warns(UserWarning, match="truncated|index is damaged"):
            return len(mixvox.read(path, salvage=True)[0])
    except mixvox.MixvoxError, FileNotFoundError, pytest.fail.Exception:
        return 0


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("frame_count", [4000, len(SPEECH)])
def test_exception_preserves_complete_partial_file_that_next_writer_does_not_replace(frame_count, threads):
    Path("call.mxv").write_bytes(b"old")
    for name in ("call.mxv.partial", "call.mxv.2.partial"):
        with (
            pytest.raises(ConnectionError) as caught,
            mixvox.Writer("call.mxv", RATE, threads=threads, **SETTINGS) as writer,
        ):
            writer.write(SPEECH[:frame_count])
            raise ConnectionError
        assert name in caught.value.__notes__[0]
    expected = mixvox.encode(SPEECH[:frame_count], RATE, **SETTINGS)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {
        "call.mxv": b"old",
        "call.mxv.partial": expected,
        "call.mxv.2.partial": expected,
    }


def test_invalid_chunk_preserves_earlier_audio():
    writer = mixvox.Writer("call.mxv", RATE, **SETTINGS)
    writer.write(SPEECH)
    with pytest.raises(mixvox.MixvoxError, match=r"call\.mxv\.partial"):
        writer.write([np.nan])
    with pytest.raises(mixvox.MixvoxError, match="incomplete"):
        writer.close()
    assert mixvox.info("call.mxv.partial").frames == len(SPEECH)


@pytest.mark.parametrize("frame_count", [4000, len(SPEECH)])
def test_exception_leaves_file_object_incomplete_but_salvageable(frame_count):
    with pytest.raises(ConnectionError), mixvox.Writer(stream := io.BytesIO(), RATE, **SETTINGS) as writer:
        writer.write(SPEECH[:frame_count])
        raise ConnectionError
    assert count_salvaged_frames(stream) == frame_count


def test_abort_or_exception_before_first_write_leaves_no_file():
    with mixvox.Writer("call.mxv", RATE, **SETTINGS) as writer:
        writer.write(SPEECH)
        writer.abort()
    with pytest.raises(ConnectionError), mixvox.Writer("call.mxv", RATE):
        raise ConnectionError
    assert not list_file_names(".")


def test_failed_rename_preserves_partial_file():
    with (
        pytest.raises(IsADirectoryError, match=r"call\.mxv\.partial"),
        mixvox.Writer("call.mxv", RATE, **SETTINGS) as writer,
    ):
        writer.write(SPEECH)
        Path("call.mxv").mkdir()
    assert mixvox.info("call.mxv.partial").frames == len(SPEECH)


@pytest.mark.parametrize("last_statement", ["", "del writer"])
def test_unclosed_writer_preserves_audio_and_warns(last_statement):
    result = run_program(
        f"writer = mixvox.Writer('call.mxv', rate, threads=4, **settings)\nwriter.write(speech)\n{last_statement}"
    )
    assert "never closed" in result.stderr and "call.mxv.partial" in result.stderr
    assert list_file_names(".") == {"call.mxv.partial"} and len(mixvox.read("call.mxv.partial")[0]) == len(SPEECH)


def test_worker_threads_write_blocks_between_calls():
    with mixvox.Writer("call.mxv", RATE, threads=16, **SETTINGS) as writer:
        writer.write(np.tile(SPEECH, 3))
        running_process_stub = type("Process", (), {"poll": lambda: None, "kill": lambda: None})
        wait_until(
            running_process_stub, lambda: count_salvaged_frames("call.mxv.partial") >= 3 * len(SPEECH) - 1.5 * RATE
        )


@pytest.mark.parametrize(
    ("signal_number", "data"),
    [
        (signal.SIGINT, PCM),
        (signal.SIGTERM, encode_with_soundfile("WAV")[:40] + b"\xff" * 4 + PCM),
        (signal.SIGHUP, encode_with_soundfile("AU")),
    ],
    ids=["raw", "wav", "spooled"],
)
def test_signal_completes_piped_recording(signal_number, data):
    with start_process(ENCODE_STDIN_COMMAND, stdin=subprocess.PIPE) as process:
        process.stdin.write(data)
        process.stdin.flush()
        wait_until(process, lambda: is_blocked_on_stdin(process))
        process.send_signal(signal_number)
        assert process.wait(60) == -signal_number
        assert f"ended by {signal_number.name}" in process.stderr.read().decode()
    assert list_file_names(".") == {"call.mxv"} and len(mixvox.read("call.mxv")[0]) == len(SPEECH)


def test_kill_leaves_piped_recording_salvageable():
    with start_process(ENCODE_STDIN_COMMAND, stdin=subprocess.PIPE) as process:
        process.stdin.write(PCM)
        process.stdin.flush()
        wait_until(process, lambda: count_salvaged_frames("call.mxv.partial") >= len(SPEECH) - 1.5 * RATE)
        process.kill()
    assert list_file_names(".") == {"call.mxv.partial"}


@pytest.mark.parametrize("file_format", ["FLAC", "OGG", "AU"])
def test_kill_preserves_spooled_input_when_format_requires_seeking(file_format):
    data, spool_path = encode_with_soundfile(file_format), Path("call.mxv.input.partial")
    with start_process("encode - -o call.mxv", stdin=subprocess.PIPE) as process:
        process.stdin.write(data)
        process.stdin.flush()
        wait_until(process, lambda: spool_path.exists() and spool_path.read_bytes() == data)
        process.kill()
    assert list_file_names(".") == {spool_path.name} and spool_path.read_bytes() == data
    subprocess.run([*MIXVOX, "encode", spool_path, "-o", "call.mxv", "--codec", "mlt"], check=True)
    assert mixvox.info("call.mxv").frames == len(SPEECH)


def test_failure_preserves_spooled_input_unless_it_is_not_audio():
    command = [*MIXVOX, "encode", "-", "-o", "call.mxv", "--track", "2"]
    run_encoder = partial(subprocess.run, command, capture_output=True)
    assert run_encoder(input=b"A transcript.\n" * 999).returncode == 1 and not list_file_names(".")
    result = run_encoder(input=encode_with_soundfile("FLAC"))
    assert result.returncode == 1 and b"call.mxv.input.partial" in result.stderr
    assert Path("call.mxv.input.partial").read_bytes() == encode_with_soundfile("FLAC")


def test_read_error_completes_piped_recording():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        with server.accept()[0] as receiver:
            process = start_process(ENCODE_STDIN_COMMAND, stdin=receiver)
        sender.sendall(PCM)
        wait_until(process, lambda: count_salvaged_frames("call.mxv.partial"))
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closing now sends a TCP RST
    assert os.strerror(errno.ECONNRESET) in process.communicate(timeout=60)[1].decode()
    assert process.returncode == 1 and mixvox.info("call.mxv").frames == len(SPEECH)


def test_forked_child_ignores_parents_writer_and_resumes_blocks_generator():
    result = run_program("""
with mixvox.Writer("call.mxv", rate, threads=4, **settings) as writer:
    writer.write(speech)
    if not os.fork():
        sys.exit()
    os.wait()
    writer.write(speech)
expected = mixvox.read("call.mxv")[0]
blocks = mixvox.blocks("call.mxv", 1000, threads=4)
next(blocks)
child = os.fork()
assert [sample for block in blocks for sample in block] == list(expected[1000:])
sys.exit(child and os.wait()[1] != 0)
""")
    assert result.returncode == 0, result.stderr
    assert list_file_names(".") == {"call.mxv"} and mixvox.info("call.mxv").frames == 2 * len(SPEECH)


def test_fork_waits_for_compilation_in_another_thread():
    result = run_program("""
import signal
from mixvox.kernels.compiler.jit import register_first_compilation_callback, compile_strict

def add_one(x):
    return x + 1

has_started = threading.Event()
register_first_compilation_callback(lambda: (has_started.set(), time.sleep(0.5)))
threading.Thread(target=compile_strict(add_one), args=[1]).start()
has_started.wait()
if not os.fork():
    signal.alarm(30)
    os._exit(compile_strict(add_one)(1.5) != 2.5)
sys.exit(os.wait()[1] != 0)
""")
    assert result.returncode == 0, result.stderr


def test_kernels_compile_with_numba_disabled():
    result = run_program(
        "import numpy\nprint(mixvox.kernels.compiler.jit.compile_strict(lambda n: numpy.ones(n).sum() + min(n, 1))(3))",
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    assert result.stdout == "4.0\n", result.stderr


def test_encode_command_succeeds_with_closed_stderr():
    Path("a.wav").write_bytes(encode_with_soundfile("WAV")[:-999])  # truncation causes a warning
    subprocess.run([*MIXVOX, "encode", "a.wav", "--codec", "mlt"], preexec_fn=partial(os.close, 2), check=True)
    assert mixvox.read("a.mxv")[1] == RATE
