import contextlib
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import ConfigError
from jaxrl.config.definitions import built_in_sections
from jaxrl.config.hints import FOREIGN, all_keys
from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.sweeps import members

AGENTS = built_in_sections()
KEYS = sorted({key for agent in AGENTS.values() for key in all_keys(agent)})


def load(*overrides, agent="ppo"):
    return load_config(
        {"env.id": "CartPole-v1", "agent.name": agent, "stop.env_steps": 1000}, overrides
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.gamma=1.5", "agent.gamma: expected a number from 0 to 1, got 1.5"),
        ("agent.gamma=[0.9,0.8]", "under sweep"),
        ("agent.gamma=true", "expected a number, got true"),
        ("agent.learning_rate=.nan", "finite"),
        ("agent.epochs=2.5", "whole number"),
        ("network.core=gur", r"Did you mean gru\?"),
        ("agent.num_sgd_iter=3", "calls this agent.epochs"),
        ("agent.sgd_minibatch_size=3", "calls this agent.minibatch_size"),
        ("num_workers=3", "calls this collect.num_envs"),
        ("total_timesteps=3", "calls this stop.env_steps"),
        ("agent.name=dqn agent.train_batch_size=32", "calls this agent.batch_size"),
        ("agent.name=dqn agent.minibatch_size=32", "calls this agent.batch_size"),
        ("agent.train_batch_size=4000", "collect.num_envs times collect.steps_per_env"),
        ("agent.name=pqn agent.lambda=0.5", "calls this agent.q_lambda"),
        ("agent.unroll_length=5", "calls this collect.steps_per_env"),
        ("agent.clip_rewards=true", "a wrapper in env.wrappers"),
        ("agent.vf_clip_param=10", "caps the squared value error"),
        ("agent.buffer_size=10", "which ppo does not have"),
        ("log.wandb=mine", "expected true, false or keys"),
        ("agent.double=true", "belongs to dqn"),
        ("gamma=0.9", r"agent.gamma\?"),
        ("agent.minibatch_size=3 agent.num_minibatches=2", "exactly one of"),
        ("agent.num_minibatches=1000", "only 512 samples"),
        ("stop.env_steps=null", "nothing ends this run"),
        ("agent.name=dqn collect.episodes_per_env=1", "Set collect.steps_per_env"),
        ("agent.epochs.step.0=1", "agent.epochs: a schedule has the key unit"),
        ("sweep.agent.gamma=[0.9,'9e-1']", "trained twice"),
        ("sweep.agent.gamma=0.9", "expected a list"),
        ("sweep.agent.gamma=[0.9,2]", "agent.gamma: expected a number from 0 to 1"),
        ("sweep.num_seeds=[1,2]", "whole run"),
        ("runtime.env_shards=3", "collect.num_envs: .*3 equal parts"),
        ("agent.gamma", "KEY=VALUE"),
        ("seed=1 seed=2", "set twice"),
    ],
)
def test_messages(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(*overrides.split())


def test_a_huge_sweep_is_refused_before_it_is_expanded():
    values = list(range(1, 1001))
    with pytest.raises(ConfigError, match="1,000,000,000 points"):
        load(
            f"sweep.seed={values}",
            f"sweep.agent.epochs={values}",
            f"sweep.collect.num_envs={values}",
        )


def test_a_list_without_brackets():
    assert load("network.hidden=64,128").network.hidden == (64, 128)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("log.wandb=no", None),
        ("log.wandb=Off", None),
        ("log.wandb='null'", None),
        ("runtime.distributed='null'", None),
        ("init_from=None", None),
        ("pbt=none", None),
        ("env.wrappers='null'", ()),
        ("network.activation=Swish", "silu"),
        ("network.core=no", "none"),
        ("runtime.kernels=no", "off"),
        ("runtime.kernels=true", "on"),
        ("network.scale_images=no", False),
        ("network.scale_images=Auto", "auto"),
    ],
)
def test_other_words_for_a_value(override, expected):
    key = override.partition("=")[0]
    assert operator.attrgetter(key)(load(override)) == expected


def test_an_override_changes_one_position_of_a_schedule():
    rate = {"agent.learning_rate": {"unit": "fraction", "linear": {0: 0.5, 1: 0.25}}}
    changed = load_config(load_config("ppo_cartpole", rate), ["agent.learning_rate.linear.0=0.75"])
    rate["agent.learning_rate"]["linear"][0] = 0.75
    assert changed.agent == load_config("ppo_cartpole", rate).agent


