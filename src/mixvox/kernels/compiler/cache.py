"""The disk cache of compiled kernels.

Numba's own cache is unsafe here. It checks only the file that defines a kernel, so it returns stale code after a callee
changes. Two processes that write at once can corrupt its index, and a truncated file raises an error.

This cache has a directory for each version of the sources. Each compiled signature is one file in it, whose name is a
digest of everything else that affects the generated code. Files are written atomically, and a wrong checksum is a miss.
"""

import hashlib
import os
import pickle
import shutil
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import compiler, serialize
from numba.core.caching import NullCache
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from mixvox.files.output import write_file

# The packages that may define kernels, and all that they import. A change to these, or to a top-level module,
# invalidates the cache.
PACKAGES = ("codecs", "quantizers", "entropy", "models", "dsp", "kernels", "files")
MAX_SOURCE_VERSIONS = 8  # several installations may share a cache directory
_PACKAGE_ROOT = Path(__file__).parents[2]
_CODEGEN_SETTINGS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _compute_source_digest() -> str:
    """Hash the contents of the sources, since wheels and containers reset modification times."""
    contents = hashlib.sha256()
    for path in sorted(
        [*_PACKAGE_ROOT.glob("*.py"), *(path for name in PACKAGES for path in (_PACKAGE_ROOT / name).rglob("*.py"))]
    ):
        with suppress(OSError):  # such as an editor's lock file, which is a dangling symbolic link
            contents.update(path.read_bytes())
    return _compute_digest(contents.digest(), sys.version, numba.__version__, llvmlite.__version__, np.__version__)


_SOURCE_DIGEST = _compute_source_digest()


def _list_cache_directories() -> list[Path]:
    """Return the cache directories. All of them are searched, and new entries go to the first writable one."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "mixvox-kernels"]
    return [_PACKAGE_ROOT / "__pycache__" / "kernels", Path(user_cache_dir("mixvox", appauthor=False)) / "kernels"]


def is_cacheable(function: Callable[..., Any]) -> bool:
    """Return whether the source digest determines the code of `function`. It omits a closure's variables."""
    module = function.__module__.split(".")
    in_packages = module[0] == "mixvox" and module[1] in PACKAGES
    return in_packages and function.__closure__ is None and Path(function.__code__.co_filename).is_file()


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one kernel, with the two methods that Numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, object]) -> None:
        self._function, self._options = function, options

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._get_file_name(signature, context.codegen())
        for cache_directory in _list_cache_directories():
            if (data := _read_entry(cache_directory / _SOURCE_DIGEST / name)) is not None:
                stored_signature, parts = pickle.loads(data)
                if stored_signature == signature:  # two NamedTuple classes may have the same repr
                    # Numba would import all of its compiler here, which is half of a short command's time.
                    # Code that works on numbers and arrays needs only its allocator.
                    rtsys.initialize(context)
                    return compiler.CompileResult._rebuild(context, *parts)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            warnings.warn(f"{self._function.__name__} embeds a memory address, so it cannot be cached", stacklevel=1)
            return
        if _compute_source_digest() != _SOURCE_DIGEST:  # the sources changed after import, so the code may be stale
            return
        name, data = self._get_file_name(signature, result.codegen), serialize.dumps((signature, result._reduce()))
        for cache_directory in _list_cache_directories():
            with suppress(OSError):  # if it is read-only or full, the next process compiles again
                _write_entry(cache_directory / _SOURCE_DIGEST / name, data)
                _evict_old_versions(cache_directory)
                return

    def _get_file_name(self, signature: Any, codegen: Any) -> str:
        function, processor = self._function, codegen.magic_tuple()
        settings = [getattr(numba.config, name) for name in _CODEGEN_SETTINGS]
        key = _compute_digest(function.__module__, function.__qualname__, self._options, signature, processor, settings)
        return f"{function.__name__}-{key}"


def _compute_checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _read_entry(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if checksum == _compute_checksum(path, data) else None


def _write_entry(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, _compute_checksum(path, data) + data)


def _evict_old_versions(cache_directory: Path) -> None:
    for directory in sorted(cache_directory.iterdir(), key=os.path.getmtime)[:-MAX_SOURCE_VERSIONS]:
        shutil.rmtree(directory, ignore_errors=True)
