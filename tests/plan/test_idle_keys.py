"""The one warning about keys that the user set and that no member reads."""

import re

import pytest

from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.sweeps import members
from jaxrl.learn.build import make_actor
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.plan.idle_keys import idle_key_warnings, needs_of

ENVS = EnvCache()
TORSO = {"network.torso": "tests.probes:Torso"}


def named(config):
    groups = make_groups(members(config), ENVS)
    needs = [list(needs_of(g.config, make_actor(g.config, g.env.spec))) for g in groups]
    warnings = idle_key_warnings(zip(groups, needs, strict=True))
    assert len(warnings) <= 1
    return set(re.findall(r"([\w.]+) \(it needs", "".join(warnings)))


def config_of(name, *changes):
    env = {"id": "tests.probes:Clock", "kwargs": {"continuous": name == "sac"}}
    base = {"env": env, "agent": {"name": name}, "stop": {"iterations": 1}}
    return load_config(base, {key: x for change in changes for key, x in change.items()})


@pytest.mark.parametrize(
    ("name", "context", "idle"),
    [
        ("sac", {"agent.entropy_coef": 0.1}, {"network.shared": True, "agent.target_entropy": -1}),
        ("dqn", {}, {"agent.priority_alpha": 0.6, "agent.priority_beta": 1, "agent.num_atoms": 5}),
        (
            "dqn",
            {"agent": {"distribution": "quantile", "num_atoms": 5}},
            {"agent.value_range": [0, 1], "agent.loss": "huber", "network.channels": [4]},
        ),
        (
            "ppo",
            {"network": {"shared": True, "activation": "elu"}},
            {"agent.state_dependent_std": True, "agent.initial_log_std": 1},
        ),
        ("pqn", {}, {"network.core_size": 4, "agent.sequence_length": 4}),
        (
            "ppo",
            TORSO,
            {"network.dtype": "bfloat16", "network.layer_norm": True, "network.activation": "elu"},
        ),
        ("dqn", {"agent.priority_alpha": 1, "sweep": {"agent.prioritized": [False, True]}}, {}),
    ],
)
def test_the_keys_that_no_member_reads_are_named(name, context, idle):
    assert named(config_of(name, context, idle)) == set(idle)


def test_a_stored_config_or_a_preset_gives_no_warning_but_an_override_of_it_does(tmp_path):
    stored = tmp_path / "config.yaml"
    stored.write_text(resolved_yaml(config_of("dqn", {"agent.num_atoms": 5})))
    assert named(load_config(stored)) == set()
    assert named(load_config(stored, ["network.core_size=4"])) == {"network.core_size"}
    assert named(load_config("dqn_cartpole_categorical", ["agent.distribution=null"])) == set()
