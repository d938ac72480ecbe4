import functools
import re

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.core.jaxprs import nested
from jaxrl.engine import loop
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.engine.population import BY_MEMBER, Population
from jaxrl.envs import list_envs
from jaxrl.plan.batches import Builder
from jaxrl.plan.setups import make_setup
from tests.compiler import AS_FOR_USERS
from tests.probes import config_for, flat_weights

several_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def train(name, changes=None, **params):
    return jaxrl.train(
        config_for(name, changes, **{"bonus": 1, "tags": 1, **params}), progress=False
    )


def traced(config, platform=None):
    (batch,) = Builder().batches(members(config))
    program = batch.program
    if platform:
        program = JaxProgram(lambda: make_setup(batch.group, platform), program.population)
    return program.trace_chunk(program.population.place(batch.group.hparams()))


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.thorough
def test_a_member_is_the_same_alone_in_a_population_and_on_any_devices(name):
    alone, spread = train(name, {"seed": 1}), train(name, {"num_seeds": 5})
    trainer = jaxrl.Trainer(config_for(name, {"num_seeds": 5}, bonus=1, tags=1))
    state, metrics = jax.jit(
        lambda state: jax.lax.scan(lambda s, _: trainer.step(s), state, length=5)
    )(trainer.init())
    assert metrics["iteration"][:, 0].tolist() == [1, 2, 3, 4, 4]
    assert len(spread.summary) == spread.metrics.member.nunique() == 5
    np.testing.assert_allclose(flat_weights(alone), flat_weights(spread, 1), atol=1e-4)
    np.testing.assert_allclose(
        state.learner.weights.flat, [flat_weights(spread, m) for m in range(5)], atol=1e-4
    )
    first, second = (
        next(trainer.inspect(trainer.init(), member).minibatches()) for member in (0, 1)
    )
    assert (first.time_index != second.time_index).any()
    assert spread.metrics.groupby("member").action_share_0.apply(tuple).nunique() > 1
    assert len({row.tobytes() for row in np.asarray(trainer.init().learner.weights.flat)}) == 5


@several_devices
def test_no_empty_array_is_an_operand_of_shard_map():
    """JAX 0.11 would end the process, whether the array is an argument or a constant."""
    population = Population.plan(4, jax.devices()[:2], shards=1, together=True)

    def count(x, empty):
        start = x, empty, np.zeros((5, 0), np.float32)
        return jax.lax.while_loop(
            lambda now: now[0] < 2, lambda now: jax.tree.map(lambda y: y + 1, now), start
        )

    mapped = jax.jit(population.map(count, BY_MEMBER, BY_MEMBER))
    args = population.place((np.arange(4), np.zeros((4, 0), np.float32)))
    equations = nested(mapped.trace(*args).jaxpr.eqns)
    (sharded,) = (each for each in equations if each.primitive.name == "shard_map")
    assert [atom.aval.shape for atom in sharded.invars] == [(4,)]
    counted, *empty = mapped(*args)
    assert counted.tolist() == [2, 2, 2, 3]
    assert [x.shape for x in empty] == [(4, 0), (4, 5, 0)]


def test_ten_episodes_have_ten_starts():
    changes = {"collect": {"num_envs": 1, "steps_per_env": 30}, "agent.num_minibatches": 1}
    trainer = jaxrl.Trainer(config_for("ppo", changes, tags=1))
    (batch,) = trainer.inspect(trainer.init()).minibatches()
    assert len(set(batch.obs[batch.first][:, 1].tolist())) == 10


def test_replay_holds_true_successors():
    trainer = jaxrl.Trainer(config_for("dqn", {"collect.num_envs": 1, "agent.replay_capacity": 4}))
    state, setup = trainer.step(trainer.init())[0], trainer._batches[0].program.setup
    ring = jax.tree.map(lambda x: x[0], state.memory.ring)
    steps, _ = setup.regime.replay(setup.collector.rollout_shapes).steps(ring, np.arange(4))
    assert list(zip(steps.obs[:, 0].tolist(), steps.next_obs[:, 0].tolist(), strict=True)) == [
        (0, 1),
        (1, 2),
        (2, 3),
        (0, 1),
    ]
    assert not steps.terminated.any()


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_logging_evaluating_and_saving_change_no_bit(tmp_path, name):
    config = config_for(
        name, {"stop.iterations": 12, "agent.normalize_observations": True}, bonus=1, tags=1
    )
    often = {
        "log.every_iterations": 5,
        "evaluate": {"episodes": 2, "every_iterations": 3},
        "checkpoint.every_iterations": 7,
    }
    one, other = (
        jaxrl.train(config, {"log.every_iterations": 100}),
        jaxrl.train(config, often, out=tmp_path),
    )
    np.testing.assert_array_equal(flat_weights(one), flat_weights(other))
    assert one.policy().value([1, 1]) == other.policy().value([1, 1])
    assert other.metrics.iteration.tolist() == [3, 5, 6, 9, 10, 12]
    assert other.metrics.dropna(subset="eval_return").iteration.tolist() == [3, 6, 9, 12]


