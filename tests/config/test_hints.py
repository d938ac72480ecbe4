"""Other libraries' keys and values get jaxrl's, and a fault is blamed on whoever caused it."""

import pytest

from jaxrl import ConfigError
from jaxrl.config.loading import load_config


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("td3_pendulum", "agent.n_steps=3", "calls this agent.n_step "),
        ("td3_pendulum", "n_steps=3", "calls this agent.n_step "),
        ("td3_pendulum", "collect.n_steps=3", "calls this collect.steps_per_env"),
        ("ppo_cartpole", "agent.n_steps=3", "calls this collect.steps_per_env"),
        ("ppo_cartpole", "agent.learning_rate=lin_0.001", r"linear: \{0: 0.001, 1: 0\}"),
        ("ppo_cartpole", "agent.normalize=true", "normalize_observations.*normalize_rewards"),
        ("sac_pendulum", "agent.entropy_coef=auto_0.1", "write auto"),
        ("sac_pendulum", "agent.ent_coef=auto_0.1", "agent.entropy_coef.*write auto"),
        ("sac_pendulum", "agent.gradient_steps=-1", "env_steps_per_update.*is 1 for"),
        ("sac_pendulum", "agent.env_steps_per_update=-1", "write 1"),
        ("dqn_cartpole", "agent.target_update_interval=10", "whichever is larger"),
    ],
)
def test_a_foreign_setting_is_translated(preset, override, message):
    with pytest.raises(ConfigError, match=f"^command line: .*{message}"):
        load_config(preset, [override])


@pytest.mark.parametrize(
    ("preset", "override", "place"),
    [
        ("ppo_cartpole", "agent.policy_kwargs.net_arch=[8]", "command line: agent.policy_kwargs"),
        ("ppo_cartpole", "runtime.env_shards=3", "command line: collect.num_envs"),
        ("ppo_cartpole_memory", "env.wrappers=[{id: 3}]", "command line: env.wrappers.0.id"),
        ("dqn_cartpole", "agent.name=ppo", r"command line, over dqn_cartpole.yaml:\d+: agent"),
    ],
)
def test_an_override_is_not_blamed_on_the_preset(preset, override, place):
    with pytest.raises(ConfigError, match=f"^{place}"):
        load_config(preset, [override])
