import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.sweeps import members
from jaxrl.core import counters
from jaxrl.plan.totals import totals
from tests.probes import config_for, flat_weights


def train(name, changes, **params):
    """Also checks every count that `explain` states in advance."""
    config = config_for(name, changes, **params)
    run = jaxrl.train(config, progress=False)
    for member, entry in zip(members(config), run.summary, strict=True):
        *stated, exact = totals(member.config)._asdict().items()
        for key, value in stated:
            assert value is None or (entry[key] == value if exact[1] else entry[key] <= value), key
    return run


def column(run, key):
    return [member[key] for member in run.summary]


def logged(run, key, member=0):
    return run.metrics.query(f"member == {member}")[key].tolist()


def test_one_iteration_of_whole_episodes():
    changes = {
        "collect.episodes_per_env": 1,
        "stop.iterations": 1,
        "sweep": {"collect.num_envs": [3, 1]},
    }
    run = train("ppo", changes, terminate_at=50, max_steps_in_episode=80)
    assert (column(run, "episodes"), column(run, "env_steps")) == ([3, 1], [150, 50])


def test_whole_episodes_finish_beyond_a_step_budget():
    changes = {
        "collect.episodes_per_env": 2,
        "stop": {"iterations": None, "env_steps": 25},
        "sweep": {"env.params.max_steps_in_episode": [3, 7]},
    }
    run = train("pqn", changes)
    assert (column(run, "iterations"), column(run, "env_steps")) == ([3, 1], [36, 28])
    assert (column(run, "overshoot_env_steps"), column(run, "samples_trained")) == (
        [11, 3],
        [144, 112],
    )


def test_collection_ends_with_the_episodes_not_at_the_limit():
    changes = {
        "env": {"id": "tests.probes:Numbered", "kwargs": {"length": 5, "crash_at": 11}},
        "collect.episodes_per_env": 1,
        "stop.iterations": 2,
    }
    with pytest.raises(jaxrl.ConfigError, match=r"Set env\.max_episode_steps"):
        train("ppo", changes)
    assert column(train("ppo", {**changes, "env.max_episode_steps": 500}), "env_steps") == [20]


def test_a_step_budget_is_met_exactly_and_learnt_from():
    changes = {
        "collect": {"num_envs": 3, "steps_per_env": 50},
        "agent.minibatch_size": 32,
        "stop.iterations": None,
    }
    run = train(
        "ppo",
        {**changes, "sweep": {"stop.env_steps": [100, 151, 1], "agent.learning_rate": [0.01, 0]}},
    )
    assert column(run, "env_steps")[::2] == [100, 151, 1]
    assert column(run, "gradient_steps")[::2] == [16, 24, 4]
    assert column(run, "episodes")[::2] == [33, 49, 0]
    assert set(column(run, "stopped_by")) == {"env_steps"}
    assert (flat_weights(run, 0) != flat_weights(run, 1)).any()


def test_counters_pass_2_to_the_31():
    epsilon = {"unit": "env_steps", "linear": {0: 1, 1000: 0.25}}
    trainer = jaxrl.Trainer(
        config_for(
            "pqn",
            {"collect.steps_per_env": 64, "agent.epsilon": epsilon, "stop.env_steps": 2**31 + 200},
        )
    )
    state = trainer.init()
    start = jax.device_put(counters.from_int(2**31 - 10)[None], state.counts.env_steps.sharding)
    state, metrics = trainer.step(state._replace(counts=state.counts._replace(env_steps=start)))
    assert (metrics["env_steps"].item(), metrics["epsilon"].item()) == (2147483766, 0.25)
    _, metrics = trainer.step(state)
    assert (metrics["env_steps"].item(), metrics["stopped"].item()) == (2**31 + 200, True)


@pytest.mark.parametrize("envs", [128, 1100])
def test_target_updates_count_crossed_boundaries(envs):
    changes = {
        "collect": {"num_envs": envs, "steps_per_env": 1},
        "stop": {"iterations": None, "env_steps": 64_000},
    }
    run = train(
        "dqn", {**changes, "agent": {"target_every_env_steps": 500, "env_steps_per_update": 300}}
    )
    assert (column(run, "target_updates"), column(run, "gradient_steps")) == ([128], [213])


