"""Teams, self-play, opponents and matches."""

import functools
import json
from types import SimpleNamespace

import jax
import numpy as np
import onnxruntime
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sections import EnvConfig
from jaxrl.core import games
from jaxrl.envs import make_env
from jaxrl.envs.games import trial
from tests import pages
from tests.games import envs, python_envs
from tests.games.envs import config
from tests.games.test_streams import always_one
from tests.pages import plan_of

QUICK = {"network": {"hidden": [8]}, "evaluate": {"episodes": 4}}
PPO = {
    "agent": {"name": "ppo", "learning_rate": 0.02},
    "collect": {"num_envs": 16, "steps_per_env": 4},
}


def trained(env, changes=None, out=None, **sections):
    data = QUICK | PPO | {"env": {"id": env}, "stop": {"iterations": 30}} | sections
    return jaxrl.train(data, changes, out=out, progress=False)


def always_zero(obs):
    return 0 if obs["observation"][1] in (1, 2) else None  # plain Python, and only on its own turn


def test_teams_with_different_spaces_train_side_by_side_and_export_apart(tmp_path):
    norms = {"agent.normalize_observations": True, "agent.normalize_rewards": True}
    run = trained(envs.Unequal, norms, out=tmp_path / "run")
    assert run.policy(player="picker")(np.ones(2))[0] == 2
    assert run.policy(player="steerer")(np.ones(1))[0] == pytest.approx([3], abs=0.3)
    assert {"entropy", "entropy/picker", "entropy/steerer"} <= set(run.metrics.columns)
    (point,) = plan_of(run.config)["groups"][0]["settings"]
    counts = ("gradient_steps", "samples_trained")
    assert (
        [point["totals"][k] for k in counts] == [run.summary[0][k] for k in counts] == [960, 15360]
    )

    pages.run(["export", str(run.path), "--player=picker", f"--out={tmp_path}/p.onnx"])
    inputs = {"obs": np.ones((1, 2), np.float32), "carry": np.zeros((1, 0), np.float32)}
    assert onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, inputs)[0] == [2]
    for player, message in (None, "a policy for each player"), ("pickr", "Did you mean picker"):
        with pytest.raises(jaxrl.ConfigError, match=message):
            run.policy(player=player)

    again = jaxrl.Trainer(run.config, {"init_from": run.path})
    start = again.policy(again.init(), player="steerer")
    assert start(np.ones(1))[0] == pytest.approx(run.policy(player="steerer")(np.ones(1))[0])


@pytest.mark.parametrize(
    ("players", "teams"),
    [
        ({}, {"p": ["p0", "p1", "p2"]}),
        ({"teams": {"red": "p2, p0"}}, {"p": ["p1"], "red": ["p0", "p2"]}),
    ],
)
def test_players_who_are_in_no_team_share_one(players, teams):
    found = plan_of(config(envs.Marked, {"players": players}))["groups"][0]["players"]["teams"]
    assert {name: team["players"] for name, team in found.items()} == teams


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_shared_policy_learns_to_act_by_who_it_is(name):
    agent = {"name": name, "warmup_env_steps": 800, "batch_size": 64, "learning_rate": 0.002}
    # The actor waits until the critic tells the players apart, or its tanh saturates for both.
    agent |= {"critic_learning_rate": 0.005, "critic_warmup_env_steps": 1200}
    collect = {"num_envs": 4, "steps_per_env": 1}
    changes = {"env.kwargs.continuous": True, "network.hidden": [32]}
    run = trained(envs.Together, changes, agent=agent, collect=collect, stop={"env_steps": 2000})
    first, second = (run.policy(player=x)(np.ones(2))[0] for x in ("p0", "p1"))
    assert first > 0.5 and second < -0.5


