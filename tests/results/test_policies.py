"""An ONNX file acts as its policy does, for every agent and network, or is not written."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxrl
from jaxrl.config.values import values_of
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.build import make_actor
from jaxrl.results.export import translation
from jaxrl.results.export.policies import to_onnx
from tests.probes import config_for

VECTOR, CHOICE, PIXELS = Box((3,)), Discrete((3,), (-1,)), Box((12, 12, 2), "uint8", pixels=True)
SQUASHED = Box((2,), rescaled=True, squashed=True)
BOUNDS = np.float32([0, -3]), np.float32([4, 3])
MASKED = EnvSpec(
    {"image": PIXELS, "more": (CHOICE, Box((2,), "bool")), "action_mask": Box((5,), "bool")},
    Discrete((3, 2), (-1, 0), (2,)),
    masked=True,
)
SENSES = EnvSpec({"state": VECTOR, "privileged": Box((5,))}, SQUASHED)
LOCOMOTION = {
    "agent": {"squash": True, "state_dependent_std": True, "normalize_observations": True},
    "network": {"actor_inputs": "state", "activation": "silu", "dtype": "bfloat16"},
}
CASES = {
    "ppo": (LOCOMOTION, SENSES),
    "ppo masked": ({"network": {"torso": "cnn", "channels": [2], "core": "lstm"}}, MASKED),
    "dqn": (
        {"agent": {"distribution": "categorical", "value_range": [-1, 1], "dueling": True}},
        MASKED,
    ),
    "dqn quantile": (
        {
            "agent": {"distribution": "quantile", "num_atoms": 4},
            "network": {"torso": "cnn", "channels": [2], "kernel_sizes": [4], "strides": [2]},
        },
        EnvSpec(PIXELS, CHOICE),
    ),
    "pqn": ({"network.activation": "gelu"}, EnvSpec(VECTOR, CHOICE)),
    "td3 impala": (
        {"network": {"torso": "impala", "channels": [2]}},
        EnvSpec(PIXELS, Box((2,), rescaled=True)),
    ),
    "sac": ({"network": {"core": "gru", "actor_inputs": "state"}}, SENSES),
}


def policy_for(name, changes, spec):
    """A policy with random weights and statistics."""
    config = config_for(name, changes)
    actor, random = make_actor(config, spec), np.random.default_rng(1)

    def drawn(path, x):
        spread = 2 * x.shape[0] ** -0.5 if x.ndim > 1 else 0.1
        return random.normal(path[-1].key == "scale", spread, x.size)

    weights = jax.tree.map(
        lambda x: random.uniform(0.5, 2, x.shape).astype(x.dtype), actor.weight_shapes
    )
    params = jax.tree.map_with_path(drawn, actor.shapes)
    weights = weights._replace(flat=np.float32(np.concatenate(jax.tree.leaves(params))))
    settings = {k: np.float32(values_of(v or 0)[0]) for k, v in config.settings.items()}
    return jaxrl.Policy(actor, weights, settings, BOUNDS if isinstance(spec.action, Box) else None)


def observations(space, random):
    if isinstance(space, Discrete):
        return random.integers(*space.ends, (32, *space.shape), space.dtype, endpoint=True)
    values = random.normal(size=(32, *space.shape))
    return (
        values > -0.5 if space.dtype == "bool" else 80 * values if space.pixels else values
    ).astype(space.dtype)


def by_name(**trees):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(trees)
    }


@pytest.mark.parametrize("case", CASES)
def test_the_file_acts_as_the_policy_does(case):
    policy = policy_for(case.split()[0], *CASES[case])
    session, random = onnxruntime.InferenceSession(to_onnx(policy)), np.random.default_rng(2)
    obs = jax.tree.map(lambda space: observations(space, random), policy._actor.acting_space)
    carry = np.float32(random.uniform(-1, 1, (32, policy._actor.carry_size)))
    action, after = policy(obs, carry)
    expected = by_name(action=action, next_carry=after)
    assert all(len(np.unique(x, axis=0)) > 1 for x in jax.tree.leaves(action))
    assert [output.name for output in session.get_outputs()] == list(expected)
    found = session.run(None, by_name(obs=obs, carry=carry))
    for ours, theirs in zip(found, expected.values(), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=0.03 if case == "ppo" else 1e-5)


@pytest.mark.parametrize("case", ["ppo masked", "td3 impala"])
def test_a_fixed_batch_needs_no_shapes_and_pixels_go_straight_to_float(case):
    content = to_onnx(policy_for(case.split()[0], *CASES[case]), 3)
    graph = onnx.load_from_string(content).graph
    assert {x.type.tensor_type.shape.dim[0].dim_value for x in (*graph.input, *graph.output)} == {3}
    assert "Shape" not in {node.op_type for node in graph.node}
    (cast,) = [node for node in graph.node if {"obs", "obs.image"} & set(node.input)]
    assert (cast.op_type, cast.attribute[0].i) == ("Cast", onnx.TensorProto.FLOAT)
    assert "Cast" not in {node.op_type for node in graph.node if cast.output[0] in node.input}
    described = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    low, high = ([-1, 0], [1, 1]) if case == "ppo masked" else ([0, -3], [4, 3])
    action = json.loads(described["action_space"])["action"]
    assert (action["shape"], action["low"], action["high"]) == ([2], low, high)
    assert {*json.loads(described["observation_space"]), "carry"} == {x.name for x in graph.input}


def test_the_file_holds_nothing_of_the_critic():
    changes = {"network": {"actor_inputs": "state", "critic_hidden": [77]}}
    graph = onnx.load_from_string(to_onnx(policy_for("ppo", changes, SENSES))).graph
    assert [x.name for x in graph.input] == ["obs.state", "carry"]
    assert {tuple(x.dims) for x in graph.initializer if len(x.dims) == 2} <= {
        (3, 8),
        (8, 2),
        (1, 8),
        (1, 2),
    }


@pytest.mark.parametrize("case", ["ppo", "pqn"])
def test_a_wrong_translation_is_noticed(monkeypatch, case):
    monkeypatch.setitem(translation._RULES, "add", translation._RULES["sub"])
    with pytest.raises(jaxrl.JaxrlError, match=r"not written.* its action differs"):
        to_onnx(policy_for(case, *CASES[case]))


class Spectrum(nn.Module):
    def __call__(self, x):
        return jnp.abs(jnp.fft.rfft(x))


def test_a_users_layer_without_a_translation_is_refused_by_name():
    policy = policy_for("ppo", {"network.torso": Spectrum}, EnvSpec(VECTOR, CHOICE))
    with pytest.raises(jaxrl.ConfigError, match=r"^Spectrum \(.*test_policies.py, line .* 'fft'"):
        to_onnx(policy)
