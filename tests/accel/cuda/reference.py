"""Plain JAX versions of what the kernels compute, and seeded inputs for both."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.kernels import DenseLayer, FlatNetwork, TowerLayers, assembly, files, nvrtc

CAPABILITIES = {227: "90", 163: "80", 99: "89"}  # by KiB of shared memory


def normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def random_mlp(rng, inputs, widths, outputs, activation="tanh", norm=False):
    """A network with the one head `y`, and its flat weights."""
    weights = []

    def placed(values):
        weights.append(values.ravel())
        return np.arange(-values.size, 0).reshape(values.shape) + sum(map(len, weights))

    def layer(inputs, outputs, norm):
        vectors = [normal(rng, outputs, scale=0.1) + mean for mean in (0, 1, 0)[: 1 + 2 * norm]]
        return DenseLayer(
            *map(placed, (normal(rng, inputs, outputs, scale=inputs**-0.5), *vectors))
        )

    hidden = tuple(layer(*pair, norm) for pair in zip((inputs, *widths), widths, strict=False))
    tower = TowerLayers(hidden, None, {"y": (layer(widths[-1], outputs, False),)})
    return FlatNetwork((tower,), {}, activation, sum(map(len, weights))), np.concatenate(weights)


def apply_mlp(network, weights, x):
    ((hidden, _, heads),) = jax.tree.map(lambda places: weights[places], network.towers)
    x = x.astype(jnp.float32)
    for layer in hidden:
        x = x @ layer.kernel + layer.bias
        if layer.scale is not None:
            x = nn.LayerNorm().apply({"params": {"scale": layer.scale, "bias": layer.offset}}, x)
        x = getattr(jax.nn, network.activation)(x)
    return {name: x @ head.kernel + head.bias for name, (head,) in heads.items()}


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


def launches(traced):
    return set(kernels.launches(traced.jaxpr))


def most_spilled(traced, kib=227):
    """The bytes that the worst of its kernels spills on a GPU with so much shared memory.

    Every kernel must compile for that GPU. Where NVRTC is not installed, none is tried.
    """
    found = launches(traced)
    assert max(launch.shared_bytes for launch in found) <= kib * 1024
    if nvrtc.obstacle():
        return 0
    return max(nvrtc.usage(launch.code, CAPABILITIES[kib]).spilled_bytes for launch in found)


def own_source(monkeypatch, text):
    read = files.read
    monkeypatch.setattr(files, "read", lambda name: text if name == "own.cu" else read(name))
    return assembly.Kernel("own", "own.cu")


def alter(monkeypatch, file, old, new):
    """Break the kernels that are built from a file of the fixed source."""
    read = files.read
    assert old in read(file)
    monkeypatch.setattr(
        files, "read", lambda name: read(name).replace(old, new) if name == file else read(name)
    )
