"""Plain JAX versions of what the kernels compute, and seeded inputs for both."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import kernels
from jaxrl.kernels import Layer, Tower
from jaxrl.kernels.cuda import assembly, files
from jaxrl.kernels.verdicts import kernel_calls


def normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def random_tower(rng, inputs, widths, heads, norm=False):
    def layer(inputs, outputs, norm):
        vectors = [normal(rng, outputs, scale=0.1) + mean for mean in (0, 1, 0)]
        return Layer(normal(rng, inputs, outputs, scale=inputs**-0.5), *vectors[: 3 if norm else 1])

    hidden = [layer(*pair, norm) for pair in zip((inputs, *widths), widths, strict=False)]
    return Tower(tuple(hidden), {name: layer(widths[-1], k, False) for name, k in heads.items()})


def network(towers, free, activation, x):
    outputs = dict(free)
    for tower in towers:
        h = x.astype(jnp.float32)
        for layer in tower.hidden:
            h = h @ layer.kernel + layer.bias
            if layer.scale is not None:
                h = nn.LayerNorm().apply(
                    {"params": {"scale": layer.scale, "bias": layer.offset}}, h
                )
            h = getattr(jax.nn, activation)(h)
        outputs |= {name: h @ head.kernel + head.bias for name, head in tower.heads.items()}
    return outputs


def exactly(function, *args):
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*args)


def plain(tree):
    def leaf(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(leaf, tree)


def error(actual, expected):
    """The largest relative error of any leaf, by its norm. NaN if any is NaN."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    errors = []
    for a, b in zip(*map(jax.tree.leaves, plain((actual, expected))), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.float64), b.astype(np.float64)
        errors.append(np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-300))
    return np.max(errors)


def stack(members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def assert_lowers(function, *args):
    assert "triton" in kernels.lower_for_cuda(function, *args).as_text()


def launches(traced):
    return {call.params["launch"] for call in kernel_calls(traced.jaxpr)}


def own_source(monkeypatch, text):
    read = files.read
    monkeypatch.setattr(files, "read", lambda name: text if name == "own.cu" else read(name))
    return assembly.Kernel("own", "own.cu")
