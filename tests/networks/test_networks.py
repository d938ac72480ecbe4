import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import ConfigError
from jaxrl.accel.cpu import product
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.actor import parameter_shapes
from jaxrl.networks.cores import Core, TimeLoops
from jaxrl.networks.images import layouts
from tests.probes import Torso, agent_for


def flax_step(kind, params, carry, x):
    """Flax's own cell, with our weights."""
    gates = "rzn" if kind == "gru" else "ifgo"
    kernels, biases = (
        jnp.split(params["input"][name], len(gates), -1) for name in ("kernel", "bias")
    )
    theirs = {}
    for gate, kernel, bias, recurrent in zip(
        gates, kernels, biases, params["recurrent"], strict=True
    ):
        theirs["i" + gate], theirs["h" + gate] = {"kernel": kernel}, {"kernel": recurrent}
        theirs[("i" if kind == "gru" else "h") + gate]["bias"] = bias
    if kind == "gru":
        theirs["hn"]["bias"] = jnp.zeros(4)
        return nn.GRUCell(4).apply({"params": theirs}, carry, x)[0]
    (c, h), _ = nn.LSTMCell(4).apply({"params": theirs}, (carry[:, 4:], carry[:, :4]), x)
    return jnp.concatenate([h, c], -1)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_core_and_its_gradients_equal_a_plain_flax_cell(kind):
    random, core = np.random.default_rng(0), Core(kind, 4, TimeLoops())
    x, first = np.float32(random.normal(size=(6, 5, 3))), random.random((6, 5)) < 0.3
    carry = np.float32(random.normal(size=(5, 4 if kind == "gru" else 8)))
    params = jax.jit(core.init)(jax.random.key(0), x, first, carry)["params"]

    def ours(params, x, carry):
        return jnp.sin(core.apply({"params": params}, x, first, carry)[1]).sum()

    def plain(params, x, carry):
        def step(carry, inputs):
            carry = flax_step(kind, params, jnp.where(inputs[1][:, None], 0, carry), inputs[0])
            return carry, carry

        return jnp.sin(jax.lax.scan(step, carry, (x, first))[1]).sum()

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2)))(params, x, carry) for f in (ours, plain)
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=5e-3, atol=1e-4), found, expected
    )


@pytest.mark.parametrize("shape", [(1, 3, 2), (4, 20, 5), (9, 20, 5), (9, 20, 2), (70, 33, 65)])
@pytest.mark.parametrize("members", [(), (3,)])
def test_every_form_of_the_product_and_its_gradient(shape, members):
    random = np.random.default_rng(0)
    x, weights, flow = (
        np.float32(random.normal(size=(*members, *axes)))
        for axes in (shape[:2], shape[1:], shape[::2])
    )

    def both_ways(x, weights, flow):
        y, backward = jax.vjp(product, x, weights)
        return y, *backward(flow)

    found = jax.jit(jax.vmap(both_ways) if members else both_ways)(x, weights, flow)
    expected = (x @ weights, flow @ weights.swapaxes(-1, -2), x.swapaxes(-1, -2) @ flow)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)


def shapes(changes, observation=None):
    spec = observation and EnvSpec(observation, Discrete((2,), (0,)))
    return parameter_shapes(agent_for("ppo", changes, spec)[0].actor.shapes)


@pytest.mark.parametrize("shape", [(84, 84, 4), (4, 84, 84)])
def test_a_large_image_gets_the_atari_network(shape):
    found = shapes({"network.torso": "cnn"}, Box(shape, "uint8", pixels=True))
    assert found["shared/torso/conv_0_0/kernel"] == [8 * 8 * 4, 32]
    assert found["shared/hidden_0/kernel"] == [3136, 8]


@pytest.mark.parametrize("torso", ["tests.probes:Torso", Torso, Torso()])
def test_the_users_module_gets_its_kwargs_in_each_tower(torso):
    found = shapes({"network.torso": torso, "network.kwargs.width": 7})
    assert found["actor/torso/Dense_0/kernel"] == found["critic/torso/Dense_0/kernel"] == [1, 7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"torso": "cnn"}, "needs an image"),
        ({"torso": Torso, "kwargs": {"wide": 1}}, r"network.kwargs.wide: .*width\?"),
        (
            {"torso": nn.Dropout, "kwargs": {"rate": 0.1, "deterministic": False}},
            "deterministic=not train",
        ),
        ({"torso": nn.Sequential([jnp.ravel])}, "Keep the batch"),
        ({"torso": nn.BatchNorm, "kwargs": {"use_running_average": False}}, "average=not train"),
        ({"torso": "tests.probes:Torsos"}, r"Did you mean Torso\?"),
    ],
)
def test_a_network_that_cannot_work_says_why(changes, message):
    with pytest.raises(ConfigError, match=message):
        shapes({"network": changes}, Box((3,), "float32"))


@pytest.mark.parametrize(
    ("setting", "axes"), [("stacked_hwc", (0, 2, 3, 1)), ("chw", (0, 1, 2, 3))]
)
def test_stacked_frames_become_channels_of_the_same_pixels(setting, axes):
    frames = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)  # frames, colours, rows, columns
    image = frames.transpose(axes)
    (layout,) = layouts(setting, [image.shape])
    np.testing.assert_array_equal(layout.batch_last(image[None])[..., 0], frames.reshape(6, 4, 5))
    pixels = frames.reshape(6, 4, 5).transpose(1, 2, 0)
    np.testing.assert_array_equal(layout.channels_last(image[None])[0], pixels)
