import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from jaxrl.accel.cpu import inlining, jit_small
from jaxrl.core.jaxprs import nested
from tests.accel.cpu.cases import CASES, REAL
from tests.compiler import AS_FOR_USERS, users_environment

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only for CPUs")


def compiled(function, *args):
    result = jit_small(function, args, 0).lower(*args).compile(AS_FOR_USERS)
    assert "xla_cpu_small_call" in result.as_text()
    return result


def of_the_rest(a, b):
    """What a kernel may hold, and has no rule in NumPy."""
    key, whole = jax.random.key(jnp.int32(a[0, 0, 0])), jnp.int32(8 * a)
    return [
        [f(a) for f in (lax.ceil, lax.floor, lax.round, lax.cos, lax.sin, lax.erf, lax.erfc)],
        [f(a, b) for f in (lax.atan2, lax.nextafter, lambda a, b: jnp.abs(a) ** b)],
        [f(a, 1) for f in (jnp.argmin, jnp.prod, jnp.flip, lax.cummax, lax.cummin, lax.cumprod)],
        [f(whole, 2) for f in (lax.shift_left, lax.shift_right_logical, lax.bitwise_xor)],
        [whole >> 1, lax.clamp(-1.0, a, b), jnp.isfinite(a), jnp.pad(a, 1), jnp.tile(a, 2)],
        [a[whole[0, 0] % 2], lax.dynamic_update_slice(a, b[:1], whole[0, 0, :3])],
        lax.optimization_barrier(a),
        jax.jvp(jnp.tanh, (a,), (b,)),
        jax.random.normal(jax.random.split(jax.random.fold_in(key, 1))[0], (3,)),
        jax.random.key_data(jax.random.wrap_key_data(jax.random.key_data(key))),
        jax.grad(jax.checkpoint(lambda a: (jax.nn.relu(a[0] @ b[0].T) * a.sum()).sum()))(a),
        lax.platform_dependent(a, cpu=jnp.negative, default=jnp.positive),
    ]


def test_every_primitive_that_a_kernel_may_hold_gives_what_plain_xla_does():
    cases = [*CASES, (of_the_rest, REAL)]

    def function(values):
        return [f(*pair) for (f, _), pair in zip(cases, values, strict=True)]

    values = [tuple(pair) for _, pair in cases]
    traced = jax.jit(function).trace(values)
    untested = inlining.IN_KERNEL - {e.primitive.name for e in nested(traced.jaxpr.eqns)}
    assert untested == ({"one_minus_square"} if jax.__version_info__ < (0, 11) else set())
    results = compiled(function, values)(values), traced.lower().compile()(values)
    for found, right in zip(*map(jax.tree.leaves, results), strict=True):
        tolerance = 1e-5 * (right.dtype.kind == "f")
        np.testing.assert_allclose(found, right, tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.convolve(x[0], x[1]), [0, 2, 2]),
        (lambda x: jnp.linalg.solve(x, x[1]), [-1, 1]),
        (lambda x: lax.top_k(x[1], 1)[0], [2]),
        (lambda x: jnp.fft.rfft(x[1]).real, [2, -2]),
        (lambda x: jax.pure_callback(np.negative, jax.typeof(x[1]), x[1]), [0, -2]),
        (lambda x: jnp.dot(*jnp.bfloat16(x), preferred_element_type=jnp.float32), 2),
        (lambda x: jnp.int32(x) @ jnp.int32(x[1]), [2, 4]),
    ],
    ids=["convolution", "library", "top_k", "fft", "callback", "bfloat16", "integers"],
)
def test_what_a_kernel_cannot_hold_is_left_to_plain_xla(function, expected):
    def looped(x):
        return lax.map(function, x[None])[0]

    x = np.float32([[1, 1], [0, 2]])
    lowered = jit_small(looped, (x,), 0).lower(x)
    assert "xla_cpu_small_call" not in lowered.as_text()
    assert lowered.compile()(x).tolist() == expected


def test_a_function_is_traced_once_and_much_work_is_not_inlined():
    x, traces = np.ones((2, 2), np.float32), []
    assert compiled(lambda x: traces.append(1) or x @ x, x)(x).tolist() == [[2, 2], [2, 2]]
    assert traces == [1]
    assert "small_call" not in jit_small(lambda x: x @ x, (x,), 1e7).lower(x).as_text()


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
        "from jaxrl.plan import runtime; runtime.set_cpu_flags()\n"
        "from jaxrl.accel.cpu import inlining; print(inlining.available())"
    )
    late = subprocess.check_output(
        [sys.executable, "-c", script], env=users_environment(), timeout=120
    )
    assert late.split() == [b"False"]


def test_the_flags_keep_the_in_place_operands_of_a_foreign_call_apart():
    def add_positions(_, results, *operands):
        for position, result in enumerate(results):
            np.asarray(result)[...] += position + 1

    def first(x):
        x = jnp.sin(x)
        call = buffer_callback(add_positions, [x] * 3, input_output_aliases={0: 0, 1: 1, 2: 2})
        return call(x, x, x)[0] + 1

    np.testing.assert_array_equal(jax.jit(first)(jnp.zeros(4)), 2)
