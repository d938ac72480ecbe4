import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.spaces import Box, Discrete, EnvSpec
from tests.probes import agent_for, new_learner, rollout_of, with_params

KEY = jax.random.key(0)


class Textbook:
    """DQN with one hidden ReLU layer, in float64 NumPy, with its own backward pass and Adam."""

    def __init__(self, params, rate, gamma, double, huber):
        self.online = [
            np.float64(params["shared"][a][b])
            for a in ("hidden_0", "q")
            for b in ("kernel", "bias")
        ]
        self.target = [w.copy() for w in self.online]
        self.m, self.v, self.t = [0] * 4, [0] * 4, 0
        self.rate, self.gamma, self.double, self.huber = rate, gamma, double, huber

    @staticmethod
    def forward(w, x):
        hidden = np.maximum(x @ w[0] + w[1], 0)
        return hidden @ w[2] + w[3], hidden

    def train(self, obs, action, reward, next_obs, terminated):
        rows = np.arange(len(obs))
        choice = self.forward(self.online if self.double else self.target, next_obs)[0].argmax(1)
        y = reward + self.gamma * ~terminated * self.forward(self.target, next_obs)[0][rows, choice]
        q, hidden = self.forward(self.online, obs)
        error, by_q = q[rows, action] - y, np.zeros_like(q)
        by_q[rows, action] = (error.clip(-1, 1) if self.huber else 2 * error) / len(obs)
        by_hidden = by_q @ self.online[2].T * (hidden > 0)
        self.t += 1
        for i, g in enumerate([obs.T @ by_hidden, by_hidden.sum(0), hidden.T @ by_q, by_q.sum(0)]):
            self.m[i], self.v[i] = 0.9 * self.m[i] + 0.1 * g, 0.999 * self.v[i] + 0.001 * g * g
            step = self.m[i] / (1 - 0.9**self.t) / (np.sqrt(self.v[i] / (1 - 0.999**self.t)) + 1e-8)
            self.online[i] = self.online[i] - self.rate * step

    def update_target(self, tau):
        self.target = [
            (1 - tau) * t + tau * w for t, w in zip(self.target, self.online, strict=True)
        ]


@pytest.mark.parametrize(
    ("envs", "tau", "double", "loss"), [(1, 1.0, False, "mse"), (35, 0.3, True, "huber")]
)
def test_it_follows_a_textbook_dqn_update_for_update(envs, tau, double, loss):
    keys = {
        "learning_rate": 1e-3,
        "gamma": 0.9,
        "target_tau": tau,
        "double": double,
        "loss": loss,
        "replay_capacity": 100,
    }
    clocks = {"warmup_env_steps": 20, "env_steps_per_update": 2, "target_every_env_steps": 13}
    agent, settings = agent_for(
        "dqn", {"agent": keys | clocks}, EnvSpec(Box((3,)), Discrete((2,), (0,)))
    )
    random, steps = np.random.default_rng(0), 700
    data = {
        "obs": np.float32(random.normal(size=(steps, 3))),
        "action": random.integers(2, size=steps),
        "reward": np.float32(2 * random.normal(size=steps)),
        "next_obs": np.float32(random.normal(size=(steps, 3))),
        "terminated": random.random(steps) < 0.2,
    }
    truncated = (random.random(steps) < 0.2) & ~data["terminated"]
    learn, learner, memory = (
        jax.jit(functools.partial(agent.learn, record=1)),
        new_learner(agent),
        None,
    )
    book = Textbook(agent.actor.params(learner.weights.flat), 1e-3, 0.9, double, loss == "huber")
    for start in range(0, steps, envs):
        now = slice(start, start + envs)
        rollout = rollout_of(**{k: x[now][None] for k, x in data.items()}, truncated=truncated[now])
        memory = memory or agent.init_memory(rollout)
        learner, memory, report = learn(jax.random.key(start), learner, memory, rollout, settings)
        drawn = iter(
            np.asarray(start + report.minibatches.time_index * envs + report.minibatches.env_index)[
                0, :, 0
            ]
        )
        for after_warmup in range(max(start + 1 - 20, 1), start + envs + 1 - 20):
            if after_warmup % 2 == 0:
                rows = next(drawn)
                assert (start + envs - 100 <= rows).all()
                book.train(*(x[rows] for x in data.values()))
            if after_warmup % 13 == 0:
                book.update_target(tau)
        for ours, theirs in (
            (learner.weights.flat, book.online),
            (learner.extra.target, book.target),
        ):
            np.testing.assert_allclose(
                ours, np.concatenate([theirs[i].ravel() for i in (1, 0, 3, 2)]), atol=2e-5
            )
    assert book.t == 340


