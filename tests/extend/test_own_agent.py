"""The examples of extending jaxrl, and what an agent from outside the package gets for free."""

import json
import pickle
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from tests import pages
from tests.pages import ROOT
from tests.probes import flat_weights

SHORT = {
    "agent": {"warmup_env_steps": 20, "batch_size": 8},
    "network.hidden": [8],
    "stop.env_steps": 61,
    "evaluate.episodes": 1,
}


def test_the_td3_example_learns_pendulum_and_resumes_exactly(tmp_path):
    config = load_config(ROOT / "examples/td3.yaml", {"stop.env_steps": 12_000})
    whole = jaxrl.train(config, progress=False)
    assert whole.summary[0]["gradient_steps"] == 11_000
    assert whole.summary[0]["eval_return"] > -300  # a random policy gets about -1,200

    def at_1500(progress):
        return progress.env_steps >= 1500

    short = {"stop.env_steps": 2000}
    stopped = jaxrl.train(config, short, out=tmp_path, callbacks=[at_1500], progress=False)
    assert stopped.summary[0]["env_steps"] < 2000
    resumed = jaxrl.train(config, short, out=tmp_path, resume=True, progress=False)
    assert np.array_equal(*map(flat_weights, (resumed, jaxrl.train(config, short, progress=False))))


def test_ppo_with_adamw_and_an_extra_loss_learns_cartpole():
    run = jaxrl.train(ROOT / "examples/ppo_adamw.yaml", {"stop.env_steps": 40_000}, progress=False)
    last = run.metrics.iloc[-1]
    assert run.summary[0]["eval_return"] > 200
    assert last["extra_loss"] > 0 and last["largest_logit"] > 0


def test_the_commands_take_an_agent_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("td3.py", "td3.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    small = [f"{key}={json.dumps(value)}" for key, value in SHORT.items()]
    swept = [*small, "sweep={agent.target_noise: [0.1, 0.3]}", "runtime.devices=1"]
    explained = pages.run(["explain", "td3.yaml", *swept])
    assert "critic_1, critic_2" in explained and "41" in explained
    pages.run(["train", "td3.yaml", "--out", "run", *swept])
    run = jaxrl.load("run")
    assert [member["gradient_steps"] for member in run.summary] == [41, 41]
    assert not np.array_equal(flat_weights(run, 0), flat_weights(run, 1))
    assert "member" in pages.run(["eval", "run", "--episodes", "1"]).lower()
    pages.run(["report", "run", "--out", "curves.png"])
    pages.run(["export", "run", "--out", "policy.bin"])
    obs = np.float32([[1, 0, 8], [0, -1, -8]])
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.bin").read_bytes()))
    action, carry = run.policy()(obs)
    np.testing.assert_allclose(exported.call(obs, carry)[0], action, atol=1e-5)

    # A run's figures can be read without its agent's code, and its policy says what it needs.
    (tmp_path / "td3.py").unlink()
    run = jaxrl.load("run")
    assert "actor_loss" in run.metrics and run.config.agent.actor_every_updates == 2
    with pytest.raises(jaxrl.JaxrlError, match=r"td3\.py"):
        run.policy()


def test_a_config_with_an_agent_from_a_file_pickles():
    config = load_config(ROOT / "examples/td3.yaml")
    assert pickle.loads(pickle.dumps(config)) == config
