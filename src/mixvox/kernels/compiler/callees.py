"""Faster compilation of kernels that call other kernels. It takes two thirds of Numba's default time.

By default Numba optimises each callee, generates its machine code and a Python wrapper, and repeats that for each
literal argument. None of that output is used, because the callee's LLVM IR is linked into its caller and optimised
there. These subclasses of Numba's internals skip those steps.
"""

from functools import cached_property
from typing import Any

from numba.core import codegen, compiler, config, registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.types.misc import unliteral


class Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    """The dispatcher that Python calls. When another kernel calls it, Numba receives a `_Callee` instead."""

    def compile(self, signature: Any) -> Any:
        # Kernels use intrinsics, so they cannot run as Python.
        # NUMBA_DISABLE_JIT must not apply to Numba's helpers either.
        with global_compiler_lock:
            is_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
            try:
                return super().compile(signature)
            finally:
                config.DISABLE_JIT = is_disabled

    # CPython allocates stack frames in 16 KiB chunks, and maps and unmaps a chunk whenever a call crosses its end. That
    # takes a tenth of the time of nested compilation. One large frame forces a chunk with spare capacity.
    compile.__code__ = compile.__code__.replace(co_stacksize=1 << 16)

    @cached_property
    def _callee(self) -> Any:
        return _Callee(self.py_func, targetoptions=self.targetoptions, pipeline_class=_CalleeCompiler)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._callee)


class _Callee(registry.CPUDispatcher):  # type: ignore[misc]
    """A dispatcher that compiles to unoptimised LLVM IR only, once for all literal values of its arguments."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        keywords = {name: unliteral(value_type) for name, value_type in dict(keywords).items()}
        return super().get_call_template(tuple(map(unliteral, arguments)), keywords)

    def add_overload(self, result: Any) -> None:
        """Register `result` under a placeholder entry point: it has no machine code, and callers only need a key."""
        self.overloads[result.signature.args] = result = result._replace(entry_point=object())
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])


class _CalleeCompiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        self.state.flags.no_compile = self.state.flags.no_cpython_wrapper = True
        self.state.library = _UnoptimizedLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


class _UnoptimizedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
