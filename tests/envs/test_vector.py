"""Gymnasium vector envs in each reset mode, from a single step to a whole run."""

import contextlib
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.envs.drawing import record_episode
from jaxrl.errors import ConfigError
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from tests.envs.driving import make
from tests.games.envs import WatchedDQN, watched
from tests.probes import config_for

NEXT, SAME, DISABLED = AutoresetMode


class Count(gymnasium.Env):
    """Observes [env, episode, time]. Env `i` lasts `2 + i` steps, and an odd one terminates."""

    observation_space = spaces.Box(0, 1000, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, index):
        self.index = index

    def reset(self, *, seed=None, options=None):
        self.obs = np.float32([self.index, self.obs[1] + 1 if seed is None else 0, 0])
        return self.obs.copy(), {}

    def step(self, action):
        self.obs[2] += 1
        done, odd = self.obs[2] == 2 + self.index, self.index % 2
        return self.obs.copy(), 1.0, done and odd, done and not odd, {"time": self.obs[2]}


def synchronous(num_envs, mode=NEXT):
    makers = [lambda i=i: Count(i) for i in range(num_envs)]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


class Native(VectorEnv):
    """The same envs on arrays. Like most such classes, it ignores `reset_mask`."""

    single_observation_space, single_action_space = Count.observation_space, Count.action_space

    def __init__(self, num_envs, mode=NEXT, declared=None, locked=False):
        self.num_envs, self.mode, self.metadata = (
            num_envs,
            mode,
            {"autoreset_mode": declared or mode},
        )
        self.action_space = batch_space(Count.action_space, num_envs)
        self.lock = threading.Lock() if locked else None

    def reset(self, *, seed=None, options=None):
        index, self.done = np.arange(self.num_envs), np.zeros(self.num_envs, bool)
        episode = self.obs[:, 1] + 1 if seed is None else 0 * index
        self.obs = np.stack([index, episode, 0 * index], 1).astype(np.float32)
        return self.obs, {}

    def step(self, actions):
        assert self.action_space.contains(actions) and not self.closed
        self.obs[:, 2] += 1
        idle = self.restart(self.done) if self.mode is NEXT else False
        self.done, odd = self.obs[:, 2] == 2 + self.obs[:, 0], self.obs[:, 0] % 2 == 1
        info = {"time": self.obs[:, 2].copy()}
        if self.mode is SAME:
            info["final_obs"] = self.obs.copy()
            self.restart(self.done)
        return self.obs, np.ones(self.num_envs) - idle, self.done & odd, self.done & ~odd, info

    def restart(self, rows):
        self.obs[rows] = self.obs[rows] * [1, 1, 0] + [0, 1, 0]
        return rows

    def render(self):
        return [np.eye(3)[..., None] * x[2] / 9 for x in self.obs]


def transitions(pool, count, steps):
    """Each env's list of (observation, successor, reward, terminated, truncated, logged time)."""
    found, obs = [[] for _ in range(count)], pool.reset(range(count))
    for _ in range(steps):
        waiting = pool.waiting().copy()
        after, outcome = pool.step(np.zeros(count, int), np.ones(count, bool))
        for i in np.flatnonzero(~waiting):
            found[i].append([x[i].tolist() for x in (obs, *outcome[:4], outcome.info["time"])])
        assert not (outcome.reward + outcome.terminated + outcome.truncated)[waiting].any()
        obs = after
    return found


def expected(index, steps, limit=99):
    length = min(2 + index, limit)
    terminates = index % 2 == 1 and length == 2 + index
    for step in range(steps):
        episode, time = divmod(step, length)
        flags = [time + 1 == length and kind for kind in (terminates, not terminates)]
        yield [[index, episode, time], [index, episode, time + 1], 1, *flags, time + 1]


@pytest.mark.parametrize(
    ("factory", "mode", "limit"),
    [
        *((synchronous, mode, limit) for mode in AutoresetMode for limit in (None, 3)),
        (Native, SAME, None),
        (Native, NEXT, None),
    ],
)
def test_each_reset_mode_gives_the_true_transitions_and_no_other(factory, mode, limit):
    env = make(factory, kwargs={"mode": mode}, max_episode_steps=limit, log_info=["time"])
    assert env.skips_steps == (factory is Native and mode is NEXT)
    with contextlib.closing(env.open(6, members=2)) as pool:
        found = transitions(pool, 6, 12)
    counts = [8, 9, 10] * 2 if env.skips_steps else [12] * 6
    assert found == [list(expected(i % 3, n, limit or 99)) for i, n in enumerate(counts)]


def test_a_cap_cuts_episodes_also_where_a_single_env_cannot_be_reset():
    with contextlib.closing(make(Native, log_info=["time"]).capped(3).open(4)) as pool:
        found = transitions(pool, 4, 14)
    for index, steps in enumerate(found):
        times = [[row[0][2], row[1][2], *row[3:]] for row in steps]
        assert len(steps) >= 6
        assert times == [[x[0][2], x[1][2], *x[3:]] for x in expected(index, len(steps), 3)]