@pytest.mark.parametrize(
    ("envs", "period", "expected"), [(1, 1, 3500), (35, 1, 3500), (35, 0.4, 8750)]
)
def test_gradient_steps_do_not_depend_on_the_envs(envs, period, expected):
    changes = {
        "collect": {"num_envs": envs, "steps_per_env": 1},
        "stop": {"iterations": None, "env_steps": 3600},
    }
    run = train(
        "dqn", {**changes, "agent": {"warmup_env_steps": 100, "env_steps_per_update": period}}
    )
    assert column(run, "gradient_steps") == [expected]


def test_schedules_of_epochs_and_rate_in_one_population():
    step, ramp = (
        {"unit": "iterations", "step": {0: 1, 2: 3}},
        {"unit": "fraction", "linear": {0: 1, 1: 7}},
    )
    changes = {
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 1, 1: 0}},
        "agent.entropy_coef": {"unit": "iterations", "cosine": {0: 0, 3: 0.04}},
        "agent.num_minibatches": 2,
    }
    run = train(
        "ppo",
        {**changes, "sweep": {"agent.target_kl": [None, 1e-12], "agent.epochs": [2, step, ramp]}},
        bonus=1,
    )
    assert [logged(run, "epochs_run", m) for m in range(3)] == [[2] * 4, [1, 1, 3, 3], [1, 3, 4, 6]]
    assert logged(run, "epochs", 5) == [1, 3, 4, 6]
    assert logged(run, "epochs_run", 3)[0] == 1
    assert column(run, "gradient_steps")[:3] == [16, 16, 28]
    assert all(logged(run, "learning_rate", m) == [1, 0.75, 0.5, 0.25] for m in range(6))
    assert logged(run, "entropy_coef") == pytest.approx([0, 0.01, 0.03, 0.04])


def test_returns_are_raw_and_logged_when_episodes_end():
    changes = {
        "agent": {"normalize_rewards": True, "reward_scale": 0.1},
        "env.log_info": ["taken"],
        "sweep": {"env.params.reward": [-1, 0.5]},
    }
    run = train("ppo", changes, max_steps_in_episode=10)
    np.testing.assert_array_equal(logged(run, "train_return"), [np.nan, np.nan, -10, np.nan])
    assert column(run, "train_return") == [-10, 5]
    assert logged(run, "episode_length")[2] == 10
    assert logged(run, "info_taken") == logged(run, "action_share_1")


def test_an_env_parameter_follows_a_schedule():
    run = train(
        "ppo",
        {"evaluate.episodes": 2},
        max_steps_in_episode=4,
        reward={"unit": "iterations", "linear": {0: 0, 4: 4}},
    )
    assert (logged(run, "train_return"), column(run, "eval_return")) == ([0, 4, 8, 12], [16])


def test_each_member_stops_on_its_own_condition():
    stops = [
        {"iterations": 3},
        {"env_steps": 41},
        {"episodes": 9},
        {"mean_return": 4},
        {"mean_return": 4.1, "seconds": 0.3},
    ]
    run = train(
        "ppo",
        {"stop.iterations": 10**8, "sweep": {"stop": stops}, "log.every_iterations": 20},
        max_steps_in_episode=4,
    )
    assert column(run, "stopped_by") == [
        "iterations",
        "env_steps",
        "episodes",
        "mean_return",
        "seconds",
    ]
    assert column(run, "iterations")[:4] == [
        3,
        6,
        5,
        50,
    ]  # 2 episodes an iteration, and 100 for a mean
    assert 0.3 <= run.summary[4]["seconds"] < 3
    assert [logged(run, "iteration", m) for m in range(4)] == [[3], [6], [5], [20, 40, 50]]
    assert [logged(run, "train_return", m)[-1] for m in range(4)] == [4] * 4
