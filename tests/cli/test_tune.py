import json
import shutil
import signal
import uuid
from types import SimpleNamespace

import optuna
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.running import training
from jaxrl.training import iteration
from jaxrl.tuning.search import Search
from tests.probes import config_for
from tests.running.helpers import write_config

# The return is 3 times the reward, so the best trial is known. A bad observation fails it.
SPACE = {
    "env.params.reward": {"low": 0, "high": 1},
    "env.params.bad_obs_at": [-1, -2, -3, 1],
    "agent.epochs": {"low": 1, "high": 3},
    "agent.learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
}
TUNE = {
    "space": SPACE,
    "trials": 10,
    "trials_per_round": 4,
    "seeds": 2,
    "rungs": 2,
    "final_seeds": 3,
}


@pytest.fixture
def path(tmp_path):
    rate = {"unit": "fraction", "linear": {0: 1, 1: 0}}
    return write_config(
        tmp_path / "a.yaml",
        config_for("ppo", {"tune": TUNE, "agent.learning_rate": rate, "runtime.devices": 1}),
    )


def trials_of(url):
    return optuna.load_study(study_name="jaxrl", storage=url).trials


def test_a_search_prunes_fails_confirms_and_compiles_once(cli, path, tmp_path, monkeypatch):
    traces, advance, out = [], iteration.advance, tmp_path / "t?a/x{y} 9%25[1]"
    monkeypatch.setattr(iteration, "advance", lambda *args: traces.append(1) or advance(*args))
    assert cli("tune", path, "--out", out).status == 0
    assert len(traces) == 2  # the search, and the winner on fresh seeds
    trials = trials_of(f"sqlite:///{shutil.copy(out / 'study.db', tmp_path)}")
    assert len(trials) == 10 and {t.state.name for t in trials} == {"COMPLETE", "PRUNED", "FAIL"}
    assert all(
        (t.state.name == "FAIL") == (t.params["env.params.bad_obs_at"] == "1") for t in trials
    )
    failed = [t for t in trials if t.state.name == "FAIL"]
    assert failed[-1].number > 0 and all("NaN" in t.user_attrs["failure"] for t in failed)
    best = max(
        (t.params for t in trials if t.state.name != "FAIL"), key=lambda p: p["env.params.reward"]
    )
    winner = load_config(out / "best.yaml")
    assert (winner.env.params["reward"], winner.agent.epochs) == (
        best["env.params.reward"],
        best["agent.epochs"],
    )
    assert winner.agent.learning_rate.knots == ((0, best["agent.learning_rate"]), (1, 0))
    result = json.loads((out / "result.json").read_text())
    assert [m["seed"] for m in jaxrl.load(out / result["run"]).summary] == [2, 3, 4]
    assert result["members"][0]["train_return"] == pytest.approx(3 * best["env.params.reward"])
    assert "other values of agent.gamma" in cli("tune", path, "agent.gamma=0.5", "--out", out).err


def test_sigterm_between_rounds_says_how_to_go_on(cli, path, tmp_path, monkeypatch):
    monkeypatch.setattr(Search, "run", lambda _: signal.raise_signal(signal.SIGTERM))
    result = cli("tune", path, "--out", tmp_path / "one")
    assert result.status == 143 and "Continue with the same command" in result.out


def test_an_env_that_raises_fails_its_trial_and_the_search_goes_on(cli, tmp_path):
    code = "from tests.probes import Numbered\nmake = lambda label, **kwargs: Numbered(**kwargs)"
    (tmp_path / "mine.py").write_text(code)
    tune = {"space": {"env.kwargs.crash_at": [6, 7]}, "trials": 2, "seeds": 1, "rungs": 1}
    config = config_for("ppo", {"env.id": f"{tmp_path}/mine.py:make", "tune": tune})
    path = write_config(tmp_path / "a.yaml", config)
    status, _, err = cli("tune", path, "env.kwargs.label=no", "--out", tmp_path / "s")
    assert "Warning" in err.partition("env.kwargs.label")[0]
    assert status == 2 and "no trial was completed" in err and "the simulator broke" in err
    assert [t.state.name for t in trials_of(f"sqlite:///{tmp_path}/s/study.db")] == ["FAIL"] * 2


def test_a_killed_worker_resumes_its_own_trials_in_a_shared_study(cli, path, tmp_path, monkeypatch):
    url, rounds, train = f"sqlite:///{tmp_path}/shared.db", [], training.train_batches

    def die_in_the_second_round(*args, **options):
        rounds.append(1)
        if len(rounds) == 2:
            raise SystemExit(137)
        return train(*args, **options)

    monkeypatch.setattr(training, "train_batches", die_in_the_second_round)
    # A worker's name seeds its draws. The second one's first trial breaks the env at once.
    names = map(uuid.UUID, ["cad2e828cfd84a40859397e2320c0ae7", "8ebbf62769f9432fadb12ed2f68b131e"])
    monkeypatch.setattr("jaxrl.tuning.study.uuid", SimpleNamespace(uuid4=names.__next__))
    assert cli("tune", path, f"tune.storage={url}", "--out", tmp_path / "one").status == 137
    left = [t.number for t in trials_of(url) if t.state.name == "RUNNING"]
    assert len(left) == 3  # the fourth has failed its start-up check
    cli("tune", path, f"tune.storage={url}", "--out", tmp_path / "two")
    assert [t.number for t in trials_of(url) if t.state.name == "RUNNING"] == left
    assert cli("tune", path, f"tune.storage={url}", "--out", tmp_path / "one").status == 0
    assert [t.state.is_finished() for t in trials_of(url)] == [True] * 10
    assert "NaN" in trials_of(url)[6].user_attrs["failure"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune=null", "nothing to search"),
        ("tune.space.agent.gamma={low: 0.5, high: 2}", "from 0 to 1"),
        ("tune={trials_per_round: 10000, seeds: 1000}", "more than 100,000 members"),
        ("sweep.seed=[1, 2]", "Remove sweep"),
    ],
)
def test_a_bad_search_is_refused(cli, path, tmp_path, override, message):
    status, _, err = cli("tune", path, override, "--out", tmp_path / "study")
    assert status == 2 and message in err and not (tmp_path / "study").exists()
