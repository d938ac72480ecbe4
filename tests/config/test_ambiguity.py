"""What can be read two ways gets a message, and what cannot is read without one."""

import pytest

from jaxrl import ConfigError
from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.validation import config_warnings

BASE = {
    "yaml": "extends: ppo_cartpole\n{}",
    "toml": 'extends = "ppo_cartpole"\n{}',
    "json": '{{"extends": "ppo_cartpole", {}}}',
}
THOUSANDS = r"the point in 500\.000 can be a decimal point or mark thousands.*500_000"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("network.hidden: [256 256]", r"can be one number or 2.*\[256, 256\]"),
        ("network.hidden: 256 256", "can be one number or 2"),
        ("network.hidden: ['128,128']", "can be one number or 2"),
        ("network.hidden: [64 64]", r"commas between the numbers: \[64, 64\]"),
        ("network.hidden: 1,024", "mark thousands or separate"),
        ("network.hidden: [1,024]", "1,024 can be one number or two"),
        ("sweep.collect.num_envs: [64 128]", "can be one number or 2"),
        ("sweep.agent.minibatch_size: [1,024, 2,048]", "1,024 can be one number or two"),
        ("sweep.collect.num_envs: [1,536, 2,560]", "1,536 can be one number or two"),
        ("sweep.agent.entropy_coef: [0,01]", "0,01 can be one number or two"),
        ("sweep.agent.value_coef: [0,5, 1]", "0,5 can be one number or two"),
        ("env.kwargs.sizes: [500,1,000]", "1,000 can be one number or two"),
        ("stop.env_steps: 500.000", THOUSANDS),
        ("stop.env_steps: '500.000'", THOUSANDS),
        ("stop.env_steps: 1.000.000", "1_000_000"),
        ("sweep.stop.env_steps: [500.000, 7]", THOUSANDS),
        ("agent.gamma: {unit: env_steps, step: {0: 0.9, 500.000: 1}}", THOUSANDS),
        (
            "stop: {env_steps: 1,000,000}",
            "a comma separates keys, so it splits `env_steps: 1,000,000`",
        ),
        ("agent: {gamma: 0,99}", "splits `gamma: 0,99`"),
        ("agent.gamma: {unit: env_steps, step: {0: 0.9, 72,000: 1}}", "72,000`"),
        ("env.kwargs: {shape: (8, 8)}", r"a list like \[1, 2\]"),
        ("env.kwargs: {size:5}", "Write size: 5"),
    ],
)
def test_two_readings_are_refused(read, line, message):
    with pytest.raises(ConfigError, match=rf"a\.yaml:2: .*{message}"):
        read(BASE["yaml"].format(line))
    with pytest.raises(ConfigError, match=f"^command line: .*{message}"):
        load_config("ppo_cartpole", [line.replace(": ", "=", 1)])


@pytest.mark.parametrize(
    ("suffix", "line"),
    [("toml", "stop.env_steps = 500.000"), ("json", '"stop.env_steps": 500.000')],
)
def test_a_point_for_thousands_is_refused_in_every_format(read, suffix, line):
    with pytest.raises(ConfigError, match=THOUSANDS):
        read(BASE[suffix].format(line), suffix)


def test_an_override_is_not_taken_for_a_comment():
    with pytest.raises(ConfigError, match="# starts a comment"):
        load_config("ppo_cartpole", ["env.kwargs.colour=#ff0000"])


@pytest.mark.parametrize(
    ("line", "value", "advice"),
    [
        ("x: no", "no", "Write false"),
        ("x: OFF", "OFF", "Write false"),
        ("x: yes", "yes", "Write true"),
        ("x: None", "None", "Write null"),
        ("x: inf", "inf", "Write .inf"),
        ("x: {deep: [off]}", {"deep": ["off"]}, "Write false"),
        ("x: 10,000", "10,000", "Write a number like 1000"),
        ("x: 10k", "10k", "Write a number like 10000"),
        ("x: \u20130.5", "\u20130.5", "-0.5"),
        ("x: 1'000", "1'000", "Write a number like 10000"),
        ("x: [1 2 3]", ["1 2 3"], "a list like [1, 2]"),
        ("x: (8, 8)", "(8, 8)", "Write [8, 8]"),
        ("x: 10.000", 10.0, "Write 10_000"),
        ("x: 000100", 100, '"000100" in quotes'),
        ("x: [10,500, 20]", [10, 500, 20], "one number or two"),
    ],
)
def test_an_argument_that_may_be_meant_otherwise_is_warned_of(read, line, value, advice):
    config = read(f"extends: ppo_cartpole\nenv:\n  kwargs:\n    {line}\n")
    (warning,) = config_warnings(config)
    assert "a.yaml:4: env.kwargs.x" in warning and advice in warning
    assert config.env.kwargs["x"] == value and type(config.env.kwargs["x"]) is type(value)
    assert not config_warnings(load_config(config, {"env.kwargs.x": 1}))
    assert not config_warnings(read(resolved_yaml(config)))


@pytest.mark.parametrize(
    "override",
    [
        "sweep.env.kwargs.x=[true, no]",
        "env.wrappers=[{id: 'a:B', kwargs: {x: no}}]",
        "env.params.max_steps_in_episode=1.000",
        "stop.seconds=3.600",
    ],
)
def test_the_warning_holds_for_other_keys(override):
    (warning,) = config_warnings(load_config("ppo_cartpole", [override]))
    assert warning.startswith(f"command line: {override.partition('=')[0]}")


def test_the_null_of_toml_does_not_reach_an_env_in_silence(read):
    config = read(BASE["toml"].format('env.kwargs.x = "null"\nagent.target_kl = "null"'), "toml")
    (warning,) = config_warnings(config)
    assert "env.kwargs.x" in warning


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("env.kwargs.x: 'no'", "no"),
        ("env.kwargs.x: 1.125", 1.125),
        ("env.kwargs.x: 2020-01-31", "2020-01-31"),
        ("env.kwargs.x: <pad>", "<pad>"),
        ("env.kwargs.x: [1,10,100]", [1, 10, 100]),
        ("env.kwargs.x: {1: , 2: 3}", {1: None, 2: 3}),
        ("agent.shuffle: no", False),
        ("agent.gamma: 1.000", 1.0),
        ("network.hidden: [256,256]", (256, 256)),
        ("network.hidden: 256,256", (256, 256)),
        ("network.hidden: ['1,024', '1,536', 2 048]", (1024, 1536, 2048)),
        ("stop.env_steps: 123 456", 123_456),
        ("stop.env_steps: 1,000,000", 1_000_000),
        ("stop.env_steps: 500.0", 500),
    ],
)
def test_one_reading_needs_no_message(read, line, expected):
    found = config = read(BASE["yaml"].format(line))
    for name in line.partition(":")[0].split("."):
        found = dict(found)[name]
    assert found == expected and not config_warnings(config)
