import functools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.definitions import built_in_sections
from jaxrl.config.loading import load_config
from jaxrl.config.sections import NetworkConfig
from jaxrl.config.sweeps import members
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.engine import loop
from jaxrl.learn.build import make_actor
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.plan.setups import make_setup
from jaxrl.plan.warnings import warnings_for
from tests.probes import Torso, config_for, flat_weights


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (
            {"agent.target_every_env_steps": 600, "agent.target_tau": 0.01},
            "60,000 env steps (target_every_env_steps 600 / target_tau 0.01), which is 97%",
        ),
        (
            {"agent.target_tau": 0.01, "stop": {"env_steps": None, "episodes": 3000}},
            "lags by about 50,000",
        ),
        (
            {"agent.target_every_env_steps": 1, "agent.target_tau": 0.0005},
            "Raise agent.target_tau, or the budget",
        ),
        ({"agent.env_steps_per_update": 35}, "only 1,771 gradient steps"),
        ({"agent.warmup_env_steps": 80_000}, "Warm-up lasts 80,000 env steps and the run 72,000"),
        (
            {"agent.epsilon": {"unit": "env_steps", "linear": {0: 1, 90_000: 0.1}}},
            "Exploration lasts 90,000",
        ),
        ({"agent.replay_capacity": 100}, "fewer than a batch of 128"),
    ],
)
def test_each_warning_has_its_number(changes, warning):
    config = load_config(
        {"env.id": "CartPole-v1", "agent.name": "dqn", "stop.env_steps": 72_000}, changes
    )
    (text,) = warnings_for(config)
    assert warning in text


CONTEXT = {
    "ppo": {"env.kwargs.continuous": True, "agent.clip_range": 0.01, "network.core": "gru"},
    "dqn": {"agent": {"prioritized": True, "sequence_length": 2}, "network.core": "gru"},
    "pqn": {},
}
STATIC = {
    "ppo": {
        "optimizer": "sgd",
        "extra_loss": lambda outputs, sample, settings: (outputs["value"][0], {}),
        "adam_epsilon": 1,
        "normalize_observations": True,
        "reward_scale": 3,
        "sequence_length": 2,
        "num_minibatches": 1,
        "minibatch_size": 8,
        "shuffle": False,
        "clip_value": False,
        "normalize_advantages": False,
        "normalize_rewards": True,
        "initial_log_std": 1,
        "squash": True,
        "state_dependent_std": True,
    },
    "dqn": {
        "optimizer": "sgd",
        "extra_loss": lambda outputs, sample, settings: (outputs["q"][0], {}),
        "adam_epsilon": 1,
        "normalize_observations": True,
        "reward_scale": 3,
        "sequence_length": 3,
        "replay_capacity": 9,
        "batch_size": 4,
        "warmup_env_steps": 7,
        "env_steps_per_update": 3,
        "target_every_env_steps": 11,
        "loss": "huber",
        "double": True,
        "dueling": True,
        "n_step": 2,
        "prioritized": False,
        "burn_in": 1,
        "distribution": "quantile",
    },
    "pqn": {"adam_epsilon": 1, "normalize_observations": True, "reward_scale": 3},
}
NETWORK = {
    "torso": Torso,
    "hidden": [3],
    "activation": "elu",
    "layer_norm": True,
    "channels": [5],
    "kernel_sizes": [2],
    "strides": [2],
    "core": "gru",
    "head_hidden": [3],
    "shared": False,
    "image_layout": "chw",
    "scale_images": False,
    "critic_hidden": [3],
    "dtype": "bfloat16",
}


def program_text(config):
    (group,) = make_groups(members(config), EnvCache())
    setup, hparams = make_setup(group, "cpu"), jax.tree.map(lambda x: x[0], group.hparams())
    return (
        jax.jit(lambda hparams: loop.advance(setup, loop.init(setup, hparams, None), hparams, 1))
        .lower(hparams)
        .as_text()
    )


@functools.cache
def base_text(name):
    return program_text(config_for(name, CONTEXT[name]))


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name, keys in STATIC.items() for key in keys]
)
def test_every_static_agent_key_changes_the_program(name, key):
    assert program_text(
        load_config(config_for(name, CONTEXT[name]), {f"agent.{key}": STATIC[name][key]})
    ) != base_text(name)


def test_every_network_key_changes_the_networks_outputs():
    base = config_for(
        "ppo", {"env.id": "Catch-bsuite", "network": {"torso": "cnn", "channels": [4]}}
    )
    spec = EnvSpec(Box((6, 5, 4), "uint8", pixels=True), Discrete((3,), (0,)))

    def text(changes):
        actor = make_actor(load_config(base, {"network": changes}), spec)
        inputs = (spec.zeros(1), np.ones(1, bool), np.zeros((1, actor.carry_size), np.float32))
        return (
            jax.jit(lambda weights: actor.bind(weights)(*inputs))
            .lower(actor.weight_shapes)
            .as_text()
        )

    variants = [
        {},
        *({key: value} for key, value in NETWORK.items()),
        {"core": "gru", "core_size": 2},
        {"core": "flax.linen:GRUCell", "core_kwargs": {"activation_fn": jax.nn.relu}},
        {"torso": Torso, "kwargs": {"width": 2}},
    ]
    tried = {key for variant in variants for key in variant}
    assert set(NetworkConfig.model_fields) - tried == {"actor_inputs", "critic_inputs"}  # for Dicts
    assert len(set(map(text, variants))) == len(variants)


@pytest.mark.parametrize("name", ["ppo", "dqn", "pqn"])
def test_every_traced_key_changes_the_weights(name):
    traced = built_in_sections()[name].traced()
    inherited = set(STATIC["ppo"]) if name == "pqn" else set()  # the same code reads these
    inherited |= {"random_warmup", "num_atoms", "value_range"}  # tests/agents has known answers
    inherited |= {"replay_episodes"}  # so do the tests of replay's storage
    inherited |= {"critic_warmup_env_steps"}  # and those of warm starts
    inherited |= {"mix"}  # and those of games
    inherited |= {"hold_noise_steps", "normalize_rewards"} if name == "dqn" else set()  # and SAC's
    assert set(built_in_sections()[name].model_fields) <= {
        "name",
        *traced,
        *STATIC[name],
        *inherited,
    }
    traced = traced.keys() - {"adaptive_kl"}  # also there; it would take a compile of its own
    points = [{}, *({key: {"epochs": 2, "target_kl": 1e-12}.get(key, 0.03)} for key in traced)]
    changes = {
        **CONTEXT[name],
        "network.core": "none",
        "sweep": {"agent": points},
        "runtime.devices": 1,
    }
    run = jaxrl.train(config_for(name, changes, bonus=1, tags=1), progress=False)
    assert len({flat_weights(run, member).tobytes() for member in range(len(points))}) == len(
        points
    )


def test_a_fraction_for_a_whole_parameter_is_refused_anywhere_in_a_sweep():
    config = config_for("ppo", {"sweep": {"env.params.terminate_at": [2, 2.5]}})
    with pytest.raises(jaxrl.ConfigError, match="whole number"):
        make_groups(members(config), EnvCache())
