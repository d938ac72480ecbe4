"""Credentials: masked in what is made for sharing, and kept out of the run folder by `${NAME}`."""

import json
import pickle
import sys

import numpy as np
import onnx
import pytest

import jaxrl
from jaxrl.config.secrets import masked, masked_message
from jaxrl.envs.python.variables import with_variables, without_variables
from jaxrl.storage.checkpoints import Checkpoints
from tests.probes import Numbered, config_for
from tests.run.helpers import stop_at

pytestmark = pytest.mark.usefixtures("kept_programs")

NAMES = "api_key apiKey X-API-Key APIKEY hf_token db_password client_secret AWS_SECRET_ACCESS_KEY"


@pytest.mark.parametrize("name", [*NAMES.split(), "broker_key", "auth", "password_2", "db_pass"])
def test_a_credential_is_known_by_its_name(name):
    data = {
        "env": {"wrappers": [{"kwargs": {name: "abc123"}}]},
        f"sweep.a.{name}": ["abc123", "x-12"],
    }
    hidden = {"env": {"wrappers": [{"kwargs": {name: "***"}}]}, f"sweep.a.{name}": ["***", "***2"]}
    assert masked(data) == hidden == masked(hidden)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("postgresql://me:p@ss/w@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("redis://:abc@db", "redis://:***@db"),
        (
            "https://abc@host/x?n=1&access_token=d&m=2",
            "https://***@host/x?n=1&access_token=***2&m=2",
        ),
        ("host=db password=abc", "host=db password=***"),
        ('{"n": 1, "api_key": "abc"}', '{"n": 1, "api_key": "***"}'),
        ("Authorization: token abc", "Authorization: token ***"),
        (["--token", "abc", "--fast"], ["--token", "***", "--fast"]),
        ({"credentials": {"pin": 1234}}, {"credentials": {"pin": "***"}}),
        ({"headers": ["Bearer abc.def"]}, {"headers": ["Bearer ***"]}),
    ],
)
def test_a_credential_is_found_inside_a_value(value, shown):
    assert masked({"x": value}) == {"x": shown}


def test_other_settings_stay_readable():
    data = {"max_tokens": 5, "tokenizer": "bpe", "obs_key": "camera_1", "use_token": True}
    data |= {"token": "${TOKEN}", "token_file": "a.txt", "url": "mysql://me@db:1/a@b", "key": 3}
    data |= {"id": "my.auth:Wrapper"}
    assert masked(data) == data


def test_a_message_loses_the_configs_credentials(monkeypatch):
    monkeypatch.setenv("URL", "mysql://me:abc@db")
    data = {"storage": "${URL}", "token": "qrs"}
    assert masked_message("no abc for qrs in abcd", data) == "no *** for *** in abcd"


def test_a_pickle_holds_a_variables_name_and_gets_its_new_value(monkeypatch):
    def state(key, short):
        return [key, f"Bearer {key}", key.encode(), short, "1 and 1", np.ones(10**5).tolist()]

    monkeypatch.setenv("KEY", "abc123")
    monkeypatch.setenv("SHORT", "1")
    saved = without_variables([pickle.dumps(state("abc123", "1"), 5), b""], ["${KEY}", "${SHORT}"])
    assert b"abc123" not in saved[0]
    monkeypatch.setenv("KEY", "é" * 300)
    monkeypatch.setenv("SHORT", "22")
    assert pickle.loads(with_variables(saved)[0]) == state("é" * 300, "22")


class Broker(Numbered):
    """Pays the length of its key at each step."""

    def __init__(self, login, api_key, steps=1000):
        super().__init__(length=steps)
        self.url = f"broker/{login}"

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(len(self.url) - len("broker/")), *rest


@pytest.mark.slow
def test_a_run_keeps_credentials_to_itself_and_resumes(tmp_path, monkeypatch):
    changes = {
        "env": {"id": f"{__name__}:Broker", "workers": 1},
        "env.kwargs": {"login": "${BROKER}", "api_key": "written-key", "steps": 16},
        "evaluate": {"episodes": 1, "test_env.kwargs.steps": 2},
        "log": {"wandb.mode": "offline", "tensorboard": True},
    }
    config, out = config_for("ppo", changes), tmp_path / "run"
    with pytest.raises(jaxrl.ConfigError, match=r"env.kwargs.login: .* BROKER, which is not set"):
        jaxrl.train(config, out=out)
    monkeypatch.setenv("BROKER", "from-the-shell")
    monkeypatch.setattr(sys, "argv", ["jaxrl", "train", "env.kwargs={api_key: written-key}"])
    jaxrl.train(config, out=out, callbacks=[stop_at(2)])
    envs = Checkpoints(out / "checkpoints/group-0").newest(print).arrays("host.")
    assert b"broker/" in (pickles := envs["host.bytes"].tobytes()) and b"the-shell" not in pickles

    monkeypatch.setenv("BROKER", "new-value")
    run = jaxrl.train(out, out=out, resume=True)
    assert (run.summary[0]["train_return"], run.summary[0]["test_return"]) == (8 * 14 + 8 * 9, 18)
    monkeypatch.delenv("BROKER")
    jaxrl.export(out, out / "policy.onnx", batch=1)
    described = {x.key: x.value for x in onnx.load(out / "policy.onnx").metadata_props}
    origin = json.loads(described["run"])
    assert (origin["name"], origin["iteration"]) == ("run", 4)
    assert origin["config"]["env"]["kwargs"] == {
        "login": "${BROKER}",
        "api_key": "***",
        "steps": 16,
    }

    def holding(text):
        """The run's copy of this file, which defines the env, does not count."""
        files = (x for x in out.rglob("*") if x.is_file() and x.suffix != ".py")
        return {x.name for x in files if text in x.read_bytes()}

    assert holding(b"written-key") == {"config.yaml", "config.lock.yaml"}
    assert not holding(b"the-shell") | holding(b"new-value") and any(out.rglob("*.wandb"))
