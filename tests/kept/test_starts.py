"""A repeated start neither traces nor compiles, and gives what a first one would."""

import json
import os
import subprocess
import sys

import pytest

import jaxrl
from tests.run.helpers import ROOT, assert_same_run

NOTHING = {"traced": [], "imported": []}
SMALL = {
    "network": {"hidden": [4]},
    "collect": {"num_envs": 2, "steps_per_env": 4},
    "evaluate": {"episodes": 2},
    "stop": {"iterations": 3},
}
PENDULUM = {"id": "Pendulum-v1", "params": {"g": 9.5}, "max_episode_steps": 5}


@pytest.fixture
def start(tmp_path):
    """Runs a command in a new process, with a cache that only this test has."""

    def run(*words, **config):
        if config:
            (tmp_path / "c.json").write_text(json.dumps(SMALL | config))
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": ROOT}
        command = [sys.executable, ROOT / "tests/kept/watched.py", *words]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.slow
def test_every_command_takes_what_was_kept_for_any_seed_budget_and_setting(start, tmp_path):
    first = start("train", "c.json", "--out=first", env=PENDULUM, agent={"name": "ppo"})
    assert first["traced"] and first["imported"] == ["flax", "optax", "gymnax"]
    others = ["seed=3", "agent.learning_rate=0.01", "env.params.g=5.5", "log.every_iterations=1"]
    others += ["schedule_budget.iterations=5"]
    assert start("train", "c.json", *others, "stop.iterations=2", "--out=kept") == NOTHING
    assert start("resume", "kept", "stop.iterations=5") == NOTHING
    assert start("explain", "c.json") == NOTHING
    jaxrl.train(tmp_path / "c.json", [*others, "stop.iterations=5"], out=tmp_path / "new")
    assert_same_run(tmp_path / "kept", tmp_path / "new")
    assert start("eval", "first")["traced"] and start("eval", "kept", "--seed=1") == NOTHING

    entries = sorted((tmp_path / "cache/jaxrl/programs").iterdir())
    assert start("train", "c.json", "runtime.compile_cache=false", "--out=off")["traced"]
    assert sorted(entries[0].parent.iterdir()) == entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-1])
    assert start("train", "c.json", "--out=damaged")["traced"]
    assert start("train", "c.json", "--out=healed") == NOTHING
    assert_same_run(tmp_path / "healed", tmp_path / "first")


def test_a_new_program_is_traced_for_an_env_that_is_known(start):
    # Acrobot holds arrays, which must not be made within the trace that first needs the env.
    start("explain", "c.json", env={"id": "Acrobot-v1"}, agent={"name": "ppo"})
    assert start("train", "c.json", "evaluate.episodes=0", "--out=run")["traced"]


@pytest.mark.slow
def test_a_search_with_replay_is_kept(start):
    tune = {"space": {"agent.gamma": [0.5, 0.9]}, "trials": 2, "trials_per_round": 2, "seeds": 1}
    config = {"env": PENDULUM, "agent": {"name": "td3", "warmup_env_steps": 4, "batch_size": 2}}
    config["tune"] = tune | {"rungs": 1, "final_seeds": 2}
    assert start("tune", "c.json", "--out=first", **config)["traced"]
    assert start("tune", "c.json", "seed=5", "--out=again") == NOTHING


def test_the_programs_for_a_python_env_are_kept(start, tmp_path):
    config = {"env": {"id": "gymnasium:CartPole-v1"}, "agent": {"name": "ppo"}}
    assert start("train", "c.json", "--out=first", **config)["imported"] == ["flax", "optax"]
    assert start("train", "c.json", "--out=again") == NOTHING
    assert_same_run(tmp_path / "again", tmp_path / "first")


def test_a_users_env_is_traced_at_every_start_and_sees_its_data_file(start, tmp_path):
    (tmp_path / "paid.py").write_text(
        "from pathlib import Path\n"
        "from gymnax.environments.classic_control import CartPole\n"
        "class Paid(CartPole):\n"
        "    def step_env(self, *given):\n"
        "        obs, state, _, *rest = super().step_env(*given)\n"
        "        return obs, state, float(Path('reward.txt').read_text()), *rest\n"
    )
    config = {"env": {"id": "paid.py:Paid", "max_episode_steps": 2}, "agent": {"name": "ppo"}}
    for reward in (1, 7):
        (tmp_path / "reward.txt").write_text(str(reward))
        found = start("train", "c.json", f"--out={reward}", **config)
        assert jaxrl.load(tmp_path / str(reward)).summary[0]["eval_return"] == 2 * reward
        assert "matplotlib" not in found["imported"]
    assert not any((tmp_path / "cache/jaxrl/programs").iterdir())