def test_an_argument_called_unit_is_no_schedule():
    assert load_config(load("env.kwargs.size=3"), ["env.kwargs.unit=cm"]).env.kwargs == {
        "size": 3,
        "unit": "cm",
    }


def test_hints_name_keys_that_exist():
    assert set(FOREIGN) <= set(KEYS)


def test_defaults_follow_the_agent_and_the_budget():
    assert load().network.hidden == (64, 64)
    dqn = load(agent="dqn")
    assert (dqn.network.hidden, dqn.collect.num_envs, dqn.collect.steps_per_env) == (
        (120, 84),
        1,
        1,
    )
    assert not (dqn.agent.double or dqn.agent.dueling or dqn.agent.prioritized)
    assert load().agent.learning_rate.knots == ((0, 2.5e-4), (1, 0))
    assert load("stop.env_steps=null", "stop.seconds=5").agent.learning_rate == 2.5e-4


def test_one_of_a_pair_replaces_the_inherited_other():
    config = load_config(
        load("agent.minibatch_size=32", "collect.steps_per_env=8"),
        {"agent.num_minibatches": 2, "collect.episodes_per_env": 1},
    )
    assert (config.agent.minibatch_size, config.agent.num_minibatches) == (None, 2)
    assert (config.collect.steps_per_env, config.collect.episodes_per_env) == (None, 1)


def test_members_are_the_grid_with_seeds_fastest():
    config = load(
        "sweep={agent.gamma: [0.5, 0.6], network: {core: [none, gru]}}", "num_seeds=2", "seed=7"
    )
    found = [(m.config.agent.gamma, m.config.network.core, m.seed) for m in members(config)]
    assert found == [
        (g, core, seed) for g in (0.5, 0.6) for core in ("none", "gru") for seed in (7, 8)
    ]
    assert members(config)[2].settings == {"agent.gamma": 0.5, "network.core": "gru"}


def test_an_override_ends_an_inherited_sweep_of_its_key():
    config = load_config(load("sweep.agent.gamma=[0.5, 0.6]"), {"agent.gamma": 0.7})
    assert [member.config.agent.gamma for member in members(config)] == [0.7]


def test_agents_can_be_swept():
    found = members(load("sweep.agent.name=[ppo, dqn]"))
    assert [(m.config.agent.name, m.config.collect.num_envs) for m in found] == [
        ("ppo", 4),
        ("dqn", 1),
    ]


WORDS = st.sampled_from(
    [
        "unit",
        "step",
        "linear",
        "fraction",
        "iterations",
        "low",
        "high",
        "id",
        "run",
        "space",
        "dqn",
        "null",
        "a.py:B",
        "agent.gamma",
        "",
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | WORDS
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(0, 2), inner, max_size=3)
    ),
    max_leaves=6,
)
ANY_KEY = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "", "sweep."]),
    st.sampled_from([*KEYS, "extends"]),
    st.sampled_from(["", "", "", ".x"]),
)


@settings(max_examples=1500)
@given(st.sampled_from(sorted(AGENTS)), st.dictionaries(ANY_KEY, VALUES, max_size=3))
def test_any_overrides_give_a_config_or_a_message(tmp_path_factory, agent, overrides):
    with contextlib.suppress(ConfigError):
        config = load_config(load(agent=agent), overrides)
        assert members(config)
        assert resolved_yaml(config).startswith("env:")


@settings(max_examples=600)
@given(
    st.sampled_from(["yaml", "toml", "json"]),
    ANY_KEY,
    st.text("{}[]:,&*!|>-?%@'\"\n\t =#.e01_a\\", max_size=14),
)
def test_any_text_gives_a_config_or_a_message(tmp_path_factory, suffix, key, text):
    path = tmp_path_factory.getbasetemp() / f"fuzz.{suffix}"
    forms = {
        "yaml": f"extends: ppo_cartpole\n{key}: {text}",
        "toml": f'extends = "ppo_cartpole"\n{key} = {text}',
        "json": f'{{"extends": "ppo_cartpole", "{key}": {text}}}',
    }
    path.write_text(forms[suffix])
    for source, overrides in ((path, []), ("ppo_cartpole", [f"{key}={text}"])):
        with contextlib.suppress(ConfigError):
            assert members(load_config(source, overrides))
