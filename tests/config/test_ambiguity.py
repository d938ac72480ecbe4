"""What can be read two ways is refused, and what cannot is read."""

import re

import pytest

from jaxrl import ConfigError
from jaxrl.config.loading import load_config, resolved_yaml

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
    ("value", "advice"),
    [
        ("no", "Write false"),
        ("OFF", "Write false"),
        ("yes", "Write true"),
        ("None", "Write null"),
        ("inf", "Write .inf"),
        ("{deep: [off]}", "Write false"),
        ("10,000", "Write a number like 1000"),
        ("10k", "Write a number like 10000"),
        ("\u20130.5", "-0.5"),
        ("1'000", "Write a number like 10000"),
        ("[1 2 3]", "a list like [1, 2]"),
        ("(8, 8)", "Write [8, 8]"),
        ("10.000", "Write 10_000"),
        ("000100", '"000100" in quotes'),
        ("[10,500, 20]", "one number or two"),
    ],
)
def test_an_argument_that_may_be_meant_otherwise_is_refused(read, value, advice):
    with pytest.raises(ConfigError, match=rf"a\.yaml:4: env\.kwargs\.x.*{re.escape(advice)}"):
        read(f"extends: ppo_cartpole\nenv:\n  kwargs:\n    x: {value}\n")
    stored = resolved_yaml(load_config("ppo_cartpole", {"env.kwargs.x": value}))
    assert read(stored).env.kwargs["x"] == value


@pytest.mark.parametrize(
    "override",
    [
        "sweep.env.kwargs.x=[true, no]",
        "env.wrappers=[{id: 'a:B', kwargs: {x: no}}]",
        "evaluate.env.kwargs.x=off",
        "env.params.max_steps_in_episode=1.000",
        "stop.seconds=3.600",
    ],
)
def test_the_refusal_holds_for_other_keys(override):
    with pytest.raises(ConfigError, match=f"^command line: {override.partition('=')[0]}"):
        load_config("ppo_cartpole", [override])


@pytest.mark.parametrize("value", ['"null"', "10.000"])
def test_the_refusal_holds_for_toml(read, value):
    with pytest.raises(ConfigError, match=r"a\.toml:3: env\.kwargs\.x: "):
        read(BASE["toml"].format(f'agent.target_kl = "null"\nenv.kwargs.x = {value}'), "toml")


def test_only_the_first_release_stored_such_text_without_quotes(read):
    stored = resolved_yaml(load_config("ppo_cartpole", {"env.kwargs.x": "no"}))
    edited = stored.replace('"no"', "no")
    with pytest.raises(ConfigError, match="Write false"):
        read(edited)
    assert read(re.sub(r" *image_layout: .*\n", "", edited)).env.kwargs["x"] == "no"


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
    found = read(BASE["yaml"].format(line))
    for name in line.partition(":")[0].split("."):
        found = dict(found)[name]
    assert found == expected
