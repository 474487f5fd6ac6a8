"""Makes `os.fork` wait for any import or kernel compilation that is running in another thread.

A child inherits locks but not threads, so it would deadlock on a lock that another thread held during the fork.
"""

# The fork handler of `logging` takes a lock that compilation needs. Handlers run in the reverse order of registration,
# so importing it first makes this module's handler wait for compilation before that lock is taken.
import logging  # noqa: F401
import os
import threading
from importlib import import_module
from types import ModuleType
from typing import Protocol


class _Lock(Protocol):
    def acquire(self) -> object: ...

    def release(self) -> None: ...


_import_lock = threading.RLock()
_locks: list[_Lock] = [_import_lock]  # in acquisition order, which all threads must follow


def import_before_fork(module_name: str) -> ModuleType:
    """Import a module. A fork in another thread waits until it is complete."""
    with _import_lock:
        return import_module(module_name)


def hold_during_fork(lock: _Lock) -> None:
    """Make every later fork acquire `lock` first, and then release it in both the parent and the child."""
    with _import_lock:
        _locks.append(lock)


def _acquire_locks() -> None:
    for lock in _locks:
        lock.acquire()


def _release_locks() -> None:
    for lock in _locks[::-1]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
