import gc

import jax
import pytest

from jaxrl import kernels


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These tests spend their time tracing and compiling, and run each program once or twice."""
    optimisations_off = jax.config.read("jax_disable_most_optimizations")
    thresholds = gc.get_threshold()
    jax.config.update("jax_disable_most_optimizations", kernels.interpreted())
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)
    jax.config.update("jax_disable_most_optimizations", optimisations_off)
