import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl.ops import inlining

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only for CPUs")


def compiled(function, *args):
    jitted = jax.jit(inlining.inlined(function), compiler_options=inlining.OPTIONS)
    return jitted.lower(*args).compile()


@pytest.mark.parametrize("members", [(), (2,)])
def test_products_of_every_width_and_their_gradients_are_exact(members):
    """Whole numbers, so that a column that is missed or added twice cannot hide in rounding."""
    random = np.random.default_rng(0)
    widths = (1, 2, 3, 5, 12, 24, 40, 56, 84, 120, 135)
    shapes = [(m, k, n) for n in widths for m, k in [random.choice([1, 2, 7, 17, 130], 2)]]
    cases = [
        [np.float32(random.integers(-4, 5, (*members, *s))) for s in ((m, k), (k, n), (m, n))]
        for m, k, n in shapes
    ]

    def both_ways(x, weights, flow):
        y, backward = jax.vjp(jnp.matmul, x, weights)
        return y, *backward(flow)

    results = compiled(lambda cases: [both_ways(*case) for case in cases], cases)(cases)
    for (x, weights, flow), found in zip(cases, results, strict=True):
        for pair in zip(found, (x @ weights, flow @ weights.mT, x.mT @ flow), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_loops_branches_scatters_and_unused_arguments_keep_their_meaning():
    def function(x, rows, unused):
        def step(_, x):
            x = jnp.sort(x.at[rows].add(1.0), 0)
            return lax.cond(x.sum() > 5, lambda: x @ jnp.eye(2)[::-1], lambda: x * 2)

        return lax.fori_loop(0, 2, step, x) + 0 * unused.astype(jnp.int32), rows

    args = (np.float32([[1, 0], [0, 0], [0, 0]]), np.int32([0, 2]), np.float32(3))
    found, rows = compiled(function, *args)(*args)
    assert (found.tolist(), rows.tolist()) == ([[1, 1], [2, 2], [3, 5]], [0, 2])


def test_it_knows_whether_xla_has_read_its_flags():
    assert inlining.available()
    script = (
        "import jax; jax.jit(lambda x: x + 1)(1)\n"
        "from jaxrl.build import runtime; runtime.set_cpu_flags()\n"
        "from jaxrl.ops import inlining; print(inlining.available())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    late = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)
    assert late.split() == [b"False"]
