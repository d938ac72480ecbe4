"""What jaxrl is timed against: rejax, and for the recurrent workloads a plain scanned Flax cell.

Run as a script, it is a peer's whole command, which trains and evaluates. For rejax it is given the
config's data as JSON, so that it imports nothing of jaxrl.
"""

import contextlib
import json
import os
import sys
import time
from types import SimpleNamespace

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnax.wrappers.compat import LegacyStepAPIWrapper


class LegacyEnv(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo):
        return self


def as_attributes(data):
    """The sections of a config's data, with their keys as attributes."""
    parts = {k: SimpleNamespace(**x) if isinstance(x, dict) else x for k, x in data.items()}
    return SimpleNamespace(**parts)


def rejax_algorithm(config):
    import rejax

    each = config.collect.num_envs * config.collect.steps_per_env
    env, params = gymnax.make(config.env.id)
    agent, steps = config.agent, config.stop.env_steps
    common = {
        "env": LegacyEnv(env),
        "env_params": params,
        "total_timesteps": steps,
        "eval_freq": steps,
        "skip_initial_evaluation": True,
        "num_envs": config.collect.num_envs,
        "gamma": agent.gamma,
        "learning_rate": agent.learning_rate,
        "agent_kwargs": {"activation": config.network.activation},
    }
    if agent.name == "dqn":
        algorithm = rejax.DQN.create(
            **common,
            buffer_size=agent.replay_capacity,
            fill_buffer=agent.warmup_env_steps,
            batch_size=agent.batch_size,
            target_update_freq=agent.target_every_env_steps,
            polyak=0.0,
            ddqn=False,
            exploration_fraction=0.5,
        )
        # rejax has no setting for the sizes of DQN's layers.
        network = algorithm.agent.clone(hidden_layer_sizes=tuple(config.network.hidden))
        return algorithm.replace(agent=network)
    if agent.name == "sac":
        assert agent.learning_rate == agent.critic_learning_rate and agent.actor_every_updates == 1
        return rejax.SAC.create(
            **common,
            hidden_layer_sizes=tuple(config.network.hidden),
            buffer_size=agent.replay_capacity,
            fill_buffer=agent.warmup_env_steps,
            batch_size=agent.batch_size,
            num_epochs=round(each / agent.env_steps_per_update),
            target_update_freq=agent.target_every_env_steps,
            polyak=1 - agent.target_tau,
        )
    updates = steps // each * agent.epochs * agent.num_minibatches
    rate = optax.linear_schedule(next(iter(agent.learning_rate["linear"].values())), 0.0, updates)
    return rejax.PPO.create(
        **{**common, "learning_rate": rate},
        num_steps=config.collect.steps_per_env,
        num_minibatches=agent.num_minibatches,
        num_epochs=agent.epochs,
        max_grad_norm=agent.max_grad_norm,
        normalize_observations=agent.normalize_observations,
        normalize_rewards=agent.normalize_rewards,
    )


def run_rejax(data, turn=contextlib.nullcontext):
    """Members are vmapped, as rejax's README does it. Only training is timed, within `turn()`."""
    from rejax.evaluate import evaluate

    algorithm = rejax_algorithm(config := as_attributes(data))
    silent = algorithm.replace(eval_callback=lambda *_: ())
    keys = jax.random.split(jax.random.PRNGKey(config.seed), config.num_seeds)
    began = time.perf_counter()
    state = jax.jit(lambda keys: jax.lax.map(silent.init_state, keys))(keys)

    def train(state):
        return silent.train(train_state=state)[0]

    def train_one(state):
        return jax.tree.map(lambda x: x[None], train(jax.tree.map(lambda x: x[0], state)))

    compiled = jax.jit(jax.vmap(train) if len(keys) > 1 else train_one).lower(state).compile()
    jax.block_until_ready(state)
    compile_seconds = time.perf_counter() - began
    with turn():
        ready = time.perf_counter()
        state = jax.block_until_ready(compiled(state))
        trained = time.perf_counter()

    def play(state, key):
        env, params, episodes = algorithm.env, algorithm.env_params, config.evaluate.episodes or 1
        act = algorithm.make_act(state)
        return evaluate(act, key, env, params, episodes, params.max_steps_in_episode)[1]

    returns = np.asarray(jax.jit(jax.vmap(play))(state, keys))
    return {
        "compile_seconds": compile_seconds,
        "train_seconds": trained - ready,
        "closing_seconds": time.perf_counter() - trained,
        "return": float(np.median(returns.mean(-1))),
    }


class PlainCore(nn.Module):
    """Autodiff through a scanned `nn.GRUCell`, as the common trainers do it."""

    kind: str
    size: int
    loops: object

    @nn.compact
    def __call__(self, x, first, carry):
        def step(cell, carry, inputs):
            return cell(jnp.where(inputs[1][:, None], 0.0, carry), inputs[0])

        scanned = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        _, carries = scanned(nn.GRUCell(self.size), carry, (x, first))
        return carries, carries


def use_plain_core(config):
    """Make jaxrl's networks in this process take `PlainCore`."""
    import jaxrl.networks.network
    from jaxrl.plan import runtime

    runtime.start(config.runtime)
    jaxrl.networks.network.Core = PlainCore


def run_plain(file):
    import common

    from jaxrl.config.loading import load_config

    use_plain_core(config := load_config(file, {"runtime.kernels": "off"}))
    run, summary = common.train(config)
    returns = [member["eval_return"] for member in run.summary]
    return {"train_seconds": summary["train_seconds"], "return": float(np.median(returns))}


if __name__ == "__main__":
    if sys.argv[1] == "plain":
        print(json.dumps(run_plain(sys.argv[2])))
    else:
        jax.config.update("jax_compilation_cache_dir", os.environ["XDG_CACHE_HOME"])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        print(json.dumps(run_rejax(json.loads(sys.argv[2]))))
