"""A run keeps the user's code, is held to it, and finds it again after a move."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from jaxrl.cli import main
from jaxrl.config.kept import differing_files, kept_code
from jaxrl.config.loading import load_config
from tests.probes import config_for
from tests.projects import isolated, write  # noqa: F401
from tests.run.helpers import stop_at, write_config

ENV = """
import gymnasium, numpy as np
from rewards import Reward

class Env(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.reward = Reward()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([1]), self.reward.pay, False, self.time == 3, {}
"""
NET = "import flax.linen as nn\nclass Net(nn.Module):\n    def __call__(self, x): return x * {}"


def paying(folder, pay):
    rewards = f"class Reward:\n    def __init__(self): self.pay = {pay}.0"
    return write(folder, {"env.py": ENV, "rewards.py": rewards})


def train(name, out, changes=None, **options):
    own = {"env": {"id": str(name), "params": None}, "evaluate.episodes": 1}
    config = config_for("ppo", own | (changes or {}))
    return jaxrl.train(config, out=out, progress=False, **options)


def resume(folder, changes=None, **options):
    return jaxrl.train(folder, changes, out=folder, resume=True, progress=False, **options)


def command(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, words)))
    return ended.value.code, *capsys.readouterr()


def evaluated(capsys, folder):
    _, out, err = command(capsys, "eval", folder, "--episodes", 1, "--json")
    return json.loads(out)["members"][0]["mean_return"], err


def test_an_edit_is_used_in_a_new_run_and_must_be_accepted_in_an_old_one(tmp_path, capsys):
    name, old, new = paying(tmp_path, 1) / "env.py:Env", tmp_path / "old", tmp_path / "new"
    train(name, old, {"evaluate.every_iterations": 1}, callbacks=[stop_at(2)])
    paying(tmp_path, -5)
    assert train(name, new).summary[0]["eval_return"] == -15
    assert list(differing_files([old, new])) == ["rewards.py"]
    for again in (lambda: resume(old), lambda: train(name, new.with_name("old"), resume=True)):
        with pytest.raises(ConfigError, match=rf"trained:\n  {tmp_path}/rewards.py\n.*--accept-e"):
            again()
    assert command(capsys, "resume", old, "--accept-edits")[0] == 0
    run = resume(old)
    assert run.metrics.train_return.tolist() == [3, 3, -15, -15]
    assert run.summary[0]["best_eval_return"] == -15
    assert " then " in differing_files([old, new])["rewards.py"][0]
    assert sorted(x.read_text()[-4:] for x in old.rglob("rewards.py")) == [" 1.0", "-5.0"]


def test_an_accepted_edit_may_change_the_state_of_a_jax_env(tmp_path):
    text = """
import jax.numpy as jnp
from gymnax.environments import environment, spaces
class Env(environment.Environment):
    default_params = property(lambda self: environment.EnvParams(max_steps_in_episode=3))
    def reset_env(self, key, params):
        return jnp.ones(1), environment.EnvState(time=jnp.{}(0))
    def step_env(self, key, state, action, params):
        return jnp.ones(1), state.replace(time=state.time + 1), jnp.float32({}), False, dict()
    def action_space(self, params=None): return spaces.Discrete(2)
    def observation_space(self, params): return spaces.Box(0, 1, (1,))
"""
    write(tmp_path, {"env.py": text.format("int32", 1)})
    train(tmp_path / "env.py:Env", tmp_path / "run", callbacks=[stop_at(2)])
    write(tmp_path, {"env.py": text.format("int16", 5)})
    assert resume(tmp_path / "run", accept_edits=True).metrics.train_return.tolist() == [
        3,
        3,
        15,
        15,
    ]


def test_workers_run_their_own_projects_files_as_they_were_at_the_start(tmp_path):
    names = [f"{paying(tmp_path / f'v{pay}', pay)}/env.py:Env" for pay in (1, 5)]
    changes = {"sweep": {"env.id": names}, "env.workers": 1, "stop.iterations": 1}
    run = train(
        names[0], tmp_path / "run", changes, callbacks=[lambda _: paying(tmp_path / "v5", 1)]
    )
    assert [(m["train_return"], m["eval_return"]) for m in run.summary] == [(3, 3), (15, 15)]
    with pytest.raises(ConfigError, match=rf"trained:\n  {tmp_path}/v5/rewards.py\nUndo"):
        resume(tmp_path / "run")


def test_a_run_follows_its_project_and_takes_no_other_file(tmp_path, capsys):
    first, copy, moved = paying(tmp_path / "first", 1), tmp_path / "copy", tmp_path / "moved"
    paying(tmp_path, -7)
    train(first / "env.py:Env", first / "run", callbacks=[stop_at(1)])
    paying(shutil.copytree(first, copy), 5)
    value, warning = evaluated(capsys, copy / "run")
    assert value == 15 and f"{copy}/rewards.py, edited since training" in warning
    alone = shutil.copytree(first / "run", tmp_path / "far/away/run")
    assert load_config(alone).env.id == f"{first}/env.py:Env"
    first.rename(moved)
    assert load_config(moved / "run").env.id == f"{moved}/env.py:Env"
    assert evaluated(capsys, alone)[0] == 3
    paying(moved, 2)
    value, warning = evaluated(capsys, moved / "run")
    assert value == 3 and f"{moved}/env.py has other content" in warning
    with pytest.raises(ConfigError, match=f"{moved}/rewards.py"):
        resume(moved / "run")
    resume(alone, callbacks=[stop_at(2)])
    run = resume(alone.rename(tmp_path / "once-more"))
    assert run.metrics.train_return.tolist() == [3] * 4 and run.summary[0]["episodes"] == 10
    assert "start again" not in capsys.readouterr().err


def test_a_policy_keeps_its_network_when_the_package_is_edited_or_gone(
    tmp_path, monkeypatch, capsys
):
    project, folder = paying(tmp_path / "project", 1), tmp_path / "run"
    files = {"lab/__init__.py": "", "lab/net.py": "from .parts import Net"}
    monkeypatch.chdir(write(project, files | {"lab/parts.py": NET.format(1)}))
    run = train("env:Env", folder, {"network.torso": "lab.net:Net"}, callbacks=[stop_at(1)])
    assert sorted(kept_code(folder).files) == ["env.py", *files, "lab/parts.py", "rewards.py"]
    value = run.policy().value([1])
    write(project, {"lab/parts.py": NET.format(-9)})
    with pytest.raises(ConfigError, match=r"lab/parts\.py"):
        resume(folder)
    assert run.policy().value([1]) == jaxrl.load(folder).policy().value([1]) == value
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    np.testing.assert_array_equal(jaxrl.load(folder).policy().value([1]), value)
    assert command(capsys, "export", folder, "--out", tmp_path / "policy.bin")[0] == 0
    assert evaluated(capsys, folder)[0] == 3
    assert resume(folder).summary[0]["episodes"] == 10


def test_a_search_is_not_continued_on_edited_code(tmp_path, capsys):
    project, study = paying(tmp_path / "project", 1), tmp_path / "study"
    tune = {"space": {"agent.gamma": [0.5, 0.9]}, "trials": 1, "seeds": 1, "rungs": 1}
    own = {"env": {"id": f"{project}/env.py:Env", "params": None}, "evaluate.episodes": 1}
    config = write_config(tmp_path / "c.yaml", config_for("ppo", own | {"tune": tune}))
    assert command(capsys, "tune", config, "--out", study)[0] == 0
    paying(project, 5)
    status, _, message = command(capsys, "tune", config, "tune.trials=2", "--out", study)
    assert status == 2 and str(project / "rewards.py") in message and "another --out" in message