def first_target(agent, learner, settings, rollout):
    @jax.jit
    def compute(rollout):
        replay = agent.replay(rollout)
        ring, _ = replay.write(replay.init(), rollout)
        window = replay.window(ring, jnp.zeros(1, int), 0, agent.config.n_step)
        return agent.targets(KEY, learner, replay, ring, window, settings)[1]["target"]

    return compute(rollout).item()


@pytest.mark.parametrize(
    ("fields", "target"),
    [
        ({}, 5),
        ({"truncated": [0, 1, 0]}, 6),
        ({"terminated": [0, 1, 0]}, 2),
        ({"valid": [1, 1, 0]}, 6),
        ({"first": [1, 0, 1]}, 6),  # the env was started anew, as after a resume
    ],
)
def test_n_step_targets(fields, target):
    agent, settings = agent_for(
        "dqn", {"agent.n_step": 3, "agent.gamma": 0.5, "network.hidden": []}
    )
    learner = with_params(agent, lambda name, x: 16 * name.endswith("bias"))
    assert (
        first_target(
            agent, learner, settings, rollout_of(np.zeros((3, 1)), reward=[1, 2, 4], **fields)
        )
        == target
    )


@pytest.mark.parametrize("double", [False, True])
def test_the_target_takes_only_allowed_actions(double):
    spec = EnvSpec(
        {"action_mask": Box((2,), "bool"), "x": Box((1,))}, Discrete((2,), (0,)), masked=True
    )
    agent, settings = agent_for(
        "dqn", {"agent.gamma": 0.5, "agent.double": double, "network.hidden": []}, spec
    )
    learner = with_params(agent, lambda name, x: np.array([4, 100]) * name.endswith("bias"))
    plain = rollout_of([[0]])
    obs = {"x": plain.obs, "action_mask": jnp.array([[[True, False]]])}
    assert first_target(agent, learner, settings, plain._replace(obs=obs, next_obs=obs)) == 2


def test_the_target_starts_as_a_copy():
    learner = new_learner(agent_for("dqn", {"agent.target_tau": 0.01})[0])
    np.testing.assert_array_equal(learner.extra.target, learner.weights.flat)


def test_priorities_become_the_errors_and_steer_the_draws():
    keys = {
        "prioritized": True,
        "priority_alpha": 1,
        "learning_rate": 0,
        "batch_size": 400,
        "env_steps_per_update": 1.5,
    }
    agent, settings = agent_for("dqn", {"agent": keys})
    learner, rollout = with_params(agent, lambda *_: 0), rollout_of([[0, 1, 2]], reward=[1, 0, 3])
    _, memory, report = jax.jit(functools.partial(agent.learn, record=1))(
        KEY, learner, agent.init_memory(rollout), rollout, settings
    )
    np.testing.assert_allclose(memory.priorities.levels[0][0, :4], [1, 0, 3, 0], atol=1e-5)
    shares = [np.bincount(envs[0]) / 400 for envs in report.minibatches.env_index[0]]
    np.testing.assert_allclose(shares, [[1 / 3] * 3, [0.25, 0, 0.75]], atol=0.06)
