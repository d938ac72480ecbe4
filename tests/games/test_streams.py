"""Known answers for envs with several players, through the real collector and learner."""

import numpy as np
import pytest

import jaxrl
from tests.games import envs, python_envs
from tests.games.envs import config, own, watched

TURN_BASED = pytest.mark.parametrize("env", [envs.Script, python_envs.Script], ids=["pgx", "zoo"])
ONE_ENV = {"collect.num_envs": 1}


def rows(samples, *names):
    """Each sample as its player's number, its time, and the entries of these names."""
    columns = [*own(samples["obs"]).T, *(samples[name] for name in names)]
    return np.round(np.stack(columns, 1), 5).tolist()


def misplaced(outputs, sample, settings):
    """An extra loss that logs how far a sample's target is from what its own inputs call for."""
    seen, (mark,) = sample.obs["observation"][0], sample.obs["world_state"]
    wrong = abs(sample.target - seen - 0.25 * sample.action[0])
    return 0.0, {"misplaced": wrong + abs(seen - 100 * mark - sample.obs["player_number"])}


def test_a_samples_inputs_action_and_reward_belong_to_one_env_and_player():
    changes = {"agent": {"gamma": 0, "extra_loss": misplaced, "num_minibatches": 3}}
    loaded = config(envs.Marked, changes | {"network.critic_inputs": ["world_state"]})
    run, (samples,) = watched(loaded)
    assert len(set(samples["obs"]["world_state"].ravel())) == 4  # two episodes in each env
    assert len(set(samples["action"].ravel())) == 3
    assert run.metrics["misplaced"].item() < 1e-3
    assert run.summary[0]["samples_trained"] == 3 * run.summary[0]["env_steps"] == 30

    policy, obs = run.policy(player="p1"), np.float32([0.1, 0.2])
    layers = {name: x["hidden_0"]["kernel"].shape[0] for name, x in policy.params.items()}
    assert layers == {"actor": 2 + 3, "critic": 1 + 3}  # the actor is not given the global state
    values = [policy.value({"observation": x, "world_state": obs[:1]}) for x in (obs, -obs)]
    assert values[0] == values[1] and policy(obs)[0] in range(3)


def test_a_player_that_terminates_has_no_later_sample_and_the_other_bootstraps_at_the_cut():
    run, (samples,) = watched(config(python_envs.Leaver, ONE_ENV | {"env.log_info": ["number"]}))
    value = float(run.policy(player="long").value(np.float32([1, 6])))
    assert rows(samples, "discount") == [[0, 1, 1], [0, 2, 0], *([1, t, 1] for t in range(1, 6))]
    assert own(samples["next_obs"])[-1].tolist() == [1, 6]
    assert samples["next_value"][-1] == pytest.approx(value, abs=0.01) != 0
    assert samples["target"] == pytest.approx(
        [2, 1, *(samples["next_value"][-1] + [5, 4, 3, 2, 1])]
    )
    row = run.metrics.iloc[-1]
    for kind, figures in ("train", row), ("eval", run.summary[0]):
        assert [figures[f"{kind}_return{x}"] for x in ("/short", "/long", "")] == [2, 5, 3.5]
    assert (row["samples_trained"], row["env_steps"], row["episodes"]) == (7, 5, 1)
    assert row["info_number"] == pytest.approx((0.5 * 2 + 3) / 5)


@pytest.mark.parametrize("gamma", [1, 0.5])
def test_a_dead_player_has_no_samples_and_its_last_decision_gets_the_later_reward(gamma):
    changes = {"agent.gamma": gamma, "collect.steps_per_env": 3, "stop.iterations": 2}
    run, calls = watched(config(envs.Mortal, ONE_ENV | changes))
    first, second = ([[x[0] % 100, *x[1:]] for x in rows(c, "reward", "discount")] for c in calls)
    assert first == [[0, 1, 1, gamma], *([1, t, 1, gamma] for t in (1, 2, 3))]
    later = sum(gamma**k for k in range(4))
    assert second == [[0, 2, later, 0], [0, 1, 1, gamma], *([1, t, 1, gamma] for t in (4, 5, 1))]
    assert run.metrics.iloc[-1][["train_return/p0", "train_return/p1"]].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("env", "changes", "discount"),
    [
        (envs.Mortal, {}, 1),
        (envs.Mortal, {"env.kwargs.wins": True}, 0),  # a true end on the limit's own step
        (envs.Mortal, {"env.time_limit_is_terminal": True}, 0),
        (envs.Mortal, {"env.max_episode_steps": 4, "collect.steps_per_env": 4}, 1),
        (envs.HardCoded, {"env.max_episode_steps": 3, "collect.steps_per_env": 3}, 1),
        (python_envs.Leaver, {"env.time_limit_is_terminal": True}, 0),
    ],
)
def test_a_time_limit_is_no_death(env, changes, discount):
    _, (samples,) = watched(config(env, ONE_ENV | changes))
    assert samples["discount"][-1] == discount


def test_a_limit_that_cannot_be_told_from_an_end_is_asked_about():
    with pytest.raises(jaxrl.ConfigError, match=r"set env\.max_episode_steps to 3"):
        jaxrl.Trainer(config(envs.HardCoded))


@TURN_BASED
def test_the_end_of_a_game_pays_each_of_a_players_moves_whoever_moved_last(env):
    run, (samples,) = watched(config(env, {"collect.steps_per_env": 6}))
    of_a, of_b = [[0, 1, 1], [0, 2, 1]], [[1, 3, -1]]
    assert rows(samples, "target") == (of_a * 2 + of_b * 2) * 2  # the first observations are real
    assert run.summary[0]["samples_trained"] == run.summary[0]["env_steps"] == 12
    assert run.metrics.filter(like="train_return").iloc[-1].tolist() == [0, 1, -1]


@TURN_BASED
def test_a_move_that_a_rollout_leaves_open_is_learnt_from_in_the_next(env):
    changes = {"collect.steps_per_env": 2, "stop.iterations": 3, "env.kwargs.order": "ABBABA"}
    _, calls = watched(config(env, ONE_ENV | changes))
    found = [
        np.column_stack([own(x["obs"]), own(x["next_obs"]), x["reward"]]).tolist() for x in calls
    ]
    # A successor is the same player's next turn, and never the opponent's.
    assert found[:2] == [[[1, 2, 1, 3, 0]], [[0, 1, 0, 4, 0], [1, 3, 1, 5, 0]]]
    assert [x[:2] + x[4:] for x in found[2]] == [[0, 4, 0], [0, 6, 1], [1, 5, -1]]
    assert calls[1]["target"] == pytest.approx(calls[1]["next_value"])
    assert calls[2]["target"].tolist() == [1, 1, -1]


@TURN_BASED
def test_a_time_limit_bootstraps_those_who_wait_from_their_own_view(env):
    changes = {"collect.steps_per_env": 2, "env.max_episode_steps": 2, "env.kwargs.order": "ABAB"}
    _, (samples,) = watched(config(env, ONE_ENV | changes))
    assert own(samples["next_obs"]).tolist() == [[0, 3], [1, 3]]
    assert samples["discount"].tolist() == [1, 1]


def test_a_player_can_leave_a_game_of_turns():
    changes = {"collect.steps_per_env": 4, "env.kwargs": {"order": "ABAA", "quits": "B"}}
    _, (samples,) = watched(config(python_envs.Script, ONE_ENV | changes))
    assert rows(samples, "target") == [[0, 1, 1], [0, 3, 1], [0, 4, 1], [1, 2, 0]]


@TURN_BASED
def test_a_core_counts_only_its_players_own_turns_and_restarts_with_the_episode(env):
    core = {"network": {"core": envs.Counter, "core_size": 1}, "agent.sequence_length": 1}
    changes = {"collect.steps_per_env": 7, "env.kwargs.order": "ABBAB", "agent.shuffle": False}
    trainer = jaxrl.Trainer(config(env, ONE_ENV | core | changes | {"stop.iterations": 2}))
    (batch,) = trainer.inspect(trainer.step(trainer.init())[0]).minibatches()
    counts = np.where(batch.first[0], 0, batch.carry[:, 0])
    found = np.column_stack([own(batch.obs)[0], counts])[batch.valid[0]].tolist()
    of_a, of_b = [[0, 1, 0], [0, 4, 1], [0, 1, 0]], [[1, 3, 1], [1, 5, 2], [1, 2, 0], [1, 3, 1]]
    assert found == of_a + of_b


REPLAY = {"warmup_env_steps": 8, "batch_size": 4, "env_steps_per_update": 2, "replay_capacity": 20}


@pytest.mark.parametrize(
    "agent",
    [
        {"name": "ppo", "normalize_observations": True, "normalize_rewards": True},
        {"name": "dqn", "n_step": 2, "prioritized": True, "sequence_length": 2, **REPLAY},
    ],
    ids=lambda agent: agent["name"],
)
def test_one_player_in_a_game_gets_the_weights_that_it_would_without_players(agent):
    def weights(env):
        network = {"hidden": [4], "core": "gru", "core_size": 3}
        rest = {"collect": {"num_envs": 2, "steps_per_env": 3}, "stop": {"env_steps": 59}}
        data = {"env": {"id": env}, "agent": agent, "network": network, **rest}
        run = jaxrl.train(data, {"evaluate.episodes": 0}, progress=False)
        assert run.summary[0]["gradient_steps"] > 20
        return run.policy()._weights.flat

    np.testing.assert_allclose(weights(envs.Alone), weights(envs.Single), atol=1e-6)


def test_replay_reads_each_players_own_steps_in_a_row():
    agent = {"name": envs.WatchedDQN, "gamma": 0.5, "n_step": 2, **REPLAY, "batch_size": 32}
    data = {
        "env": {"id": envs.Script, "kwargs": {"order": "ABBABB"}},
        "agent": agent,
        "collect": {"num_envs": 3, "steps_per_env": 1},
        "stop": {"env_steps": 100},
    }
    run, calls = watched(data)
    found = {tuple(row) for call in calls for row in rows(call, "reward", "discount")}
    whole = {(0, 1, 0.5, 0), (0, 4, 1, 0), (1, 2, 0, 0.25), (1, 3, 0, 0.25), (1, 5, -0.5, 0)}
    newest = {
        (0, 1, 0, 0.5),
        (1, 2, 0, 0.5),
        (1, 3, 0, 0.5),
        (1, 5, 0, 0.5),
    }  # with no next step yet
    assert found == whole | newest | {(1, 6, -1, 0)}
    assert run.summary[0]["gradient_steps"] == (100 - 8) // 2


def always_one(obs):
    return 1


def test_an_earlier_versions_moves_are_no_samples():
    changes = {"self_play.past_share": 0.5, "collect": {"num_envs": 4, "steps_per_env": 24}}
    run, (samples,) = watched(config(envs.Script, changes))
    # Of 32 games, 16 are against an earlier version, which is A in half of those.
    assert np.bincount(own(samples["obs"])[:, 0].astype(int)).tolist() == [24 * 2, 24]
    assert run.summary[0]["samples_trained"] == 72
    assert run.metrics["approx_kl"].item() == pytest.approx(0, abs=1e-6)


def test_a_teachers_moves_add_nothing_to_the_gradient():
    teacher = {"teacher": {"policy": always_one, "acts": 1, "weight": 0}}
    trainer = jaxrl.Trainer(config(envs.Higher, teacher))
    start = trainer.init()
    end, metrics = trainer.step(start)
    assert metrics["grad_norm"] == 0 and metrics["samples_trained"] > 0
    np.testing.assert_array_equal(start.learner.weights.flat, end.learner.weights.flat)
