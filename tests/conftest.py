import gc
import importlib.util
import os
import shutil
import tempfile

import hypothesis
import pytest

from tests.compiler import QUICK_VARIABLES

# These are set before JAX starts, and the processes that tests start inherit them.
OWN_CACHE = None if "JAXRL_TESTS_CACHE" in os.environ else tempfile.mkdtemp("jaxrl-tests")
os.environ["XDG_CACHE_HOME"] = os.environ.setdefault("JAXRL_TESTS_CACHE", OWN_CACHE or "")
VARIABLES = QUICK_VARIABLES | {
    "JAX_NUM_CPU_DEVICES": "4",  # for the tests of sharding
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # All workers share one cache, which also keeps the smallest programs.
    "JAX_COMPILATION_CACHE_DIR": os.environ["XDG_CACHE_HOME"],
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
for name, value in VARIABLES.items():
    os.environ.setdefault(name, value)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# Without the kernels' package, the tests of the kernels cannot even be imported.
collect_ignore = [] if importlib.util.find_spec("jaxrl.accel.cuda") else ["accel/cuda"]


def pytest_configure():
    from jaxrl.plan import runtime

    runtime.set_cpu_flags()  # as in a process that jaxrl starts, so that the bits are equal
    gc.set_threshold(100_000)


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(OWN_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Each holds memory mappings, of which a process may have only so many."""
    yield
    import jax

    jax.clear_caches()
    gc.collect()


@pytest.fixture
def kept_programs(monkeypatch, tmp_path_factory):
    """Let a test's later runs load the programs of its first, although they hold the tests' code.

    That saves their tracing, and puts kept programs through whatever the test compares.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("kept")))
    monkeypatch.setattr("jaxrl.kept.trust.libraries_untouched", lambda: True)
    monkeypatch.setattr("jaxrl.kept.store._module_files", list)
    monkeypatch.setattr("jaxrl.plan.groups.CompileGroup.is_built_in", True)
