"""Every change that the commands make to their process: signal handlers, the allocator, the collector and BLAS threads.

The library changes none of these, because it runs in a process that belongs to its caller.
"""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn, cast

from mixvox.files import atomic_file
from mixvox.files.live_input import LiveInput
from mixvox.files.streams import can_seek, is_special_file

_MMAP_THRESHOLD_BYTES = 24 << 20
_DEFERRED_GC_THRESHOLD = 1_000_000  # net allocations before the first collection
_WORKER_CLEANUP_TIMEOUT_SECONDS = 1
_WORKER_EXIT_TIMEOUT_SECONDS = 5

_live_input: LiveInput | None = None  # While this is set, the first signal ends the input instead of the process.
_received_signal: int | None = None  # the signal that ended `_live_input`


def configure_process(on_interrupt: Callable[[], None]) -> None:
    """Set up the main process of a command. `on_interrupt` is called just before a signal terminates it."""
    _repair_standard_streams()
    os.environ["PYTHONSAFEPATH"] = "1"  # Otherwise a spawned worker imports modules from the working directory.
    atexit.register(gc.freeze)  # Otherwise the final garbage collection traverses all of Numba's objects.
    # Freeing a large allocation raises glibc's mmap threshold to its size, so that smaller ones are then reused from
    # the heap. This saves 10% of the time of a long decode.
    bytes(_MMAP_THRESHOLD_BYTES)
    # After Ctrl-C, multiprocessing's resource tracker frees the workers' semaphores, and would warn about it.
    os.environ["PYTHONWARNINGS"] = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker".lstrip(",")
    _install_signal_handlers(on_interrupt)


def configure_worker() -> None:
    """Set up a worker process, so that it removes its temporary files and exits on a signal or with its parent."""
    import multiprocessing
    import threading

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    _install_signal_handlers()
    threading.Thread(target=exit_with_parent, daemon=True).start()


def limit_blas_threads() -> None:
    """Default to one BLAS thread, since blocks and files already run in parallel. Call it before importing NumPy."""
    for library in ("OPENBLAS", "MKL", "OMP"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")


def defer_garbage_collection(source: Path) -> None:
    """Raise the collector's threshold, unless `source` is a directory.

    Importing Numba creates many objects and no garbage, and traversing them slows a short job by 20%. A directory job
    needs the collector, because nothing else ends the threads that PyAV starts for each FLAC output.
    """
    if not source.is_dir():
        gc.set_threshold(_DEFERRED_GC_THRESHOLD)


def open_live_input(source: Path) -> BinaryIO | None:
    """Return `source` as a stream if it is a pipe or a device, and otherwise None.

    The first signal then ends that stream instead of the process, so that the recording can be completed.
    """
    global _live_input
    if source == Path("-"):
        if can_seek(sys.stdin.buffer):
            return None
        _live_input = LiveInput(sys.stdin.fileno(), sys.stdin.name)
    elif is_special_file(source):
        _live_input = LiveInput(os.open(source, os.O_RDONLY | getattr(os, "O_BINARY", 0)), str(source))
    else:
        return None
    return cast(BinaryIO, _live_input)


def exit_after_recording() -> NoReturn:
    """Terminate by the signal that ended the live input, so that a shell loop stops too. Without one, exit with 1."""
    if _received_signal:
        _terminate_by_signal(_received_signal)
    sys.exit(1)


def _repair_standard_streams() -> None:
    """Reopen any closed standard stream on the null device, and make standard output buffered.

    An output file would otherwise reuse the closed descriptor, and messages would then be written into it.
    """
    # Standard input and output are opened in the opposite direction, so that using them is still an error.
    flags_by_stream = {"stdin": os.O_WRONLY, "stdout": os.O_RDONLY, "stderr": os.O_WRONLY}
    for descriptor, (name, flags) in enumerate(flags_by_stream.items()):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, flags), descriptor)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115
    if isinstance(sys.stdout.buffer, io.RawIOBase):  # With PYTHONUNBUFFERED, a short write would go unnoticed.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(sys.stdout.buffer), sys.stdout.encoding, sys.stdout.errors)


def _install_signal_handlers(on_interrupt: Callable[[], None] = lambda: None) -> None:
    """On SIGINT, SIGTERM or SIGHUP, remove the temporary files, stop the workers, and terminate by that signal.

    The handler does not raise `KeyboardInterrupt`, because PyAV discards some exceptions and treats others as the end
    of its input.
    """

    def handle_signal(signal_number: int, _frame: object) -> None:
        global _received_signal
        if _live_input is not None and _received_signal is None:
            _received_signal = signal_number
            _live_input.request_stop(signal.Signals(signal_number).name)
            return
        try:
            atomic_file.discard_temporary_files()
            multiprocessing = sys.modules.get("multiprocessing")
            for worker in multiprocessing.active_children() if multiprocessing else []:
                if sys.platform == "win32":  # There `terminate` gives a worker no time to remove its own files.
                    worker.join(_WORKER_CLEANUP_TIMEOUT_SECONDS)
                worker.terminate()
                worker.join(_WORKER_EXIT_TIMEOUT_SECONDS)
            if not (multiprocessing and multiprocessing.parent_process()):
                on_interrupt()
        finally:
            _terminate_by_signal(signal_number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # Windows has no SIGHUP. A signal that was inherited as ignored, as under nohup, stays ignored.
        if (signal_number := getattr(signal, name, None)) and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)


def _terminate_by_signal(signal_number: int) -> None:
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
