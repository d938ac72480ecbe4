import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl.kernels import Unsupported, backend, lanes
from tests.kernels.reference import assert_lowers, normal, plain

SAMPLES = 13  # short of a tile, so that loads and stores are masked
TABLE = np.float32([[3, 1, 4], [1, 5, 9]])


def in_kernel(function, *arrays):
    """What `jax.vmap(function)` gives, from a kernel."""
    program = lanes.trace(function, *lanes.one_of(arrays, 1))
    schedule, rows = lanes.Schedule(program.results, "it"), backend.Span(0, 16)

    def kernel(block, inputs, output):
        values = inputs[0].read(schedule.reads, rows) | inputs[1].read(schedule.reads)
        output.write(schedule.run(values, (rows.size,)), rows)

    inputs = (
        lanes.source(arrays, program.arguments, schedule.reads, (SAMPLES,)),
        lanes.source(program.captured, program.captured_words, schedule.reads),
    )
    shapes = lanes.sink(program.results, (SAMPLES,))
    output = backend.launch(kernel, inputs, shapes, (1,), backend.Resources(1))
    return lanes.assemble(program.results, (SAMPLES,), output)


def maths(m, i, key):
    x, y = m[0, 0], m[1, 1]
    names = "sin cos tan arctan sinh cosh arcsinh tanh exp exp2 expm1 cbrt floor ceil sign square"
    return (
        [getattr(jnp, name)(x) for name in names.split()],
        [f(jnp.abs(x)) for f in (jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, lax.rsqrt)],
        (x % y, x**-2, jnp.abs(x) ** y, jnp.arctan2(x, y), lax.clamp(-0.5, x, 0.5)),
        (jax.nn.sigmoid(x), jax.nn.softplus(x), jax.nn.relu(x), jax.grad(jnp.tanh)(x)),
    )


def edges(m, i, key):
    odd, half = jnp.log(m[0]), i[0] / 2
    return (
        (jnp.maximum(odd[0], 0), odd.min(), odd.argmax(), odd.argmin(), jnp.isfinite(odd)),
        (jnp.round(half), lax.round(half), 1 / -(0.0 * i[0]), (m[0, 0] * 1e10).astype(int)),
        (lax.div(i[0], i[1]), lax.rem(i[0], i[1]), i[0] // 3, i[0] % 3, ~i[0].astype(jnp.uint32)),
        (i[0] << 9 * i[1], i[0] >> 9 * i[1], lax.shift_right_logical(i[0], 9 * i[1])),
        (lax.bitcast_convert_type(m[0, 0], jnp.int32), i[0].astype(jnp.uint8), (i > 0).max()),
    )


def layout(m, i, key):
    return (
        (m.T[::-1, 1:], m.ravel()[::2], jnp.roll(m[0], 1), jnp.tile(i, 2), jnp.split(m, [1], 1)),
        (lax.pad(m[0], 7.0, [(-1, 2, 1)]), jnp.stack([m[0], m[1]], 1), jnp.eye(2) * i),
        (m.sum(0), m.prod(1), m.max(), m.argmax(0), (m > 0).any(1), (m > 0).all(0)),
        (m.cumsum(1), lax.cummax(m, 0, reverse=True), jax.nn.log_softmax(m[0])),
        (m @ TABLE.T, jnp.einsum("ab,ac->acb", m, m[:, :2]), jnp.einsum("ab,ab->b", m, m)),
    )


def indexing(m, i, key):
    table = jnp.asarray(TABLE)
    return (
        (m[i[0]], m[i[0], i[1]], m[:, i], table[1, i[0]], jnp.take(m[0], i)),
        (jnp.take_along_axis(m, i[:, None], 1), lax.dynamic_slice(m, i, (1, 2))),
        (m.at[i[0], i[1]].set(9.0), m.at[:, i].add(table[:, :2]), m[0].at[i].max(0.0, mode="clip")),
        (m.at[i[0]].multiply(2.0), lax.dynamic_update_slice(m, table[:1, :2], i)),
        jax.vmap(lambda row, at: row.at[at].set(0.0))(m, i),
    )


def control(m, i, key):
    def step(carry, x):
        return (carry[1] * m[1, 0] + x, carry[0]), (carry[0], x)

    return (
        lax.cond(i[0] > 0, jnp.sin, jnp.negative, m[0]),
        lax.switch(i[1], [jnp.sin, jnp.cos, jnp.abs], m[0, 0]),
        lax.scan(step, (0.0, 1.0), m[0], reverse=True),
        lax.fori_loop(0, 3, lambda t, x: x * m[0, t], 1.0),
        jax.checkpoint(jnp.sin)(m[0, 0]),
    )


def draws(m, i, key):
    first, second = jax.random.split(jax.random.fold_in(key, i[0]))
    return (
        lax.select(i[0] > 0, first, second),
        jax.random.bits(first, (3,)),
        jax.random.normal(second),
        jax.random.randint(key, (), 0, 7),
        jax.random.categorical(jax.random.key(i[1]), m[0]),
    )


def arrays():
    rng = np.random.default_rng(0)
    keys = jax.random.wrap_key_data(rng.integers(2**32, size=(SAMPLES, 2), dtype=np.uint32))
    indices = np.int32([np.arange(SAMPLES) - 6, rng.permutation(SAMPLES) % 7 - 2]).T
    return normal(rng, SAMPLES, 2, 3), indices, keys


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = jax.tree.leaves_with_path(plain(actual))
    for (path, a), b in zip(leaves, jax.tree.leaves(plain(expected)), strict=True):
        tolerance = 1e-5 if b.dtype == np.float32 else 0
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(path), strict=True)


