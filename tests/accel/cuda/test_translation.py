"""JAX functions as C++, run in a kernel by a thread or by a warp, against `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxrl.accel.cuda.kernels import Unsupported, nvrtc
from jaxrl.accel.cuda.kernels.translation import listing, one_of, translate
from tests.accel.cuda.reference import launches, normal, own_source, plain

SAMPLES = 13
TABLE = np.float32([[3, 1, 4], [1, 5, 9]])
MAP = """
template <class F = ::F> INLINE void run(const Buffers& b) {
  const F function(b.constants);
  if constexpr (TEAM) function(shared_memory, b.given[blockIdx.y], b.results[blockIdx.y]);
  else if (threadIdx.x < COUNT) function(b.given[threadIdx.x], b.results[threadIdx.x]);
}
"""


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


def loops(m, i, key):
    def swap(carry, x):
        return (carry[1].at[i[1]].add(x), carry[0]), carry[0][:2]

    wide = jnp.tile(m, 50).ravel()
    collatz = lambda c: (jnp.where(c[0] % 2, 3 * c[0] + 1, c[0] // 2), c[1].at[c[0]].add(1))  # noqa: E731
    return (
        lax.while_loop(lambda c: c[0] > 1, collatz, (i[0] + 7, jnp.zeros(300, int))),
        lax.fori_loop(0, i[1], lambda t, x: x * m[0, 0] + t, m[1]),
        lax.scan(swap, (wide, -wide), wide[:70], reverse=True),
        lax.cond(i[0] > 0, lambda x: x.at[3].set(1.0), lambda x: x[::-1], wide),
        (jax.random.poisson(key, 4.0 + jnp.abs(i[0]) * 2), jax.random.gamma(key, 0.5)),
    )


def grids(m, i, key):
    """Arrays that are too large for registers."""
    grid = jax.random.randint(key, (18, 17), 0, 5)
    marked = grid.at[i[0], i[1]].set(9).at[:, 2].max(3)
    return (
        (jnp.where(i[0] > 0, marked, grid), jnp.roll(marked, i[1], 1), grid.T[::-1, 1::3]),
        (grid.sum(0), grid.argmax(1), grid.max(), grid.cumsum(1), grid @ grid[0], grid[i]),
        (jnp.zeros(5).at[grid].add(m[0, 0]), jnp.pad(grid, 1), jnp.stack([grid, marked], -1) > 2),
        (jnp.argsort(grid[:2]), lax.top_k(grid[3], 3), jnp.sort(jnp.log(m.ravel()))),
        [jnp.searchsorted(TABLE[1] - 5, m * i[0], side) for side in ("left", "right")],
        (jax.random.permutation(key, 6), jax.random.split(key, 300)[i[0]] == key),
        jnp.asarray(np.arange(400) ** 2)[grid[0] * i[1]],
    )


@pytest.mark.parametrize("team", [False, True], ids=["thread", "warp"])
def test_every_operation_has_the_meaning_that_xla_gives_it(monkeypatch, team):
    def mapped(function, *arrays):
        kernel = own_source(monkeypatch, MAP)
        kernel.define(COUNT=SAMPLES, TEAM=team)
        made = kernel.function("F", "it", lambda x: function(*x), one_of(arrays, 1), team=team)
        kernel.table("given", arrays, 1)
        results = kernel.new_table("results", made.results, SAMPLES)
        kernel.launch(SAMPLES if team else 1, 32, made.array_bytes * team)
        return results()

    def both(mapper, gain, *arrays):
        def everything(*x):
            parts = (maths, edges, layout, indexing, control, draws, loops, grids)
            closed_over = x[0][0] * gain + jax.random.uniform(arrays[2][0])
            return {part.__name__: part(*x) for part in parts}, closed_over

        return mapper(everything, *arrays)

    monkeypatch.setattr(listing, "SMALL_FOR_THREAD", 16)  # which keeps the source short
    arguments = np.float32([1, 2, 3]), *arrays()
    traced = jax.jit(functools.partial(both, mapped)).trace(*arguments)
    assert_same(traced.lower().compile()(*arguments), expected(both, arguments))
    if team and not nvrtc.obstacle():
        assert nvrtc.ptx(launches(traced).pop().code)


def expected(both, arguments, kept=[]):  # noqa: B006
    if not kept:
        with jax.default_matmul_precision("highest"):
            kept.append(jax.jit(functools.partial(both, lambda f, *x: jax.vmap(f)(*x)))(*arguments))
    return kept[0]


def translated(function):
    return translate("F", function, [[jax.ShapeDtypeStruct((3,), jnp.float32)] * 2])


def test_what_no_result_needs_is_neither_read_nor_refused():
    @jax.jit
    def several(x, y):
        return jnp.concatenate([jnp.sin(x), jnp.fft.fft(y).real]), jnp.ones((200, 200)) * y[0]

    assert translated(lambda pair: several(*pair)[0][1]).reads == ([True, False],)


@pytest.mark.parametrize("name", ["adamw", "adamax", "lion", "nadam", "radam", "rmsprop", "yogi"])
def test_optax_optimisers_translate_for_one_weight(name):
    optimizer, weight = getattr(optax, name)(0.1), jax.ShapeDtypeStruct((), jnp.float32)
    examples = weight, jax.eval_shape(optimizer.init, weight), weight
    made = translate("F", optimizer.update, examples, approximate=True)
    assert made.reads[0] == [True] and made.array_bytes == 0


def chain(x):
    for _ in range(60):
        x = jnp.sin(x)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: jnp.convolve(x, x),
            "the operation 'conv_general_dilated', which kernels do not",
        ),
        (lambda x: jnp.tile(x, 10_000).sum(), "an array of 30,000 elements"),
        (lambda x: jnp.tile(x, 5_000).at[0].set(1), "its arrays take 60,000 bytes"),
        (lambda x: chain(x[0] + jnp.arange(250)), r"takes 15,\d+ operations"),
        (lambda x: x.astype(jnp.float16).astype(float), "values of type float16"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "values of type key<rbg>"),
        (lambda x: jax.debug.print("{}", x), "side effect"),
    ],
)
def test_what_cannot_be_translated_is_declined_with_the_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        translated(lambda pair: function(pair[0]))
