"""The decorators that compile kernels. Every kernel is cached on disk and releases the GIL.

A *strict* kernel keeps the order of its floating-point operations. A *fastmath* kernel may reorder and fuse them.
Only module-level functions in `cache.PACKAGES` are cached.

Numba does not check array bounds, so callers validate sizes and indices before they call a kernel.
"""

from collections.abc import Callable
from typing import Any, cast

from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from mixvox.forking import hold_during_fork
from mixvox.kernels.compiler import cache
from mixvox.kernels.compiler.callees import Kernel

_COMMON_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}

hold_during_fork(global_compiler_lock)


def _create_kernel[Function: Callable[..., Any]](
    function: Function, *, is_fastmath: bool = False, **options: bool | str
) -> Function:
    kernel = Kernel(function, targetoptions={"fastmath": is_fastmath and _FASTMATH_FLAGS, **_COMMON_OPTIONS, **options})
    if cache.is_cacheable(function):
        kernel._cache = cache.KernelCache(function, {"is_fastmath": is_fastmath, **options})
    return cast(Function, kernel)


def compile_strict[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with IEEE order, which any kernel that determines how bits are parsed requires.

    The result is the same on every machine if the kernel uses only integers, stored tables and + − × ÷ √.
    """
    return _create_kernel(function)


def compile_inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small strict helper that LLVM always inlines into its callers."""
    return _create_kernel(function, forceinline=True)


def compile_inlined_view[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a strict helper that returns an array view. Numba inlines it, so a non-allocating kernel may call it."""
    return _create_kernel(function, inline="always")


def compile_nonallocating[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a strict kernel that allocates no array, and so avoids reference counting on every call."""
    return _create_kernel(function, _nrt=False)


def compile_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with reordered and fused arithmetic. Use this only for analysis, and for synthesis after parsing."""
    return _create_kernel(function, is_fastmath=True)


def compile_fastmath_nonallocating[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a fastmath kernel that allocates no array."""
    return _create_kernel(function, is_fastmath=True, _nrt=False)


def compile_fastmath_inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small fastmath helper that LLVM always inlines into its callers."""
    return _create_kernel(function, is_fastmath=True, forceinline=True)


def register_first_compilation_callback(callback: Callable[[], None]) -> None:
    """Call `callback` once, when this process first compiles a kernel that is not in the cache."""

    class Listener(event.Listener):  # type: ignore[misc]
        was_called = False

        def on_start(self, _: object) -> None:
            if not self.was_called:
                self.was_called = True
                callback()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Listener())
