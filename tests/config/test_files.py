import json
import time

import pytest

from jaxrl import ConfigError
from jaxrl.config.loading import load_config, presets, resolved_yaml
from jaxrl.config.sweeps import members, to_data

YAML = """\
# café
env:
  id: CartPole-v1
agent:
  name: ppo
  learning_rate: 0.001
  epochs: {unit: iterations, step: {0: 5, 100: 20}}
stop:
  env_steps: 500000
"""
TOML = """\
[env]
id = "CartPole-v1"
[agent]
name = "ppo"
learning_rate = 1e-3
epochs = {unit = "iterations", step = {0 = 5, 100 = 20}}
[stop]
env_steps = 500_000
"""
JSON = """{
\t"env": {"id": "CartPole-v1"},
\t"agent": {"name": "ppo",
\t\t"learning_rate": 1e-3,
\t\t"epochs": {"unit": "iterations", "step": {"0": 5, "100": 20}}},
\t"stop": {"env_steps": 5e5}
}"""
TEXTS = {"yaml": YAML, "toml": TOML, "json": JSON}


def check(config):
    assert (config.agent.name, config.agent.learning_rate) == ("ppo", 0.001)
    assert config.agent.epochs.knots == ((0, 5), (100, 20))
    assert config.stop.env_steps == 500_000


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_format_encoding_and_line_end(read, suffix, newline, encoding):
    check(read(TEXTS[suffix].replace("\n", newline).encode(encoding), suffix))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.001", "1e-3"),
        ("0.001", "'1E-3'"),
        ("500000", "5e5"),
        ("500000", "500_000"),
        ("500000", '"500,000"'),
        ("ppo", "PPO"),
        ("iterations", "Iterations"),
        ("  name", "\u00a0\u00a0name"),
        ("stop:\n  env_steps", "network:\nstop.env_steps"),
        ("  name: ppo", "  <<: {name: ppo}"),
        ("# café", "---"),
    ],
)
def test_as_people_type_it(read, old, new):
    check(read(YAML.replace(old, new)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("word", ["café", "Größe ÄÖÜäöüß", "±10 µs ½ § «€»"])
def test_values_keep_their_letters(read, encoding, word):
    config = read(f"{YAML}env.kwargs.name: {word}\n".encode(encoding))
    assert config.env.kwargs == {"name": word}


@pytest.mark.parametrize(
    "comment",
    [b"\xff", b"\x81", "学习率".encode("gbk"), "学習率、です".encode("shift_jis")],
)
def test_the_bytes_of_a_comment_do_not_matter(read, comment):
    check(read(YAML.encode() + b"# " + comment))


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", 'seed: 1\nenv: {id: "\\UFFFFFFFF"}', r":2: .*UFFFFFFFF is no character"),
        ("yaml", 'env: {id: "\\U00110000"}', "single quotes"),
        ("yaml", 'env: {id: "C:\\Users\\env.py:Env"}', "single quotes"),
        ("yaml", 'env: {id: "\\ud800"}', "Correct or quote it"),
        ("toml", 'env.id = "\\UFFFFFFFF"', ":1: not valid TOML"),
        ("json", '{"é": "éééééé",\n"env": "C:\\data"\n}', ":2: not valid JSON: Invalid escape"),
    ],
)
def test_a_bad_escape_gets_a_message(read, suffix, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text, suffix)


def test_commas_in_text_are_not_counted_as_values(read):
    rows = "  1,2,3,4,5,6,7,8,9,0\n" * 25_000
    config = read(f"{YAML}env.kwargs.table: |\n{rows}")
    assert config.env.kwargs["table"].count(",") == 225_000


def test_json_with_comments_and_a_trailing_comma(read):
    config = read(
        JSON.replace("5e5}", "5e5,} // the budget").replace("CartPole-v1", "a//b,}"), "json"
    )
    assert (config.env.id, config.stop.env_steps) == ("a//b,}", 500_000)


@pytest.mark.parametrize(("suffix", "line"), [("yaml", 6), ("toml", 5), ("json", 4)])
def test_an_error_names_file_line_key_and_fix(read, suffix, line):
    with pytest.raises(
        ConfigError, match=rf"a\.{suffix}:{line}: agent\.lerning_rate: .*learning_rate\?"
    ):
        read(TEXTS[suffix].replace("learning_rate", "lerning_rate"), suffix)


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", YAML + "  env_steps: 1\n", r":10: stop.env_steps: already set on line 9"),
        ("yaml", YAML + "stop.env_steps: 1\n", r":10: stop.env_steps: set twice"),
        ("toml", TOML + "env_steps = 1\n", r":9: .*env_steps = 1"),
        ("json", JSON.replace("5e5", '5e5, "env_steps": 1'), r":6: env_steps: set twice"),
        ("yaml", YAML.replace("  id", "\tid"), r":3: .*spaces, not tabs"),
        ("json", "", "an empty file"),
        ("yaml", "a: !!python/object/apply:os.getcwd []", "is not read"),
        ("yaml", "a: &a [*a]", "contain themselves"),
        ("yaml", "[" * 100_000, "nested more than 32"),
        ("json", "[" * 100_000, "nested more than 32"),
        ("toml", "a = " + "[" * 100_000, "nested more than 32"),
        ("yaml", "#" * 1_000_001, "1,000,000 bytes"),
        (
            "yaml",
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)),
            "nested aliases",
        ),
        ("yaml", "extends: a.yaml", "a.yaml -> a.yaml loops"),
        ("yaml", "extends: ppo_cartpol", r":1: extends: .*ppo_cartpole\?"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_refused_quickly(read, suffix, text, message):
    began = time.process_time()
    with pytest.raises(ConfigError, match=message):
        read(text, suffix)
    assert time.process_time() - began < 5


def test_extends_and_paths_are_relative_to_their_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/env.py").touch()
    (tmp_path / "sub/base.json").write_text(
        json.dumps({"extends": "ppo_cartpole", "env": {"id": "env.py:Mine"}, "seed": 1})
    )
    (tmp_path / "a.toml").write_text('extends = "sub/base.json"\nseed = 2\nnum_seeds = 5')
    config = load_config(tmp_path / "a.toml", ["num_seeds=3"])
    assert (config.env.id, config.seed, config.num_seeds) == (f"{tmp_path}/sub/env.py:Mine", 2, 3)


@pytest.mark.parametrize("preset", presets())
@pytest.mark.parametrize(
    "overrides", [[], ["sweep.network.activation=[elu, relu]", "sweep.agent.gamma=[0.5, '6e-1']"]]
)
def test_the_resolved_config_gives_the_same_members(read, preset, overrides):
    def described(config):
        return [(m.number, m.seed, m.settings, to_data(m.config)) for m in members(config)]

    config = load_config(preset, overrides)
    again = read(resolved_yaml(config))
    assert described(again) == described(config)
    assert resolved_yaml(again) == resolved_yaml(config)
