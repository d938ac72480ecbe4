"""One agent across devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.reductions import Shards
from jaxrl.core.types import Minibatch
from jaxrl.learn.epochs.descent import standardize
from jaxrl.plan.totals import totals
from tests.compiler import compile_as_for_users
from tests.probes import agent_for, config_for, new_learner, ppo_samples

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def test_the_raw_gradient_equals_one_devices_under_an_uneven_mask():
    agent, settings = agent_for("ppo", {"agent.optimizer": "sgd", "agent.max_grad_norm": None})
    learner, random = new_learner(agent), np.random.default_rng(0)
    x, valid = (
        np.float32(random.normal(size=(5, 16))),
        np.arange(16) < 9,
    )  # 4, 4, 1 and 0 to a shard

    def gradient(shards, x, valid):
        step = dataclasses.replace(agent.step, shards=Shards(shards))
        epochs = dataclasses.replace(agent.epochs, step=step)
        index = jnp.int32(x[:1] > 0)
        batch = Minibatch(
            x[:1, :, None], index < 0, jnp.zeros((len(valid), 0)), valid[None], index, index
        )
        samples = ppo_samples(index[..., None], 0.1 * x[1:2] - 0.7, *x[2:, None])
        statistics = {"advantage": epochs.statistics(samples["advantage"], batch.valid)}
        rest = standardize(samples, statistics), None, {**settings, "learning_rate": 1.0}
        return learner.weights.flat - step(learner, batch, *rest)[0].weights.flat

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("env",))
    sharded = jax.shard_map(
        lambda *a: gradient(4, *a),
        mesh=mesh,
        in_specs=(jax.P(None, "env"), jax.P("env")),
        out_specs=jax.P(),
        check_vma=False,
    )
    expected = jax.jit(lambda *a: gradient(1, *a))(x, valid)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(jax.jit(sharded)(x, valid), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("ppo", {"agent.minibatch_size": 6}), ("dqn", {"agent.prioritized": True})],
)
def test_counts_and_statistics_on_a_member_by_env_mesh(tmp_path, name, changes):
    common = {
        "runtime.env_shards": 2,
        "num_seeds": 3,
        "collect.num_envs": 4,
        "stop.env_steps": 37,
        "agent.normalize_observations": True,
    }
    config = config_for(name, {**common, **changes, "evaluate.episodes": 3}, tags=1)
    run = jaxrl.train(config, out=tmp_path)
    assert run._summary["devices"] == 4
    for member in run.summary:
        assert (
            member["env_steps"],
            member["episodes"],
            member["train_return"],
            member["eval_return"],
        ) == (37, 12, 3, 3)
        assert (member["gradient_steps"], member["samples_trained"]) == totals(config)[3:5]
    moments = run.policy(2)._weights.observations["0"]
    assert (moments.samples, moments.mean[0]) == (37, pytest.approx(36 / 37))


def test_each_shard_has_its_own_envs():
    trainer = jaxrl.Trainer(
        config_for(
            "ppo", {"runtime.env_shards": 2, "collect.num_envs": 4}, tags=1, max_steps_in_episode=9
        )
    )
    batches = list(trainer.inspect(trainer.init()).minibatches())
    used = sorted(
        (e, t)
        for b in batches
        for e, t in zip(b.env_index[b.valid], b.time_index[b.valid], strict=True)
    )
    assert used == [(env, time) for env in range(4) for time in range(4)]
    assert len({tag for batch in batches for tag in batch.obs[..., 1].ravel().tolist()}) == 4


def test_a_sharded_agent_learns_cartpole_with_the_users_compiler(monkeypatch):
    compile_as_for_users(monkeypatch)
    changes = {
        "runtime.env_shards": 2,
        "stop.env_steps": 25_000,
        "agent.learning_rate": 2e-3,
        "network.hidden": [32],
        "evaluate.episodes": 10,
    }
    assert jaxrl.train("ppo_cartpole", changes).summary[0]["eval_return"] > 150  # 22 at random
