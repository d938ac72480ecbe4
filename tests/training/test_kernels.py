"""The kernels on the path that `train` takes. On a CPU they are interpreted."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import kernels
from jaxrl.build.programs import Builder
from jaxrl.config.sweeps import members
from jaxrl.training import iteration
from tests.probes import config_for, flat_weights

CASES = {
    "ppo": (
        "ppo",
        {
            "env.id": "Pendulum-v1",
            "num_seeds": 2,
            "agent": {"normalize_observations": True, "minibatch_size": 5},
            "sweep": {"env.params.g": [9, 11]},
        },
    ),
    "dqn": (
        "dqn",
        {"env.id": "Acrobot-v1", "agent": {"dueling": True, "prioritized": True, "epsilon": 0.5}},
    ),
    "pqn": ("pqn", {"env.params": {"offset": 1e6, "reward": 1e5}, "network.layer_norm": False}),
    "gru": (
        "ppo",
        {
            "env.id": "CartPole-v1",
            "network.core": "gru",
            "runtime.env_shards": min(2, jax.device_count()),
        },
    ),
    "lstm": ("dqn", {"network.core": "lstm", "agent.sequence_length": 4}),
}


def config_of(case, mode):
    name, changes = CASES[case]
    # A large epsilon makes Adam's step follow the gradient's size, not only its sign.
    return config_for(
        name,
        {"stop": {"env_steps": 7}, "runtime.kernels": mode, "agent.adam_epsilon": 0.1, **changes},
    )


@pytest.mark.filterwarnings("error::DeprecationWarning:jax")
@pytest.mark.parametrize("case", CASES)
def test_one_iteration_gives_the_weights_of_the_xla_path(case):
    fused, plain = (jaxrl.train(config_of(case, mode)) for mode in ("on", "off"))
    paths = {
        stage
        for stage, path in fused._summary["groups"][0]["kernels"].items()
        if path["path"] == "kernel"
    }
    assert paths == ({"core"} if case in ("gru", "lstm") else {"rollout", "gradient"})
    start, last = (
        np.asarray(jaxrl.Trainer(config_of(case, "off")).init().learner.weights.flat[-1]),
        len(plain.summary) - 1,
    )
    moved = flat_weights(plain, last) - start
    assert (
        0 < np.linalg.norm(flat_weights(fused, last) - start - moved) < 0.02 * np.linalg.norm(moved)
    )
    assert fused.summary[-1]["samples_trained"] == plain.summary[-1]["samples_trained"]


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="older JAX needs a GPU to lower for one")
@pytest.mark.parametrize("case", ["ppo", "dqn", "lstm"])
def test_the_training_program_lowers_for_cuda(case):
    (batch,) = Builder().batches(members(config_of(case, "on")))

    hyper, job = batch.group.hyper(), batch.program.job
    state = jax.eval_shape(jax.vmap(lambda hyper: iteration.init(job, hyper, None)), hyper)
    advance = jax.vmap(lambda state, hyper: iteration.advance(job, state, hyper, 1))
    assert "triton" in kernels.lower_for_cuda(advance, state, hyper).as_text()


def test_auto_stays_on_xla_and_on_says_why_nothing_applies():
    (batch,) = Builder().batches(members(config_of("ppo", "auto")))
    assert {path.path for path in batch.paths.values()} == {"xla"}
    with pytest.raises(jaxrl.ConfigError, match=r"no kernel applies.*gradient: .*not gelu"):
        Builder().batches(
            members(config_for("ppo", {"runtime.kernels": "on", "network.activation": "gelu"}))
        )
