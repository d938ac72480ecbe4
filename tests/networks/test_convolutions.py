import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxrl.accel.cpu import convolution, convolutions
from jaxrl.config.sections import NetworkConfig
from jaxrl.core.jaxprs import nested
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.networks.torsos import ImageTorso
from tests.probes import agent_for

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


@pytest.mark.parametrize(
    ("size", "strides", "padding", "members", "options"),
    [
        ((4, 4), (2, 2), "VALID", (), {}),  # which leaves the last row unused
        ((3, 3), (1, 1), "SAME", (2,), {}),
        ((3, 5), (2, 3), "SAME", (), {}),
        ((1, 2), (3, 2), [(2, 0), (1, 3)], (), {}),
        ((3, 3), (1, 1), "VALID", (), {"rhs_dilation": (2, 1)}),
        ((4, 3), (2, 3), "SAME", (), {"dimension_numbers": ("NCHW", "HWIO", "NHWC")}),
    ],
)
def test_a_convolution_and_its_gradients_equal_xlas(
    size, strides, padding, members, options, monkeypatch
):
    monkeypatch.setattr(convolutions, "_PATCH_FLOATS", 2000)  # so that there are several parts
    options = {"dimension_numbers": NHWC, **options}

    def both_ways(convolve, images, kernel):
        def total(images, kernel):
            images = jnp.moveaxis(images, 3, options["dimension_numbers"][0].index("C"))
            out = convolve(images, kernel, strides, padding, **options)
            return jnp.sin(out).sum(), out

        return jax.grad(total, (0, 1), has_aux=True)(images, kernel)

    inputs = normal(*members, 6, 9, 8, 3), normal(*members, *size, 3, 5)
    found, expected = (
        jax.jit(jax.vmap(f) if members else f)(*inputs)
        for f in (
            functools.partial(both_ways, c) for c in (convolution, jax.lax.conv_general_dilated)
        )
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3), found, expected)


def torso_on(images, **keys):
    """The torso's features, and a function that applies one of its layers as a Flax `Conv`."""
    torso = ImageTorso(NetworkConfig(activation="relu", **keys), nn.initializers.lecun_normal())
    features, variables = jax.jit(torso.init_with_output)(jax.random.key(0), images)

    def layer(name, x, size, stride, padding):
        own = variables["params"][name]
        params = {**own, "kernel": own["kernel"].reshape(size, size, x.shape[-1], -1)}
        return nn.Conv(len(own["bias"]), (size, size), stride, padding).apply({"params": params}, x)

    return features, layer


@pytest.mark.parametrize(
    ("size", "stride", "layout"), [(3, 2, "hwc"), (4, 2, "hwc"), (4, 1, "chw")]
)
def test_the_cnn_equals_flax_with_its_features_by_channel(size, stride, layout):
    images, filters = normal(2, 9, 8, 3), {"kernel_sizes": [size], "strides": [stride]}
    given = images if layout == "hwc" else images.transpose(0, 3, 1, 2)
    found, layer = torso_on(given, torso="cnn", channels=[5], image_layout=layout, **filters)
    expected = nn.relu(layer("conv_0_0", images, size, stride, "VALID")).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(found, expected.reshape(2, -1), atol=1e-4)


def test_impala_equals_the_papers_network_in_flax():
    images = normal(2, 10, 7, 3)
    found, layer = torso_on(images, torso="impala", channels=[4, 6])
    conv = functools.partial(layer, size=3, stride=1, padding="SAME")

    @jax.jit
    def plain(x):
        for stage in ("conv_0_0", "conv_0_1"):
            x = nn.max_pool(conv(stage, x), (3, 3), (2, 2), "SAME")
            for block in (f"{stage}_block_0", f"{stage}_block_1"):
                x += conv(f"{block}_1", nn.relu(conv(f"{block}_0", nn.relu(x))))
        return nn.relu(x).reshape(2, 3 * 2 * 6)

    np.testing.assert_allclose(found, plain(images), atol=1e-4)


@pytest.mark.parametrize("torso", ["cnn", "impala"])
def test_bfloat16_rounds_the_features_and_leaves_the_weights_in_float32(torso):
    images = normal(2, 9, 8, 3)
    keys = {"torso": torso, "channels": [4], "activation": "relu"}
    exact, rounded = (
        ImageTorso(NetworkConfig(dtype=dtype, **keys), nn.initializers.lecun_normal())
        for dtype in ("float32", "bfloat16")
    )
    shapes = jax.eval_shape(rounded.init, jax.random.key(0), images)
    assert {x.dtype.name for x in jax.tree.leaves(shapes)} == {"float32"}
    variables = jax.tree.map(lambda x: 0.1 * normal(*x.shape), shapes)
    found, expected = (jax.jit(x.apply)(variables, images) for x in (rounded, exact))
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), expected, atol=0.05)


def linen_torso():
    return nn.Sequential([nn.Conv(4, (3, 3), 2), nn.relu, nn.Conv(4, (3, 3))])


def nnx_torso(rngs):
    return nnx.Sequential(nnx.Conv(3, 4, (3, 3), 2, rngs=rngs), nnx.Conv(4, 4, (3, 3), rngs=rngs))


@pytest.mark.parametrize("torso", ["cnn", "impala", linen_torso, nnx_torso])
def test_a_populations_gradient_leaves_no_convolution_to_xla(torso):
    spec = EnvSpec(Box((36, 36, 3), "uint8", pixels=True), Discrete((2,), (0,)))
    actor = agent_for("dqn", {"network.torso": torso}, spec)[0].actor

    def total(flat):
        forward = actor.bind(actor.untrained(flat))
        return forward(spec.zeros(2), jnp.ones(2, bool), jnp.zeros((2, 0)))[0]["q"].sum()

    members = jax.ShapeDtypeStruct((3, *actor.weight_shapes.flat.shape), jnp.float32)
    equations = nested(jax.make_jaxpr(jax.vmap(jax.grad(total)))(members).eqns)
    names = {equation.primitive.name for equation in equations}
    assert "gather" in names and "conv_general_dilated" not in names
