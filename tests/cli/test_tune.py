import json
import math
import shutil
import signal
import uuid
from types import SimpleNamespace

import gymnasium
import optuna
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.engine import loop
from jaxrl.plan.env_cache import EnvCache
from jaxrl.run import training
from jaxrl.storage.folder import RunFolder
from jaxrl.tuning.search import Search
from jaxrl.tuning.space import SearchSpace
from jaxrl.tuning.study import Study
from tests.probes import Numbered, config_for
from tests.run.helpers import write_config

SECRET = "hunter22"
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
    traces, advance, out = [], loop.advance, tmp_path / "t?a/x{y} 9%25[1]"
    monkeypatch.setattr(loop, "advance", lambda *args: traces.append(1) or advance(*args))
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


class Fragile(Numbered):
    """Pays `pay` for an episode of one step, and raises when it is driven too hard."""

    action_space = gymnasium.spaces.Box(-1e6, 1e6, (1,))

    def __init__(self, pay=1, size=1.0, api_key=None):
        super().__init__(length=1)
        self.pay = pay

    def step(self, action):
        if abs(action[0]) > 50:
            raise RuntimeError(f"the simulator at https://a:{SECRET}@b blew up")
        return self.look(), float(self.pay), True, False, {}


def test_only_the_trials_that_raise_fail_and_the_winner_is_tested(cli, tmp_path):
    tune = {"space": {"agent.learning_rate": [1e-5, 1e-4, 100]}, "trials": 6, "seeds": 1}
    changes = {
        "env": {"id": f"{__name__}:Fragile", "kwargs.api_key": SECRET},
        "evaluate": {"episodes": 1, "env.kwargs.pay": 2, "test_env.kwargs.pay": 7},
        "tune": tune | {"rungs": 1, "final_seeds": 1},
    }
    path, out = write_config(tmp_path / "a.yaml", config_for("ppo", changes)), tmp_path / "s"
    status, printed, err = cli("tune", path, "--out", out)
    assert status == 0 and "nothing was chosen: 7\n" in printed
    trials = trials_of(f"sqlite:///{out}/study.db")
    failed = [t.params["agent.learning_rate"] == "100.0" for t in trials]
    assert [t.value for t in trials] == [None if x else 2 for x in failed] and any(failed)
    assert all("blew up" in t.user_attrs["failure"] for t in trials if t.value is None)
    shared = printed + err + (out / "result.json").read_text()
    assert SECRET not in shared and SECRET.encode() not in (out / "study.db").read_bytes()


def space_of(agent, changes, **params):
    space = {"tune.space.agent.learning_rate": [0.1, 0.2]}
    return SearchSpace(config_for(agent, space | changes, **params), EnvCache())


@pytest.mark.parametrize(
    ("agent", "changes", "budgets"),
    [
        ("dqn", {"agent.warmup_env_steps": 500, "stop.env_steps": 1500}, [750, 1000, 1500]),
        ("sac", {"agent.warmup_env_steps": 800, "stop.iterations": 108}, [102, 104, 108]),
        ("dqn", {"agent.warmup_env_steps": 500, "stop.env_steps": 508}, [504, 504, 508]),
        ("ppo", {"stop.env_steps": 20}, [8, 10, 20]),
    ],
)
def test_every_rung_has_the_warm_up_and_learns(agent, changes, budgets):
    space = space_of(agent, {"stop.iterations": None, "evaluate.episodes": 1} | changes)
    assert [max(space.budget(space.config, rung).values()) for rung in range(3)] == budgets


def test_a_search_inside_the_warm_up_is_refused():
    with pytest.raises(jaxrl.ConfigError, match="ends before the first gradient step"):
        space_of("dqn", {"agent.warmup_env_steps": 32})


def test_no_trial_is_pruned_by_its_number_or_without_a_score(tmp_path):
    study, scores = Study(space_of("ppo", {}), RunFolder(tmp_path)), [1, 2, 2, 2, math.nan]
    trials = study.ask(len(scores))
    for trial, score in zip(trials, scores, strict=True):
        study.report(trial, score)
    assert [study.judge(trial) for trial in trials] == [False, True, True, True, True]


def test_whole_numbers_are_drawn_for_the_keys_that_take_them():
    def whole(changes, *keys):
        ranges = {f"tune.space.{key}": {"low": 1, "high": 4} for key in keys}
        return space_of("ppo", changes | ranges).whole_keys

    keys = ["env.action_repeat", "env.frame_stack", "network.hidden", "env.params.terminate_at"]
    assert whole({}, *keys, "agent.value_coef", "env.params.reward") == keys
    assert whole({"env.id": Fragile}, "env.kwargs.pay", "env.kwargs.size") == ["env.kwargs.pay"]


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
        ("tune.storage=${NO_SUCH_URL}", "tune.storage: this reads the environment variable NO_"),
    ],
)
def test_a_bad_search_is_refused(cli, path, tmp_path, override, message):
    status, _, err = cli("tune", path, override, "--out", tmp_path / "study")
    assert status == 2 and message in err and not (tmp_path / "study").exists()
