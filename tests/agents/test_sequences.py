"""Order, carries and episode starts, through the real collector and learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.engine import loop
from jaxrl.networks import cores
from tests.probes import config_for, numbered, targets_of

CORES = ["gru", "lstm"]


def next_rollout(trainer, state):
    """Member 0's, from the collector that `step` uses."""
    setup = trainer._batches[0].program.setup
    state, hparams = jax.tree.map(lambda x: np.asarray(x)[0], (state, trainer._hparams[0]))

    def run(state, hparams):
        envs, block = setup.live(state).envs, np.ones(setup.block_length, bool)
        planned = loop.plan(setup, setup.live(state), loop.begin(setup, state, hparams, block))
        inputs, draws, *_ = jax.tree.map(lambda x: x[0], planned)
        settings = setup.named(inputs.values)
        played = setup.collector.play(state.learner.weights, envs, inputs.quota, draws, settings)
        return played.rollout, settings

    return setup.regime, state.learner.weights, *jax.jit(run)(state, hparams)


@pytest.mark.parametrize(("core", "shared"), [("gru", True), ("lstm", False)])
def test_the_ratio_is_1_before_the_first_gradient_step(core, shared):
    agent = {
        "normalize_observations": True,
        "epochs": 1,
        "num_minibatches": 1,
        "sequence_length": 4,
        "initial_log_std": 1,
        "clip_range": 1e-5,
    }
    changes = {
        "env.kwargs.continuous": True,
        "env.log_info": "taken",
        "network": {"core": core, "shared": shared},
        "collect.steps_per_env": 7,
        "agent": agent,
    }
    trainer = jaxrl.Trainer(config_for("ppo", changes, max_steps_in_episode=5, tags=3, bonus=1))
    state = trainer.init()
    for _ in range(2):
        state, metrics = trainer.step(state)
        assert metrics["clip_fraction"] == 0  # no ratio is further than 1e-5 from 1
    *_, rollout, _ = next_rollout(trainer, state)
    assert trainer.step(state)[1]["clip_fraction"] == 0
    assert np.abs(rollout.carry[0]).min() > 0 and rollout.first[1:4].any() | rollout.first[5:].any()
    assert np.abs(rollout.action).max() > 1
    np.testing.assert_allclose(rollout.reward, 1 + rollout.action[..., 0].clip(-1, 1), atol=1e-6)


@pytest.mark.parametrize("core", CORES)
def test_a_core_that_counts_its_inputs(monkeypatch, core):
    counting = cores.KINDS[core]._replace(cell=lambda state, *_: tuple(part + 1 for part in state))
    monkeypatch.setitem(cores.KINDS, core, counting)
    changes = {
        "network": {"core": core, "core_size": 1},
        "collect": {"num_envs": 1, "steps_per_env": 6},
        "agent": {"gamma": 1, "gae_lambda": 0},
    }
    trainer = jaxrl.Trainer(config_for("ppo", changes, reward=0))
    agent, weights, rollout, settings = next_rollout(trainer, trainer.init())
    params = agent.actor.params(weights.flat)
    params["shared"]["value"] = {"kernel": np.ones((1, 1)), "bias": np.zeros(1)}  # V is the count
    weights = weights._replace(
        flat=jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(params)])
    )
    samples = targets_of(agent, weights, rollout, settings)
    assert samples["value"].ravel().tolist() == [1, 2, 3, 1, 2, 3]
    assert samples["target"].ravel().tolist() == [2, 3, 4, 2, 3, 4]


def windows_of(batch):
    return [
        ids[valid].astype(int).tolist()
        for ids, valid in zip(batch.obs[..., 0].T, batch.valid.T, strict=True)
        if valid.any()
    ]


@pytest.mark.parametrize(
    ("name", "core", "shuffle"),
    [("ppo", "lstm", False), ("ppo", "gru", True), ("pqn", "lstm", True)],
)
def test_windows_are_consecutive_and_start_from_their_own_carry(name, core, shuffle):
    agent = {"sequence_length": 4, "minibatch_size": 8, "shuffle": shuffle, "epochs": 2}
    changes = {
        "env.id": numbered([99] * 3),
        "network.core": core,
        "collect": {"num_envs": 3, "steps_per_env": 8},
        "agent": agent,
    }
    trainer = jaxrl.Trainer(config_for(name, changes))
    state = trainer.init()
    trace, policy = trainer.inspect(state), trainer.policy(state)
    expected = [
        [100 * env + t for t in range(start, start + 4)] for env in range(3) for start in (0, 4)
    ]
    orders = [
        [w for batch in trace.minibatches(epoch) for w in windows_of(batch)] for epoch in range(2)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == expected
    assert orders[0] != orders[1] if shuffle else orders[0] == orders[1] == expected
    for batch in trace.minibatches():
        np.testing.assert_array_equal(batch.obs[..., 0], 100 * batch.env_index + batch.time_index)
        for env, start, stored in zip(
            batch.env_index[0], batch.time_index[0], batch.carry, strict=True
        ):
            carry = np.zeros_like(stored)
            for t in range(start):
                _, carry = policy([100 * env + t], carry)
            np.testing.assert_allclose(stored, carry, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"agent.minibatch_size": 32}, [32, 32, 32, 4]),
        ({"agent.num_minibatches": 4}, [25, 25, 25, 25]),
        (
            {
                "agent": {"minibatch_size": 32, "sequence_length": 16, "shuffle": False},
                "network.core": "gru",
            },
            [30, 32, 32, 6],
        ),
    ],
)
def test_episodes_of_30_and_70_steps(changes, sizes):
    env = {"id": numbered([30, 70]), "max_episode_steps": 200}
    trainer = jaxrl.Trainer(
        config_for("ppo", {"env": env, "collect.episodes_per_env": 1, "agent.epochs": 2}), changes
    )
    state = trainer.init()
    trace = trainer.inspect(state)
    for epoch in range(2):
        assert [batch.valid.sum() for batch in trace.minibatches(epoch)] == sizes
        ids = [
            i for batch in trace.minibatches(epoch) for window in windows_of(batch) for i in window
        ]
        assert sorted(ids) == [*range(30), *range(100, 170)]
    _, metrics = trainer.step(state)
    assert [
        metrics[key].item()
        for key in ("env_steps", "episodes", "gradient_steps", "samples_trained")
    ] == [100, 2, 8, 200]


@pytest.mark.parametrize("core", CORES)
def test_dqn_windows_and_burn_in(core):
    """With a rate of 0 the weights stay, so a burnt-in carry must equal the policy's own."""
    agent = {
        "sequence_length": 3,
        "burn_in": 2,
        "n_step": 2,
        "batch_size": 48,
        "learning_rate": 0,
        "replay_capacity": 13,
    }
    trainer = jaxrl.Trainer(
        config_for("dqn", {"network.core": core, "agent": agent}, max_steps_in_episode=99, tags=1)
    )
    state, _ = trainer.step(trainer.init())
    policy = trainer.policy(state)
    batch, _ = trainer.inspect(state).minibatches()
    assert set(batch.time_index[0].tolist()) >= {-1, 3} and not batch.valid.all()
    for obs, valid, time, stored in zip(
        batch.obs.swapaxes(0, 1), batch.valid.T, batch.time_index[0], batch.carry, strict=True
    ):
        assert obs[valid, 0].tolist() == list(range(4 + time, min(4 + time + 3, 8)))
        assert len(set(obs[valid, 1].tolist())) == 1
        carry = None
        for t in range(4 + time):
            _, carry = policy([t, obs[0, 1]], carry)
        np.testing.assert_allclose(stored, carry, atol=1e-5)