@pytest.mark.parametrize("function", [maths, edges, layout, indexing, control, draws])
def test_matches_vmap(function):
    kernel = jax.jit(functools.partial(in_kernel, function))
    with jax.default_matmul_precision("highest"):
        assert_same(kernel(*arrays()), jax.jit(jax.vmap(function))(*arrays()))


@pytest.mark.parametrize("function", [maths, edges, draws])
def test_arithmetic_lowers(function):
    assert_lowers(functools.partial(in_kernel, function), *arrays())


def test_closes_over_traced_values_and_keys():
    key = jax.random.key(3)

    def run(mapper, m, gain):
        return mapper(lambda m: m[0] * gain + jax.random.uniform(key), m)

    arguments = arrays()[0], np.float32([1, 2, 3])
    expected = jax.jit(functools.partial(run, lambda f, m: jax.vmap(f)(m)))(*arguments)
    assert_same(jax.jit(functools.partial(run, in_kernel))(*arguments), expected)


def schedule(function):
    program = lanes.trace(function, jax.ShapeDtypeStruct((3,), jnp.float32))
    return program, lanes.Schedule(program.results, "it")


def test_dead_code_is_neither_run_nor_refused():
    @jax.jit
    def several(x):
        return jnp.concatenate([jnp.sin(x), jnp.sort(x)]), jnp.ones((100, 100)) * x[0]

    program, live = schedule(lambda x: several(x)[0][1])
    assert live.reads == {program.arguments[0].lanes[1]}


def chain(x):
    for _ in range(40):
        x = jnp.sin(x)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "the operation 'sort'"),
        (lambda x: lax.while_loop(lambda x: x < 1, jnp.exp, x[0]), "the operation 'while'"),
        (lambda x: lax.fori_loop(0, 65, lambda _, x: -x, x), "a loop of 65 steps"),
        (lambda x: jnp.tile(x, 100).sum(), "an array of 300 elements"),
        (lambda x: chain(x[0] + jnp.arange(250)), r"takes 10\d+ scalar operations"),
        (lambda x: x.astype(jnp.float16).astype(float), "values of type float16"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "values of type key<rbg>"),
        (lambda x: jax.random.key(0) == jax.random.key(1), "applies 'eq' to random keys"),
        (lambda x: jax.debug.print("{}", x), "side effect"),
    ],
)
def test_declines(function, reason):
    with pytest.raises(Unsupported, match=reason):
        schedule(function)
