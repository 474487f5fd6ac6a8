"""The cache of compiled kernels never returns stale code, and never fails a job."""

import errno
import importlib
import os
import shutil
import subprocess
import sys
import tomllib
from collections import namedtuple
from pathlib import Path

import numba
import pytest

import mixvox
from mixvox.kernels import elementary
from mixvox.kernels.compiler import cache, jit
from mixvox.kernels.compiler.callees import Kernel

PACKAGE = Path(mixvox.__file__).parent


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def create_fresh_kernel(decorator=jit.compile_inlined):
    """Return a kernel with nothing compiled in memory, as in a new process."""
    return decorator(elementary.clamp_float32.py_func)


def was_cached(kernel, arguments=(0.5, 0.75, 1.5)):
    assert kernel(*arguments) == max(arguments[:2])
    return bool(kernel.stats.cache_hits)


def list_cache_files(cache_directory):
    return [path for path in cache_directory.rglob("*") if path.is_file()]


def test_caller_is_recompiled_when_callee_changes_in_read_only_installation(tmp_path):
    package = tmp_path / "mixvox"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__", "shipped"))
    for directory in (package, package / "dsp", package / "models"):
        (directory / "__pycache__").touch()  # a file of this name prevents even root from creating the directory
    kernel = "from mixvox.kernels.compiler.jit import compile_strict\n{}\n@compile_strict\ndef {}():\n    return {}\n"
    (package / "models" / "caller.py").write_text(kernel.format("from mixvox.dsp.callee import f", "g", "f()"))
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}

    def run_with_callee_value(value):
        callee = package / "dsp" / "callee.py"
        callee.write_text(kernel.format("", "f", value))
        os.utime(callee, (0, 0))  # as in a container image
        script = "from mixvox.models.caller import g; print(g(), len(g.stats.cache_hits))"
        command = [sys.executable, "-B", "-c", script]  # the bytecode cache relies on modification times
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | home, text=True)
        return dict(zip(("value", "hits"), map(int, output.split()), strict=True))

    assert run_with_callee_value(1) == {"value": 1, "hits": 0}
    assert run_with_callee_value(1) == {"value": 1, "hits": 1}
    assert run_with_callee_value(2) == {"value": 2, "hits": 0}


def test_cache_keeps_both_signatures_when_processes_write_concurrently(cache_directory, monkeypatch):
    def capture_renames(*arguments):
        """Compile, and return the renames that would make the result visible, without performing them."""
        deferred_renames = []
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "replace", lambda source, target: deferred_renames.append((Path(target), Path(source).read_bytes()))
            )
            create_fresh_kernel()(*arguments)
        return deferred_renames

    floats, integers = capture_renames(0.5, 0.75, 1.5), capture_renames(0.5, 0, 1)
    for path, data in integers[:1] + floats + integers[1:]:
        path.write_bytes(data)
    assert was_cached(create_fresh_kernel())
    assert was_cached(create_fresh_kernel(), (0.5, 0, 1))


@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:900] + bytes(900) + data[1800:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_entry_is_a_miss_and_is_replaced(cache_directory, corrupt_data):
    assert not was_cached(create_fresh_kernel())
    for path in list_cache_files(cache_directory):
        path.write_bytes(corrupt_data(path.read_bytes()))
    assert not was_cached(create_fresh_kernel())
    assert was_cached(create_fresh_kernel())


def test_kernel_runs_and_leaves_no_file_when_disk_is_full(cache_directory, monkeypatch):
    def fail_to_write(stream, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("mixvox.files.output._CompleteWriter.write", fail_to_write)
    assert not was_cached(create_fresh_kernel())
    assert not list_cache_files(cache_directory)


def test_entry_is_a_miss_when_options_or_processor_differ(cache_directory, monkeypatch):
    assert not was_cached(create_fresh_kernel())
    assert not was_cached(create_fresh_kernel(jit.compile_fastmath_inlined))
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK)
        assert not was_cached(create_fresh_kernel())
    with monkeypatch.context() as patch:
        patch.setattr(type(elementary.clamp_float32.targetctx.codegen()), "magic_tuple", lambda _: "another processor")
        assert not was_cached(create_fresh_kernel())
    assert was_cached(create_fresh_kernel())


def test_cache_distinguishes_named_tuples_with_the_same_name(cache_directory):
    for fields in ("a b", "b a"):
        kernel = jit.compile_inlined(elementary.evaluate_polynomial.py_func)
        assert kernel(namedtuple("Pair", fields)(2.0, 3.0), 10.0) == 23
        assert not kernel.stats.cache_hits


def test_nothing_is_saved_when_sources_changed_after_import(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "_SOURCE_DIGEST", "as they were at import")
    assert not was_cached(create_fresh_kernel())
    assert not list_cache_files(cache_directory)


def test_cache_evicts_the_oldest_source_versions(cache_directory):
    for age in range(1, 20):
        (directory := cache_directory / "mixvox-kernels" / f"age-{age}").mkdir(parents=True)
        (directory / "kernel").touch()
        os.utime(directory, (1e9 - age, 1e9 - age))
    assert not was_cached(create_fresh_kernel())
    assert {path.name for path in cache_directory.glob("*/age-*")} == {
        f"age-{age}" for age in range(1, cache.MAX_SOURCE_VERSIONS)
    }
    assert was_cached(create_fresh_kernel())


def test_kernel_outside_the_package_is_not_cached(cache_directory):
    assert jit.compile_strict(lambda x: x + 1)(1) == 2
    assert not list_cache_files(cache_directory)


def test_source_digest_covers_every_layer_that_a_kernel_can_import():
    settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    packages = tuple(name for name in layers if (PACKAGE / name).is_dir())
    assert packages[-len(cache.PACKAGES) :] == cache.PACKAGES


def test_every_kernel_is_cached():
    paths = [path for path in PACKAGE.rglob("*.py") if "kernels.compiler" in path.read_text("utf-8")]
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    kernels = [value for value in values if isinstance(value, Kernel)]
    assert elementary.clamp_float32 in kernels
    assert [kernel for kernel in kernels if not isinstance(kernel._cache, cache.KernelCache)] == []
