"""A run's config.yaml gives an env the same arguments again, or asks for them by key."""

import datetime
import enum
import json
import shutil
import zoneinfo

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import ConfigError
from jaxrl.cli import main
from jaxrl.config.loading import load_config, resolved_yaml
from jaxrl.config.objects import usable
from jaxrl.config.stored import changed_keys, usable_env
from jaxrl.config.sweeps import members, resolved_data

DAY = datetime.date(2020, 1, 31)
ENV = """
import gymnasium
import numpy as np


class Calendar(gymnasium.Env):
    '''Pays the day of the month, and the sum of a table.'''

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, start, table=None, flag=None):
        self.pay = start.day + (0 if table is None else table.price.sum())

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(self.pay), True, False, {}
"""
TOML = """
env = {id = "calendar_env.py:Calendar", kwargs = {start = 2020-01-31}}
agent = {name = "ppo", epochs = 1}
network = {hidden = [2]}
collect = {num_envs = 1, steps_per_env = 4}
stop = {iterations = 1}
evaluate = {episodes = 1}
"""


class Side(enum.IntEnum):
    BUY = 1


def given(**kwargs):
    return load_config("ppo_cartpole", {"env.kwargs": kwargs})


@pytest.mark.parametrize(
    "value",
    [
        DAY,
        datetime.datetime(2020, 1, 31, 7, 30, 1, 250, datetime.UTC),
        datetime.time(7, 30),
        [{"days": [DAY]}],
        "2020-01-31",
        "<DataFrame>",
        "no",
        "1,000",
        json.dumps,
        enum.Enum,
        np.arange(6, dtype=np.int16).reshape(2, 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_argument_survives(read, value):
    config = given(x=value)
    again = read(resolved_yaml(config))
    assert repr(usable_env(again.env).kwargs["x"]) == repr(value)
    assert resolved_yaml(again) == resolved_yaml(config)
    assert not changed_keys(resolved_data(again), resolved_data(config))


def test_an_enum_and_a_jax_array_survive(read):
    again = read(resolved_yaml(given(side=Side.BUY, x=jnp.array([0.5, 2]))))
    kwargs = usable_env(again.env).kwargs
    assert kwargs["side"] is Side.BUY
    assert repr(kwargs["x"]) == repr(jnp.array([0.5, 2]))


@pytest.mark.parametrize(
    "value",
    [
        pd.DataFrame({"price": [1]}),
        pd.Series([1]),
        np.zeros(2000),
        lambda: 0,
        json.JSONDecoder().decode,
        {1, 2},
        {(0, 1): 2},
        datetime.datetime(2020, 1, 31, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        [0.5] * 300_000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_saved_is_asked_for(read, value):
    config = given(x=value, size=3)
    again = read(resolved_yaml(config))
    assert again.env.kwargs["size"] == 3
    with pytest.raises(ConfigError, match=r"^env\.kwargs\.x: the run was given a Python object"):
        usable_env(again.env)
    assert not changed_keys(resolved_data(again), resolved_data(config))
    other = resolved_data(given(x=value, size=4))
    assert changed_keys(resolved_data(again), other) == ["env.kwargs.size"]


def test_wrappers_networks_and_sweeps_ask_too(read):
    tables = [pd.DataFrame({"price": [i]}) for i in range(2)]
    changes = {
        "env.wrappers": [{"id": "a:B", "kwargs": {"table": tables[0]}}],
        "network.torso": "a:B",
        "sweep.network.kwargs.table": tables,
    }
    first, second = members(read(resolved_yaml(load_config("ppo_cartpole", changes))))
    with pytest.raises(ConfigError, match=r"^env\.wrappers\.0\.kwargs\.table: .*<DataFrame>"):
        usable_env(first.config.env)
    with pytest.raises(ConfigError, match=r"^network\.kwargs\.table: .*<DataFrame>"):
        usable(second.config.network.kwargs, "network.kwargs")


def test_a_date_that_the_first_release_dropped_is_asked_for(read):
    text = resolved_yaml(given(start="X")).replace("start: X", "start: <date>")
    with pytest.raises(ConfigError, match=r"^env\.kwargs\.start: .*<date>"):
        usable_env(read(text).env)
    again = read(text, "yaml", "env.kwargs.start=!!timestamp 2020-01-31")
    assert usable_env(again.env).kwargs == {"start": DAY}
    assert not changed_keys(resolved_data(read(text)), resolved_data(again))


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "calendar_env.py").write_text(ENV)
    (folder / "a.toml").write_text(TOML)
    return folder


def evaluate(capsys, folder, *overrides):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["eval", str(folder), "--episodes", "1", "--json", *overrides])
    out, err = capsys.readouterr()
    return [member["mean_return"] for member in json.loads(out)["members"]] if out else None, err


def test_eval_gets_a_swept_date(project, capsys):
    sweep = {"sweep.env.kwargs.start": [DAY]}
    jaxrl.train(project / "a.toml", sweep, out=project / "run", progress=False)
    assert evaluate(capsys, project / "run")[0] == [31]


def test_a_run_with_a_table_opens_and_resumes_once_it_is_given(project, capsys):
    run, table = project / "run", {"env.kwargs.table": pd.DataFrame({"price": [100, 200]})}
    jaxrl.train(project / "a.toml", table, out=run, progress=False)
    assert jaxrl.load(run).policy()([1.0])[0] in (0, 1)
    assert "env.kwargs.table: the run was given a Python object" in evaluate(capsys, run)[1]
    with pytest.raises(ConfigError, match=r"config\.yaml:\d+: env\.kwargs\.table: "):
        jaxrl.train(run, {"stop.iterations": 2}, out=run, resume=True)
    longer = jaxrl.train(run, table | {"stop.iterations": 2}, out=run, resume=True, progress=False)
    assert (longer.summary[0]["iterations"], longer.summary[0]["eval_return"]) == (2, 331)


def saved_in(project, **changes):
    run = project / "runs/a"
    run.mkdir(parents=True)
    config = load_config(project / "a.toml", changes)
    (run / "config.yaml").write_text(resolved_yaml(config))
    return resolved_data(config)


def test_paths_without_a_record_follow_a_moved_project(project):
    (project / "runs/first").mkdir(parents=True)
    (project / "parts").mkdir()
    for name in ("parts/net.py", "net.py"):
        (project / name).touch()
    torso = {"network.torso": f"{project}/parts/net.py:Net"}
    before = saved_in(project, init_from=project / "runs/first", **torso)
    moved = project.rename(project.with_name("moved"))
    config = load_config(moved / "runs/a")
    assert (config.env.id, config.network.torso, config.init_from.run) == (
        f"{moved}/calendar_env.py:Calendar",
        f"{moved}/parts/net.py:Net",
        f"{moved}/runs/first",
    )
    assert not changed_keys(before, resolved_data(config))


def test_a_file_that_lay_above_the_project_is_not_taken_for_its_own(project):
    before = saved_in(project)
    project.with_name("calendar_env.py").touch()
    (project / "calendar_env.py").unlink()
    assert load_config(project / "runs/a").env.id == before["env"]["id"]


def test_a_copy_of_a_file_is_no_change_but_other_code_is(project):
    before = saved_in(project)
    copy = shutil.copytree(project, project.with_name("copy"))
    assert load_config(copy / "runs/a").env.id == before["env"]["id"]
    assert not changed_keys(before, resolved_data(load_config(copy / "a.toml")))
    (copy / "calendar_env.py").write_text(ENV.replace("start.day", "0"))
    assert changed_keys(before, resolved_data(load_config(copy / "a.toml"))) == ["env.id"]