def test_summed_values_add_up_to_the_teams_reward():
    agent = {"name": "pqn", "mix": "sum", "epsilon": 1, "minibatch_size": 32}
    agent |= {"learning_rate": {"unit": "fraction", "linear": {0: 0.03, 1: 0}}}
    run = trained(envs.Together, agent=agent, stop={"iterations": 60})
    best = sum(run.policy(player=x).value(np.ones(2)) for x in ("p0", "p1"))
    # Alone, a player's error would be the variance of the other's part: 1 or 0.25.
    assert best == pytest.approx(3, abs=0.02) and run.metrics["q_loss"].iloc[-1] < 1e-3
    assert run.summary[0]["gradient_steps"] == 60 * 4 * 4


def test_summed_values_leave_out_the_dead():
    agent = {"name": "pqn", "mix": "sum", "gamma": 1, "q_lambda": 1, "epochs": 1}
    run = trained(
        envs.Mortal,
        {"env.kwargs.wins": True, "agent.learning_rate": 0},
        agent=agent,
        collect={"num_envs": 1, "steps_per_env": 5},
        stop={"iterations": 1},
    )
    row = run.metrics.iloc[-1]
    assert row["samples_trained"] == 7
    # The team's returns are 5 to 1, and each step counts once for each player who acts.
    assert row["td_error"] + row["q_value"] == pytest.approx((2 * (5 + 4) + 3 + 2 + 1) / 7, abs=0.8)


def test_earlier_versions_are_kept_in_a_ring_and_take_their_side():
    past = {"self_play": {"past_share": 1, "keep": 2, "every_iterations": 20}}
    data = QUICK | PPO | past | {"env": {"id": envs.Higher}, "stop": {"iterations": 41}}
    program = jaxrl.make(data)
    state, weights, returns = program.init(jax.random.key(0)), [], []
    for _ in range(41):
        weights.append(state.training.learner.weights.flat)
        state, metrics = program.step(state)
        returns.append(metrics["train_return"])
    np.testing.assert_array_equal(state.training.past.versions.flat, [weights[40], weights[20]])
    # It has learnt to name 1. The first version names it half the time, and the later ones always.
    assert np.mean(returns[10:20]) == pytest.approx(0.5, abs=0.1)
    assert np.mean(returns[30:40]) == pytest.approx(0.25, abs=0.1) and abs(returns[40]) < 0.1
    obs = {"observation": np.float32([1, 2]), "action_mask": np.ones(2, bool)}
    assert program.act(state, obs, player="player_1")[0] == 1


def test_evaluation_stops_and_selection_go_by_the_opponent_on_both_sides():
    evaluate = {"episodes": 6, "opponent": always_zero, "every_iterations": 2}
    evaluate["baselines"] = {"same": always_one}
    stop = {"iterations": 30, "mean_return": 1}
    pbt = {"every_iterations": 3, "space": {"agent.gamma": {"low": 0.9, "high": 1}}}
    run = trained(envs.Higher, evaluate=evaluate, stop=stop, pbt=pbt, num_seeds=2)
    for member in run.summary:
        assert (member["stopped_by"], member["eval_return"]) == ("mean_return", 1)
        assert member["train_return"] == 0 and member["iterations"] < 30
        assert member["eval_return/player_0"] == member["eval_return/player_1"] == 1
        assert member["baselines"]["same"]["eval_return"] == 1


@pytest.mark.parametrize(
    ("env", "opponent"),
    [(envs.Higher, "random"), (python_envs.Script, "random"), (envs.Together, None)],
)
def test_only_rivals_get_an_opponent_by_default(env, opponent):
    assert plan_of(config(env))["groups"][0]["players"]["opponent"] == opponent


NOISE = np.random.default_rng(0).normal(size=(3, 256))
RARE = NOISE[2] > 2


@pytest.mark.parametrize(
    ("first", "second", "rivals"),
    [
        (NOISE[0], -NOISE[0], True),
        (10 * RARE, -10 * RARE - 3 * abs(NOISE[0]), True),  # a rare catch, and a cost of fleeing
        (NOISE[0], NOISE[1], False),
        (NOISE[0] > 0.5, (NOISE[0] > 0.5) - abs(NOISE[1]), False),  # one also pays for its fuel
        (RARE, -1.0 * (NOISE[1] > 1.5), False),
    ],
)
@pytest.mark.parametrize("offset", [-5, 0, 5])
def test_rivalry_does_not_depend_on_the_level_of_the_rewards(first, second, rivals, offset):
    outcomes = SimpleNamespace(next_obs={games.REWARDS: np.stack([first + offset, second], -1)})
    assert trial.are_rivals(spec_of(envs.Unequal), outcomes) == rivals


