"""The exceptions for invalid input, as opposed to bugs. The command line prints each as one line."""

from collections.abc import Iterator
from contextlib import contextmanager


class MixvoxError(ValueError):
    """An input, file or setting that mixvox cannot use. The message gives the cause."""


class DamagedError(MixvoxError):
    """Coded data that is corrupt, truncated or otherwise invalid."""


class NotAudioError(MixvoxError):
    """A file that is not recognised as audio at all, as opposed to an audio file that cannot be read."""


@contextmanager
def prefix_errors(file_name: object) -> Iterator[None]:
    """Prefix the message of any `MixvoxError` raised in the `with` block with `file_name`, unless that is None."""
    try:
        yield
    except MixvoxError as error:
        if file_name is not None:
            error.args = (f"{file_name}: {error}",)
        raise


def format_error(error: BaseException) -> str:
    """Return an error's message and its notes as one line."""
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        message = "out of memory" if isinstance(error, MemoryError) else str(error)
    return "; ".join([message, *getattr(error, "__notes__", ())])
