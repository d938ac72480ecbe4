"""What jaxrl is timed against: rejax, and for the recurrent workloads a plain scanned Flax cell.

`python bench/peers.py CONFIG` is the whole command of a user of rejax: it trains and evaluates.
"""

import contextlib
import sys
import time

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnax.wrappers.compat import LegacyStepAPIWrapper

from jaxrl.config.loading import load_config
from jaxrl.config.values import Schedule


class LegacyEnv(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo):
        return self


def rejax_algorithm(config):
    import rejax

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
        network = algorithm.agent.clone(hidden_layer_sizes=config.network.hidden)
        return algorithm.replace(agent=network)
    if agent.name == "sac":
        assert agent.learning_rate == agent.critic_learning_rate and agent.actor_every_updates == 1
        return rejax.SAC.create(
            **common,
            hidden_layer_sizes=config.network.hidden,
            buffer_size=agent.replay_capacity,
            fill_buffer=agent.warmup_env_steps,
            batch_size=agent.batch_size,
            num_epochs=round(config.steps_per_iteration / agent.env_steps_per_update),
            target_update_freq=agent.target_every_env_steps,
            polyak=1 - agent.target_tau,
        )
    assert isinstance(agent.learning_rate, Schedule)
    updates = steps // config.steps_per_iteration * agent.epochs * agent.num_minibatches
    rate = optax.linear_schedule(agent.learning_rate.knots[0][1], 0.0, updates)
    return rejax.PPO.create(
        **{**common, "learning_rate": rate},
        num_steps=config.collect.steps_per_env,
        num_minibatches=agent.num_minibatches,
        num_epochs=agent.epochs,
        max_grad_norm=agent.max_grad_norm,
        normalize_observations=agent.normalize_observations,
        normalize_rewards=agent.normalize_rewards,
    )


def run_rejax(config, turn=contextlib.nullcontext):
    """Members are vmapped, as rejax's README does it. Only training is timed, within `turn()`."""
    algorithm = rejax_algorithm(config)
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
    _, returns = jax.jit(jax.vmap(lambda s, k: algorithm.eval_callback(algorithm, s, k)))(
        state, keys
    )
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


if __name__ == "__main__":
    print(run_rejax(load_config(sys.argv[1])))
