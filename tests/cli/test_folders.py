"""Run folders as people name, move and edit them."""

import json
import shutil
import socket

import numpy as np
import pytest

import jaxrl
from jaxrl.cli.tables import closing_table
from tests.probes import config_for, flat_weights
from tests.run.helpers import ROOT

pytestmark = pytest.mark.usefixtures("kept_programs")

NAME = "lr[0.1]/t?a{y}%25"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / NAME
    changes = {"env.id": "CartPole-v1", "evaluate.episodes": 1, "checkpoint.keep": 1}
    return jaxrl.train(config_for("ppo", changes), out=folder).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / NAME)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_every_command_takes_a_path_that_looks_like_a_pattern(cli, run):
    assert cli("resume", run, "stop.iterations=5").status == 0
    assert jaxrl.load(run).summary[0]["iterations"] == 5
    assert cli("eval", run, "--episodes", 1).status == 0
    assert cli("report", run, "--out", run / "a[1].svg").status == 0
    assert cli("export", run, "--out", run / "a[1].bin").status == 0
    assert cli("render", run, "--steps", 1).status == 0
    assert all((run / name).stat().st_size for name in ("a[1].svg", "a[1].bin", "member-0.gif"))
    state = jaxrl.Trainer(run, [f"init_from={run}"]).init()
    np.testing.assert_array_equal(state.learner.weights.flat[0], flat_weights(jaxrl.load(run)))


@pytest.mark.parametrize("url", ["gs://bucket.invalid/run", "s3://bucket.invalid/run"])
def test_a_url_is_refused_with_no_connection(cli, trained, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    for command in (
        ["train", "ppo_cartpole", "--out", url],
        ["tune", ROOT / "examples/tune_acrobot.yaml", "--out", url],
        ["resume", url],
        ["eval", url],
        ["report", trained, "--out", f"{url}.html"],
        ["export", trained, "--out", f"{url}.bin"],
        ["render", trained, "--out", f"{url}.gif"],
    ):
        status, _, err = cli(*command)
        assert status == 2 and url in err and "is a URL" in err
    with pytest.raises(jaxrl.ConfigError, match="is a URL"):
        jaxrl.train("ppo_cartpole", out=url)
    assert list(tmp_path.iterdir()) == []


def test_a_log_with_semicolons_is_refused_and_nothing_changes(cli, run):
    edit(run / "metrics.csv", ",", ";")
    before = contents(run)
    for command in (["resume", run, "stop.iterations=5"], ["report", run]):
        status, _, err = cli(*command)
        assert status == 2 and "metrics.csv: its first line names no column member" in err
    assert contents(run) == before


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("activation: tanh", "activation: relu", r"network.activation: 'tanh' -> 'relu'"),
        ("gamma: 0.99", "gamma: 0.5", "agent.gamma: 0.99 -> 0.5"),
    ],
)
def test_an_edited_config_is_refused_by_key(cli, run, old, new, change):
    edit(run / "config.yaml", old, new)
    before = contents(run)
    for command in ("resume", "eval"):
        status, _, err = cli(command, run)
        assert status == 2 and change in err
    assert contents(run) == before


def test_eval_names_the_edits_to_the_env_that_it_follows(cli, run):
    edit(run / "config.yaml", "max_episode_steps: null", "max_episode_steps: 2")
    status, _, err = cli("eval", run, "--episodes", "2")
    assert status == 0 and "env.max_episode_steps: null -> 2" in err


def test_a_budget_that_is_raised_in_the_file_is_what_fractions_refer_to(cli, run):
    edit(run / "config.yaml", "iterations: 4", "iterations: 5")
    assert cli("resume", run).status == 0
    config = jaxrl.load(run).config
    assert (config.stop.iterations, config.schedule_budget.iterations) == (5, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gamma: 0.99", "gamma: 0.5", "agent.gamma: member 0 was trained with 0.99, not 0.5"),
        ("seed: 0", "seed: 3", "seed: member 0 was trained with 0, not 3"),
    ],
)
def test_a_run_of_the_first_release_is_checked_by_its_checkpoint(cli, tmp_path, old, new, message):
    run = shutil.copytree(ROOT / "tests/samples/format-1", tmp_path / "run")
    edit(run / "config.yaml", old, new)
    status, _, err = cli("resume", run)
    assert status == 2 and message in err


def test_a_project_with_its_own_env_file_resumes_after_a_move(cli, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/mine.py").write_text("from tests.probes import Clock\n")
    config = config_for("ppo", {"env.id": f"{tmp_path}/old/mine.py:Clock"})
    jaxrl.train(config, out=tmp_path / "old/runs/a")
    run = (tmp_path / "old").rename(tmp_path / "new") / "runs/a"
    assert cli("resume", run, "stop.iterations=5").status == 0
    corrected = (tmp_path / "new/mine.py").rename(tmp_path / "renamed.py")
    assert cli("resume", run, "stop.iterations=6", f"env.id={corrected}:Clock").status == 0
    assert jaxrl.load(run).summary[0]["iterations"] == 6


def test_a_finished_run_is_evaluated_again_for_other_episodes(cli, run, tmp_path):
    first = jaxrl.load(run).summary[0]["eval_return"]
    assert cli("resume", run, "evaluate.episodes=20").status == 0
    (member,) = jaxrl.load(run).summary
    expected = jaxrl.train(run).summary[0]["eval_return"]
    assert member["eval_return"] == member["best_eval_return"] == expected != first


def test_train_and_report_print_the_same_statistic(cli, run):
    summary = json.loads((run / "summary.json").read_text())
    returns = [0, 1, 1, 1, 2, 4, 5, 100]  # the median is 1.5
    summary["members"] = [summary["members"][0] | {"eval_return": x} for x in returns]
    (run / "summary.json").write_text(json.dumps(summary))
    tables = closing_table(summary), cli("report", run, "--out", run / "a.svg").out
    ours, theirs = (text.splitlines()[1].split()[1:5] for text in tables)
    assert ours == theirs and ours[:2] == ["8", "2"]