@functools.cache
def spec_of(env):
    return make_env(EnvConfig(id=env)).spec


def test_an_opponent_that_disobeys_the_mask_later_in_a_game_is_refused():
    changes = {"evaluate.opponent": lambda obs: 0, "stop.env_steps": 4096}
    with pytest.raises(jaxrl.ConfigError, match=r"evaluate\.opponent: .* the mask forbids"):
        plan_of(load_config("ppo_tic_tac_toe", changes))


@pytest.mark.slow
def test_a_match_plays_each_pair_on_both_sides(tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    trained(envs.Higher, out=good)
    trained(envs.Higher, teacher={"policy": always_zero, "own_weight": 0}, out=bad)

    def results(*words):
        found = json.loads(pages.run(["match", *map(str, words), "--episodes=400", "--json"]))
        return [
            [x[k] for k in ("mean_return", "wins", "draws", "losses")] for x in found["matches"]
        ]

    assert results(good, bad, good) == [[1, 400, 0, 0], [0, 0, 400, 0], [-1, 0, 0, 400]]
    assert results(good)[0][0] == pytest.approx(0.5, abs=0.08)
    assert results(good, bad, "--sample")[0][0] == pytest.approx(1, abs=0.1)
    other = trained(envs.Unequal, out=tmp_path / "other", stop={"iterations": 1}).path
    with pytest.raises(jaxrl.ConfigError, match=r"other cannot play .*good: that policy's env has"):
        pages.cli.app(["match", str(good), str(other)], standalone_mode=False)


class Unlisted(python_envs.Leaver):
    possible_agents = []


class Spaceless(python_envs.Leaver):
    def action_space(self, agent):
        return {"short": super().action_space(agent)}[agent]


class Blind(python_envs.Leaver):
    def look(self):
        return {"short": super().look()["short"]}


class Unpaid(envs.Marked):
    def pay(self, state, actions):
        return {"p0": 1.0}


class Resetting(envs.Marked):
    def step(self, key, state, actions):
        return self.step_env(key, state, actions)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (envs.Marked, {"players.teams": {"red": ["p7"]}}, "teams.red: the env has no player p7"),
        (envs.Marked, {"players.teams": {"a": ["p0"], "b": ["p0"]}}, "p0 is in a and again in b"),
        (envs.Unequal, {"players.teams": {"a": ["picker", "steerer"]}}, "shares one policy, but"),
        (envs.Single, {"players.teams": {"a": ["p0"]}}, "only one player"),
        (envs.Marked, {"self_play.past_share": 0.5}, "two sides, and the env has 3 players"),
        (envs.Marked, {"evaluate.opponent": "random"}, "two sides"),
        (envs.Marked, {"env.frame_stack": 2}, "network.core"),
        (envs.Marked, {"runtime.kernels": "on"}, "does not take an env with players"),
        (envs.Higher, {"stop.mean_return": 1}, "Set evaluate.every_iterations"),
        (envs.Unequal, {"agent": {"name": "pqn"}}, "discrete actions.*the team steerer"),
        (envs.Higher, {"agent": {"name": "pqn", "mix": "sum"}}, "these take turns"),
        (Unlisted, {}, "possible_agents"),
        (Spaceless, {}, "no action_space for long"),
        (Blind, {}, "no observation for long"),
        (Unpaid, {}, "no reward for p1"),
        (Resetting, {}, "loses an episode's last observation"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_cause(env, changes, message):
    data = {"env": {"id": env}, "agent": {"name": "ppo"}, "stop": {"iterations": 1}}
    with pytest.raises(jaxrl.ConfigError, match=message):
        plan_of(load_config(data, changes))
