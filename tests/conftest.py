"""Fixtures that make the entire test session faster. No result depends on them."""

import sys

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def limit_blas_threads():
    """Use one BLAS thread, because on a busy machine additional threads spend most of their time busy-waiting."""
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True, scope="session")
def cache_bytecode_of_subprocesses(tmp_path_factory):
    """Give subprocesses a bytecode cache if it is disabled, or each would recompile every library that it imports."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield
