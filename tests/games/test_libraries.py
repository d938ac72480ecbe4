"""The games of JaxMARL, Pgx and PettingZoo themselves."""

import re
import runpy

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core import games
from jaxrl.envs import make_env
from jaxrl.envs.drawing import record_episode
from jaxrl.envs.games import trial
from tests import pages
from tests.games.envs import config, watched
from tests.run.helpers import assert_same_run, stop_at

TREES = runpy.run_path(str(pages.ROOT / "bench/games.py"))


def env_of(name, **kwargs):
    return make_env(config(name, **kwargs).env)


def at_random(env):
    rng = np.random.default_rng(0)
    size, bounds = trial.noise_size(env.spec), env.action_bounds({})
    return lambda obs: trial.random_action(env.spec, obs, rng.random(size), bounds, np)


@pytest.mark.parametrize(
    ("name", "kwargs", "limit"),
    [
        ("MPE_simple_spread_v3", {}, 26),
        ("overcooked", {"layout": "cramped_room", "max_steps": 9}, 9),
        ("HeuristicEnemySMAX", {"map_name": "3m", "max_steps": 3}, 4),
    ],
)
def test_jaxmarls_limits_are_truncations_with_nobody_dead(name, kwargs, limit):
    env = env_of(f"jaxmarl:{name}", **kwargs)
    played = trial.play_jax(env, {}, limit)[1]
    assert env.time_limit({}) == limit and not env.has_rivals
    assert (
        played.truncated.sum(0).tolist() == [0] * (limit - 1) + [16] and not played.terminated.any()
    )
    assert not any(space.pixels for space in jax.tree.leaves(env.spec.observation))
    assert len(record_episode(env, {}, at_random(env), 0, 2).frames) == 3


def test_overcookeds_shaping_is_learnt_from_and_not_logged():
    changes = {"env.params.shaping": 0.5, "collect": {"num_envs": 16, "steps_per_env": 60}}
    run, (samples,) = watched(config("jaxmarl:overcooked", changes | {"evaluate.episodes": 0}))
    assert 1.5 in samples["reward"]  # half of the 3 for an onion in the pot
    assert run.metrics["reward_size"].isna().all()


@pytest.mark.parametrize("name", ["tic_tac_toe", "kuhn_poker"])
def test_pgx_begins_with_player_0_and_shows_what_the_benchs_game_trees_do(name):
    env = env_of(f"pgx:{name}")
    step, act = jax.jit(env.step), at_random(env)
    for key in jax.random.split(jax.random.key(0), 12):
        (obs, state), moves, ended = (start := jax.jit(env.reset)(key, {})), [], False
        cards = [int(x["observation"].ravel().argmax()) for x in obs[games.PLAYERS].values()]
        while not ended:
            side, action = len(moves) % 2, act(jax.device_get(obs))
            board = [moves.index(cell) % 2 if cell in moves else None for cell in range(9)]
            expected = TREES["kuhn_observation"](cards[side] % 3, moves)
            expected = expected if name == "kuhn_poker" else TREES["board_observation"](board, side)
            assert games.is_acting(obs).tolist() == [side == 0, side == 1]
            np.testing.assert_equal(jax.device_get(obs[games.PLAYERS][f"player_{side}"]), expected)
            moves.append(int(action[f"player_{side}"]))
            obs, state, outcome = step(key, state, action, {}, start)
            ended = outcome.terminated
        if name == "kuhn_poker":
            assert outcome.next_obs[games.REWARDS][0] == TREES["kuhn_payoff"](cards, tuple(moves))
    assert len(record_episode(env, {}, act, 0, 2).frames) == 3


def test_exploitability_is_that_of_known_strategies():
    bets = {(): (1 / 3, 0, 1), (1,): (1 / 3, 0, 1), (0,): (0, 1 / 3, 1), (1, 0): (0, 2 / 3, 1)}
    nash = {(card, turn): bets[turn][card] for card in range(3) for turn in bets}
    assert TREES["kuhn_exploitability"](nash) == pytest.approx(0)
    assert TREES["kuhn_exploitability"](dict.fromkeys(nash, 0.5)) == pytest.approx(11 / 24)
    first_free = [lambda obs: [obs["action_mask"].argmax()]] * 2
    assert TREES["worst_tic_tac_toe"](first_free) == [-1, -1]


def test_pettingzoos_own_envs_resume_exactly_although_a_pickle_loses_their_state(tmp_path, capsys):
    data = {
        "env": {"id": "pettingzoo:classic/tictactoe-v3", "workers": 1},
        "agent": {"name": "ppo"},
        "collect": {"num_envs": 2, "steps_per_env": 4},
        "stop": {"iterations": 4},
        "log": {"every_iterations": 1},
        "evaluate": {"episodes": 4},
    }
    jaxrl.train(data, out=tmp_path / "whole", progress=False)
    jaxrl.train(data, out=tmp_path / "parts", callbacks=[stop_at(1)], progress=False)
    jaxrl.train(data, out=tmp_path / "parts", resume=True, progress=False)
    assert "start again" not in capsys.readouterr().err
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    said = pages.run(["render", str(tmp_path / "whole")])
    assert re.search(r"return (1 for player_1, -1|-1 for player_1, 1|0 for player_1, 0) for", said)
