"""Games in JAX with known answers, and agents that show what they are given."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnax.environments import environment

import jaxrl
from jaxrl import extend
from jaxrl.config.loading import load_config

NUMBERS = Box(-1e4, 1e4, (2,))


class Clock(NamedTuple):
    step: jax.Array
    mark: jax.Array


class Marked:
    """JaxMARL's interface. Each episode draws a mark, which stands for its env.

    A player sees 100 x mark + its number, and 1 + the time; the global state is the mark. It earns
    what it saw first, plus 0.25 x its action.
    """

    def __init__(self, players=3, max_steps=4):
        self.agents, self.max_steps = [f"p{i}" for i in range(players)], max_steps

    def observation_space(self, agent):
        return NUMBERS

    def action_space(self, agent):
        return Discrete(3)

    def look(self, state):
        own = {a: [100 * state.mark + i, 1 + state.step] for i, a in enumerate(self.agents)}
        return {
            k: jnp.float32(jnp.array(x)) for k, x in (own | {"world_state": [state.mark]}).items()
        }

    def reset(self, key):
        state = Clock(jnp.int32(0), jax.random.randint(key, (), 1, 50))
        return self.look(state), state

    def pay(self, state, actions):
        return {a: self.look(state)[a][0] + 0.25 * actions[a] for a in self.agents}

    def dead(self, state):
        return {}

    def step_env(self, key, state, actions):
        after = state._replace(step=state.step + 1)
        over = after.step >= self.max_steps
        dones = {a: over | self.dead(after).get(a, False) for a in self.agents}
        return self.look(after), after, self.pay(state, actions), dones | {"__all__": over}, {}


class Mortal(Marked):
    """p0 is dead after 2 steps, and all earn 1 a step. With `wins`, the last step is a true end."""

    def __init__(self, wins=False):
        super().__init__(2, 5)
        self.wins = wins

    def pay(self, state, actions):
        return dict.fromkeys(self.agents, 1.0)

    def dead(self, state):
        return {"p0": state.step >= 2}

    def step_env(self, key, state, actions):
        obs, state, rewards, dones, info = super().step_env(key, state, actions)
        dones["__all__"] |= self.wins & (state.step >= 5)
        return obs, state, rewards, dones, info


class HardCoded(Marked):
    """Its time limit is no attribute."""

    def __init__(self):
        self.agents = ["p0", "p1"]

    def look(self, state):
        return {a: jnp.float32(jnp.array([i, 1])) for i, a in enumerate(self.agents)}

    def step_env(self, key, state, actions):
        after = state._replace(step=state.step + 1)
        dones = dict.fromkeys([*self.agents, "__all__"], after.step >= 3)
        return self.look(after), after, dict.fromkeys(self.agents, 1.0), dones, {}


class Unequal(Marked):
    """One step, in which `picker` is paid for choosing 2 and `steerer` for steering to 3."""

    def __init__(self):
        self.agents = ["steerer", "picker"]

    def action_space(self, agent):
        return Discrete(3) if agent == "picker" else Box(0, 4, (1,))

    def look(self, state):
        return {"steerer": jnp.ones(1), "picker": jnp.ones(2)}

    def step_env(self, key, state, actions):
        paid = {
            "picker": 1.0 * (actions["picker"] == 2),
            "steerer": -abs(actions["steerer"][0] - 3),
        }
        return self.look(state), state, paid, dict.fromkeys([*self.agents, "__all__"], True), {}


class Together(Unequal):
    """One step, which pays both players 1 x p0's choice + 2 x p1's."""

    def __init__(self, continuous=False):
        self.agents, self.continuous = ["p0", "p1"], continuous

    def action_space(self, agent):
        return Box(-1, 1, ()) if self.continuous else Discrete(2)

    def look(self, state):
        return dict.fromkeys(self.agents, jnp.ones(2))

    def step_env(self, key, state, actions):
        paid = actions["p0"] + 2.0 * actions["p1"] * (-1 if self.continuous else 1)
        dones = dict.fromkeys([*self.agents, "__all__"], True)
        return self.look(state), state, dict.fromkeys(self.agents, paid), dones, {}


class Board(NamedTuple):
    current_player: jax.Array
    observation: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    legal_action_mask: jax.Array
    time: jax.Array
    first: jax.Array


class Script:
    """Pgx's interface, for the game of `python_envs.Script`. Which id A has is drawn."""

    def __init__(self, order="AAB"):
        self.order = np.array(["AB".index(name) for name in order])

    def _at(self, time, first):
        over, mover = time == len(self.order), jnp.asarray(self.order)[time % len(self.order)]
        rewards = over * jnp.where(jnp.arange(2) == first, 1.0, -1.0)
        state = Board(
            (first + mover) % 2, None, rewards, over, False, jnp.ones(2, bool), time, first
        )
        return state._replace(observation=self._observe(state, state.current_player))

    def _observe(self, state, player_id):
        return jnp.float32(jnp.array([(player_id - state.first) % 2, 1 + state.time]))

    def init(self, key):
        return self._at(jnp.int32(0), jax.random.randint(key, (), 0, 2))

    def step(self, state, action, key=None):
        return self._at(state.time + 1, state.first)