def test_a_saved_vector_env_continues_and_a_member_can_pause():
    env, actions = make(Native), np.zeros(4, int)
    with contextlib.closing(env.open(4, 2)) as pool, contextlib.closing(env.open(4, 2)) as other:
        pool.reset([0] * 4)
        pool.step(actions, np.ones(4, bool))
        obs, _ = pool.step(actions, np.array([True, True, False, False]))
        assert obs[:, 2].tolist() == [2, 2, 1, 1]
        assert other.restore(pool.save()) and other.waiting().tolist() == [True, *[False] * 3]
        obs, _ = other.step(actions, np.ones(4, bool))
        assert obs[:, 1:].tolist() == [[1, 0], [0, 3], [0, 2], [0, 2]]
        other.step(actions, np.array([True, False, True, True]))
        assert other.save() is None  # the second env has moved on unseen


class Picky(Count):
    """Allows one action, which changes at every step."""

    def action_masks(self):
        return np.arange(2) == self.obs[2] % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_masks_are_obeyed_also_by_envs_that_are_not_used(mode):
    env = make(SyncVectorEnv([lambda i=i: Picky(i) for i in range(3)], autoreset_mode=mode))
    with contextlib.closing(env.open(2)) as pool:
        obs = pool.reset([0, 1])
        for _ in range(7):
            assert obs["action_mask"].argmax(1).tolist() == (obs["observation"][:, 2] % 2).tolist()
            obs, _ = pool.step(obs["action_mask"].argmax(1), np.ones(2, bool))


def test_the_first_env_is_drawn():
    recording = record_episode(make(lambda num_envs, **_: Native(num_envs)), {}, lambda _: 0, 0, 9)
    assert [frame[0, 0, 0] for frame in recording.frames] == [0, 28, 56]


@pytest.mark.parametrize(("agent", "stack"), [("ppo", 1), ("dqn", 2)])
def test_a_run_learns_from_true_steps_only_and_meets_its_budget(agent, stack):
    changes = {
        "env": {"id": Native, "frame_stack": stack},
        "collect": {"num_envs": 3, "steps_per_env": 6},
        "stop": {"iterations": None, "env_steps": 50},
        "evaluate.episodes": 8,
    }
    config = config_for(agent, changes | ({"agent.batch_size": 64} if agent == "dqn" else {}))
    with contextlib.closing(jaxrl.Trainer(config)) as trainer:
        batches = list(trainer.inspect(trainer.init()).minibatches())
    seen = {tuple(x.ravel().tolist()) for batch in batches for x in batch.obs[batch.valid]}
    true = [row[0] for i, steps in enumerate([4, 5, 5]) for row in expected(i, steps)]
    assert seen == {(i, n, max(t - 1, 0), i, n, t)[-3 * stack :] for i, n, t in true}
    (member,) = jaxrl.train(config, progress=False).summary
    assert (member["env_steps"], member["eval_return"]) == (50, np.mean(2 + np.arange(8)))


def test_an_instance_that_cannot_be_copied_is_lent_to_one_pool_and_stays_open():
    own = Native(2, locked=True)
    env = make(own, log_info=["time"])
    with contextlib.closing(env.open(2)) as pool:
        assert transitions(pool, 2, 2) == [list(expected(i, 2)) for i in range(2)]
        with pytest.raises(ConfigError, match=r"cannot be copied.*takes num_envs"):
            env.open(2)
    env.open(2).close()
    assert not own.closed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.kwargs.declared": "sometimes"}, "does not say when it resets"),
        ({"env.kwargs": {"mode": SAME, "declared": NEXT}}, "is NEXT_STEP, but it gives"),
        ({"env.kwargs.declared": SAME}, "is SAME_STEP, but an episode ended without"),
        ({"env.kwargs.mode": DISABLED}, "is DISABLED, but its reset changed envs"),
        ({"env.kwargs.num_envs": 3}, "^collect.num_envs: .* of 3 envs"),
        ({"env.id": lambda num_envs: Native(5)}, "as it is asked for: it made 5 when jaxrl tried"),
        ({"env.max_episode_steps": 2}, "^env.max_episode_steps: jaxrl cannot reset one env"),
        ({"env.wrappers": ["gymnasium.wrappers:ClipReward"]}, "wraps a single env"),
        ({"env.action_repeat": 2}, "^env.action_repeat: .*move together"),
        (
            {"env.id": "gymnasium:make_vec", "env.kwargs.id": "CartPole-v1"}
            | {"agent": {"name": "ppo"}, "collect": {"episodes_per_env": 1}},
            "^collect.episodes_per_env: the envs of a vector env move together",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_training(changes, message):
    base = {"env": {"id": Native}, "agent": {"name": "dqn"}, "stop": {"iterations": 1}}
    with pytest.raises(ConfigError, match=message):
        config = load_config({**base, "collect": {"num_envs": 2}}, changes)
        make_groups(members(config), EnvCache())


def test_replay_reads_sequences_from_envs_that_spend_a_step_on_each_reset():
    agent = {"name": WatchedDQN, "gamma": 1, "n_step": 3, "warmup_env_steps": 9, "batch_size": 16}
    collect, stop = {"num_envs": 3, "steps_per_env": 2}, {"env_steps": 90}
    _, calls = watched({"env": {"id": Native}, "agent": agent, "collect": collect, "stop": stop})
    moved = np.concatenate([call["next_obs"] - call["obs"] for call in calls])
    assert not moved[:, :2].any() and set(moved[:, 2]) == {1, 2, 3}
    assert moved[:, 2].tolist() == np.concatenate([call["reward"] for call in calls]).tolist()