def test_chunks_knots_and_traced_sweeps_share_one_trace(monkeypatch):
    calls, advance = [], loop.advance
    monkeypatch.setattr(loop, "advance", lambda *args: calls.append(1) or advance(*args))
    sweep = {
        "agent.gamma": [0.5, {"unit": "iterations", "step": {2: 0.1, 3: 0.2}}],
        "network.hidden": [[3], [4]],
        "env.params.reward": [1, 2.5],
    }
    run = train("ppo", {"sweep": sweep, "runtime.members_per_batch": 2}, bonus=0)
    assert len(calls) == 2  # one per network, although there are four batches
    assert [member["train_return"] for member in run.summary] == [3, 7.5] * 4
    assert [run.policy(m).params["actor"]["hidden_0"]["bias"].size for m in range(8)] == [
        3,
        3,
        4,
        4,
    ] * 2


def test_the_program_does_not_depend_on_the_length_of_the_run():
    short, long = (
        traced(load_config("ppo_cartpole", {"stop.env_steps": 512 * n})).lower().as_text()
        for n in (10, 10_000)
    )
    assert short == long


@pytest.mark.parametrize(
    "changes", [{"num_seeds": 1}, {"num_seeds": 2, "agent": {"prioritized": True, "n_step": 2}}]
)
@pytest.mark.thorough
def test_replay_is_never_copied(changes):
    config = load_config(
        config_for("dqn", changes), {"agent.replay_capacity": 10**6, "runtime.devices": 1}
    )
    memory = traced(config).lower().compile(AS_FOR_USERS).memory_analysis()
    assert memory.alias_size_in_bytes > 40e6 * config.num_seeds
    assert memory.temp_size_in_bytes < 1e6  # less than the priorities of one member


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("ppo_cartpole", {"network.core": "lstm"}), ("dqn_cartpole", {"agent.prioritized": True})],
)
def test_it_lowers_for_gpus_and_tpus(preset, changes):
    config = load_config(preset, {"num_seeds": 2, "runtime.devices": 1, **changes})
    for platform in ("cuda", "tpu"):
        text = traced(config, platform).lower(lowering_platforms=(platform,)).as_text()
        assert (
            "stablehlo.while" in text and "custom_call @xla" not in text and "callback" not in text
        )


@pytest.mark.parametrize("env", list_envs())
def test_an_iteration_on_any_gymnax_env_keeps_the_states_types(env):
    config = config_for("ppo", {"env.id": env, "agent.epochs": 1})
    (batch,) = Builder().batches(members(config))
    setup, hparams = batch.program.setup, jax.tree.map(lambda x: x[0], batch.group.hparams())
    state = jax.eval_shape(functools.partial(loop.init, setup), hparams, None)
    after = jax.eval_shape(functools.partial(loop.advance, setup), state, hparams, 1)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(after)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(state)
    ]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo", {"network.core": "gru", "collect.episodes_per_env": 1}),
        ("dqn", {"stop.env_steps": 101}),
    ],
)
@pytest.mark.thorough
def test_python_and_jax_envs_give_the_same_run(name, changes):
    common = {
        "env.max_episode_steps": 24,
        "env.log_info": "profit",
        "stop.iterations": 20,
        "num_seeds": 2,
        "evaluate.episodes": 1,
        **changes,
    }
    host, device = (
        jaxrl.train(config_for(name, {**common, "env.id": f"examples/trading.py:{env}"}))
        for env in ("TradingEnv", "TradingGymnax")
    )
    pd.testing.assert_frame_equal(
        host.metrics.drop(columns="seconds"),
        device.metrics.drop(columns="seconds"),
        rtol=2e-3,
        atol=1e-4,
    )
    assert host.summary[1]["eval_return"] == pytest.approx(device.summary[1]["eval_return"])


@several_devices
def test_sharded_members_do_not_communicate():
    text = (
        traced(config_for("ppo", {"num_seeds": 7, "agent.target_kl": 0.1}))
        .lower()
        .compile()
        .as_text()
    )
    assert "num_partitions=4" in text
    assert not re.search("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter", text)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("bad_reward_at", "reward"), ("bad_obs_at", "observation"), ("reward", "loss")],
)
def test_a_fault_stops_one_member_with_its_last_good_weights(capsys, fault, cause):
    params = {"max_steps_in_episode": 99, "bad_reward_at": -1, "bad_obs_at": -1}
    values = [1, {"unit": "iterations", "step": {0: 1, 2: 1e30}}] if fault == "reward" else [-1, 10]
    run = train(
        "dqn",
        {
            "sweep": {f"env.params.{fault}": values, "stop.iterations": [4, 2]},
            "agent.epsilon": 0.5,
            "runtime.devices": 1,
        },
        **params,
        reward=1,
    )
    assert [member["stopped_by"] for member in run.summary] == [
        "iterations",
        "iterations",
        "diverged",
        "iterations",
    ]
    assert run.summary[2]["fault"] == {"iteration": 3, "cause": cause}
    assert f"Member 2 diverged in iteration 3: a non-finite {cause}" in capsys.readouterr().err
    np.testing.assert_array_equal(flat_weights(run, 2), flat_weights(run, 3))