class Higher(Script):
    """A and then B name 0 or 1. A gets the difference, and B loses it."""

    def __init__(self):
        super().__init__("AB")

    def step(self, state, action, key=None):
        paid = jnp.where(jnp.arange(2) == state.current_player, 1.0, -1.0) * action
        return super().step(state, action)._replace(rewards=paid)


class Alone(Marked):
    """A game of one player, of which `Single` is the same without players."""

    def __init__(self):
        super().__init__(players=1)

    def pay(self, state, actions):
        return {"p0": 1.0 * (actions["p0"] == state.mark % 3)}

    def look(self, state):
        return {"p0": jnp.float32(jnp.array([state.mark % 3, state.step / 4]))}


class Single(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=4)
    game = Alone()

    def reset_env(self, key, params):
        obs, state = self.game.reset(key)
        return obs["p0"], Timed(*state)

    def step_env(self, key, state, action, params):
        obs, state, paid, *_ = self.game.step_env(key, Clock(*state), {"p0": action})
        return obs["p0"], Timed(*state), paid["p0"], False, {}

    def observation_space(self, params):
        return NUMBERS

    def action_space(self, params=None):
        return Discrete(3)


class Timed(NamedTuple):
    time: jax.Array
    mark: jax.Array


class Counter(nn.Module):
    """A cell whose carry is the number of steps that it has taken."""

    features: int

    def initialize_carry(self, key, input_shape):
        return jnp.zeros((*input_shape[:-1], self.features))

    def __call__(self, carry, x):
        return carry + 1, x


SEEN = []  # a dict of arrays for each call of a watched agent's `targets`


def _note(batch, **more):
    fields = {name: getattr(batch, name) for name in ("action", "reward", "discount", "valid")}
    seen = {"obs": batch.obs.raw, "next_obs": batch.next_obs.raw, **fields, **more}
    jax.debug.callback(lambda x: SEEN.append(jax.tree.map(np.array, x)), seen, ordered=False)


class WatchedPPO(extend.built_in("ppo")):
    def targets(self, networks, batch, key, settings):
        found = super().targets(networks, batch, key, settings)
        _note(batch, target=found["target"], next_value=networks.values(batch)[2])
        return found


class WatchedDQN(extend.built_in("dqn")):
    def targets(self, networks, target_networks, batch, key, settings):
        _note(batch)
        return super().targets(networks, target_networks, batch, key, settings)


def config(env, changes=None, **kwargs):
    base = {
        "env": {"id": env, "kwargs": kwargs},
        "agent": {
            "name": WatchedPPO,
            "gamma": 1,
            "gae_lambda": 1,
            "epochs": 1,
            "num_minibatches": 1,
        },
        "network": {"hidden": [4]},
        "collect": {"num_envs": 2, "steps_per_env": 5},
        "stop": {"iterations": 1},
        "evaluate": {"episodes": 4},
    }
    return load_config(base, changes)


def watched(loaded):
    """Train, and return the run and the valid samples of each call of `targets`, by stream."""
    SEEN.clear()
    run = jaxrl.train(loaded, progress=False)
    jax.effects_barrier()
    calls = [x for x in SEEN if x["valid"].any()]
    return run, [jax.tree.map(lambda a, x=x: a.swapaxes(0, 1)[x["valid"].T], x) for x in calls]


def own(obs):
    """The two numbers that the env gave, `[..., 2]`."""
    return obs["observation"] if isinstance(obs, dict) else obs
