import gc
import os
import shutil
import tempfile

import hypothesis
import pytest

# Set before JAX starts, and inherited by the processes that tests start. Tests of sharding need
# several devices. Most time goes into compiling, so that is done plainly, and once for all workers.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
OWN_CACHE = None if "JAX_COMPILATION_CACHE_DIR" in os.environ else tempfile.mkdtemp("jaxrl-tests")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", OWN_CACHE or "")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    from jaxrl.build import runtime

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
