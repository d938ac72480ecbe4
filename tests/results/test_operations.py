"""Each JAX operation that can be written as ONNX gives JAX's results in onnxruntime."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from jaxrl import ConfigError
from jaxrl.results.export import translation
from jaxrl.results.export.graph import BATCH

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(5, 4, 6)).astype(np.float32)
INDEX = np.array([[0, 3], [2, 1], [-1, 9], [-7, 0], [3, 2]], np.int32)  # some are out of bounds
KERNEL = RANDOM.normal(size=(2, 2, 1, 4)).astype(np.float32)
NHWC = ("NHWC", "HWIO", "NHWC")


def elementwise(x, i):
    anywhere = "abs sin cos tan sinh cosh tanh atan asinh exp exp2 expm1 erf erfc cbrt square"
    anywhere += " sign floor ceil round logistic neg"
    small, positive = jnp.tanh(x) / 2, jnp.abs(x) + 1
    activations = nn.relu, nn.elu, nn.gelu, nn.silu, nn.softplus, nn.leaky_relu, nn.log_softmax
    return [
        *(getattr(lax, name)(x) for name in anywhere.split()),
        *(f(small) for f in (lax.asin, lax.acos, lax.atanh, lax.log1p)),
        *(f(positive) for f in (lax.acosh, lax.log, lax.sqrt, lax.rsqrt)),
        *(f(x) for f in activations),
        *(f(jnp.floor(4 * x) / 2) for f in (lax.round, jnp.round)),
        *(x**n for n in (0, 3, -2)),
        positive**x,
        x % 0.3,
        jnp.arctan2(x, x[::-1]),
        lax.clamp(-0.5, x, 0.2),
        jnp.isfinite(jnp.log(x) / jnp.floor(x)),
        jax.grad(lambda x: (x * jnp.tanh(x)).sum())(x),
    ]


def integers_and_truths(x, i):
    a, b = x > 0, x[::-1] <= 0.5
    return [
        *(i // 2, i % 3, -i * i, jnp.abs(i), jnp.maximum(i, 1), (9 * x).astype(int)),
        *(i.astype(jnp.uint8) * 100, i.astype(jnp.int8) * 100 // 3, i.astype(jnp.uint32) // 7),
        *(a & b, a | b, a ^ b, ~a, a != b, a < b, jnp.where(a, b, ~b), x.astype(bool), a @ b.T),
        *(a.any(0), a.all(1), a.sum(), a.argmax(1), a.max(0), jnp.pad(a, 1), i @ i, i.prod()),
        lax.select_n(jnp.abs(i[0]) % 3, x, 2 * x, 3 * x),
    ]


def reductions(x, i):
    return [
        *(x.sum(0), x.max(), x.min(1), x.prod(0), x.sum(()), x.argmax(0), x.argmin(1)),
        *(x.cumsum(0), lax.cumsum(x, 1, True), x.cumprod(1), lax.cummax(x), lax.cummin(x, 1, True)),
        *(jnp.sort(x, 0), jnp.argsort(jnp.floor(x)), *lax.top_k(x, 2), jnp.floor(x).argmax()),
    ]


def moves(x, i):
    return [
        *(x.T, x[1:, ::2], x[::-1, 4:0:-2], x[:0], lax.reshape(x, (8, 3), (1, 0)), x.T.ravel()),
        *(jnp.tile(x, (2, 1)), jnp.repeat(x, 2, 1), jnp.roll(x, 1), jnp.tril(x)),
        *(*jnp.split(x, [1, 1], 1), *jnp.unstack(x), jnp.stack([x, jnp.ones_like(x)], 1)),
        *(jnp.concatenate([x[:0], x]), jnp.pad(x[:0], 1), jnp.pad(x, 1, "reflect"), jnp.ones(2)),
        lax.pad(x, 7.0, [(1, -1, 2), (0, 2, 0)]),
    ]


def indexing(x, i):
    return [
        *(x[i], x[:, i], x[i, i], x[:, np.array([5, 0])], jnp.take(X[0], i, 0), x[i[0]]),
        *(x.at[i].set(1.0), x.at[0, i].add(x[1, :2]), x.at[:, i].mul(2.0), x.at[1:3].set(x[:2])),
        *(x.at[i[0]].add(1.0, mode="clip"), jnp.take_along_axis(x[:2], i[:, None], 1)),
        *(lax.dynamic_slice(x, start, (2, 3)) for start in (i, (1, 5))),
        *(lax.dynamic_update_slice(x, x[:2, :2], start) for start in (i, (3, 1))),
    ]


def layers(x, i):
    image, convolve = x.reshape(1, 4, 3, 2), lax.conv_general_dilated
    return [
        *(x @ X[0].T, X[0] @ x.T, x @ x[0], jnp.einsum("ab,cab->ca", x, X), jnp.inner(x, x)),
        convolve(image, KERNEL, (2, 1), "SAME", None, (1, 2), NHWC, feature_group_count=2),
        convolve(image[..., :1], KERNEL, (1, 1), [(-1, 1), (0, 0)], (2, 2), None, NHWC),
        *(pool(image, (3, 2), (2, 1), "SAME") for pool in (nn.max_pool, nn.avg_pool)),
        lax.reduce_window(x, np.inf, lax.min, (1, 2), (1, 2), "VALID"),
    ]


def control(x, i):
    total, rows = lax.scan(lambda total, row: (total / 2 + row, total), x[0], x)
    noise = jax.random.normal(jax.random.key(0), x.shape)  # constant, so it needs no translation
    jnp.fft.fft(x)  # nor does what no result depends on
    return [
        *(total, rows, lax.fori_loop(0, 3, lambda n, x: x * n + 1, x), x + noise),
        lax.cond(i[0] > 0, jnp.sin, jnp.cos, x),
        lax.switch((noise > 9).sum() + 1, [jnp.sin, jnp.cos], x),
        jax.checkpoint(jnp.sin)(lax.stop_gradient(lax.optimization_barrier(jnp.copy(x)))),
    ]


def translated(function):
    writer = translation.Translation()
    x = writer.graph.input("x", (BATCH, *X.shape[1:]), X.dtype)
    i = writer.graph.input("i", (BATCH, *INDEX.shape[1:]), INDEX.dtype)
    results = writer.add(jax.vmap(function), x, i)
    return writer.graph.model({f"y{n}": y for n, y in enumerate(results)})


@pytest.mark.parametrize(
    "function", [elementwise, integers_and_truths, reductions, moves, indexing, layers, control]
)
def test_onnxruntime_computes_what_jax_does(function):
    model = translated(function)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = jax.device_get(jax.jit(jax.vmap(function))(X, INDEX))
    for rows in (5, 1):
        found = session.run(None, {"x": X[:rows], "i": INDEX[:rows]})
        for n, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert (ours.shape, ours.dtype) == (theirs[:rows].shape, theirs.dtype), n
            np.testing.assert_allclose(ours, theirs[:rows], 1e-5, 2e-6, err_msg=f"result {n}")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, i: [jnp.linalg.cholesky(x @ x.T)], "the operation 'cholesky'"),
        (lambda x, i: [i & 1], "a bitwise 'and' of integers"),
        (lambda x, i: [jnp.abs(x * 1j)], "values of the type complex64"),
        (lambda x, i: [jnp.convolve(x[0], x[1])], "a convolution whose kernel depends on"),
        (lambda x, i: [lax.fori_loop(0, i[0], lambda n, x: 2 * x, x)], "a loop whose length"),
    ],
)
def test_what_has_no_translation_is_refused_with_its_place(function, words):
    line = function.__code__.co_firstlineno
    with pytest.raises(
        ConfigError, match=rf"^<lambda> .*operations.py, line {line}\) uses {words}"
    ):
        translated(function)
