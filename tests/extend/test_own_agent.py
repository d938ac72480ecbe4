"""The examples of extending jaxrl, and what an agent from outside the package gets for free."""

import json
import pickle
import shutil

import jax
import numpy as np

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


def test_the_ddpg_example_learns_pendulum():
    config = load_config(ROOT / "examples/ddpg.yaml", {"stop.env_steps": 9000})
    whole = jaxrl.train(config, progress=False)
    assert whole.summary[0]["gradient_steps"] == 8000
    assert whole.summary[0]["eval_return"] > -400  # a random policy gets about -1,200


def test_ppo_with_adamw_and_an_extra_loss_learns_cartpole():
    run = jaxrl.train(ROOT / "examples/ppo_adamw.yaml", {"stop.env_steps": 40_000}, progress=False)
    last = run.metrics.iloc[-1]
    assert run.summary[0]["eval_return"] > 200
    assert last["extra_loss"] > 0 and last["largest_logit"] > 0


def test_the_commands_take_an_agent_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ddpg.py", "ddpg.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    small = [f"{key}={json.dumps(value)}" for key, value in SHORT.items()]
    swept = [*small, "sweep={agent.exploration_noise: [0.1, 0.3]}", "runtime.devices=1"]
    explained = pages.run(["explain", "ddpg.yaml", *swept])
    assert "adamw" in explained and "41" in explained
    pages.run(["train", "ddpg.yaml", "--out", "run", *swept])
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

    # Without its agent's file, the run acts by its own copy.
    (tmp_path / "ddpg.py").unlink()
    run = jaxrl.load("run")
    assert "actor_loss" in run.metrics and run.config.agent.actor_every_updates == 1
    np.testing.assert_array_equal(run.policy()(obs)[0], action)


def test_a_config_with_an_agent_from_a_file_pickles():
    config = load_config(ROOT / "examples/ddpg.yaml")
    assert pickle.loads(pickle.dumps(config)) == config
