"""One member's trained policy."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import games
from jaxrl.core.actions import cast_action, env_action
from jaxrl.core.spaces import UNBOUNDED, Box, Discrete, Space, SpaceTree, conform, misfit
from jaxrl.core.types import Outputs, Settings, Weights
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.learn.teams.lineup import Lineup


class Policy:
    """One member's policy: a function from raw observations to actions as the env takes them.

    `Run.policy`, `Trainer.policy` and `Progress.policy` return one. It does its own scaling and
    normalisation, takes one observation or a batch, and works under `jit` and `vmap`. In the
    shapes below, `B` stands for any number of batch axes, including none. In a game it is one
    player's, and takes that player's own observation.
    """

    def __init__(self, actor: Any, weights: Weights, settings: Any, bounds: Any) -> None:
        self._actor = actor
        self._weights, self._settings, self._bounds = jax.tree.map(
            jnp.asarray, (weights, settings, bounds)
        )

    @property
    def params(self) -> Any:
        """The network's Flax parameters, as nested dicts of arrays."""
        return self._actor.params(self._weights.flat)

    @property
    def normalizer(self) -> Any:
        """The observation statistics, or None without `agent.normalize_observations`.

        They are a named tuple of `samples` (how many observations were seen), `mean` and
        `variance`; the last two have the shape of one observation. The network sees
        `clip((x - mean) / sqrt(variance + 1e-8), -10, 10)`, where `x` is the observation after
        any division of an image by 255. An input that never varied has the variance `2**120`, so
        that the network sees 0 for it. A Dict or Tuple observation gives a dict or tuple of
        these, with None for a discrete entry and without the action mask.
        """
        actor, moments = self._actor, self._weights.observations
        if not moments:
            return None
        seen = jax.eval_shape(actor.features, self._weights, actor.spec.zeros())
        parts, tree = jax.tree.flatten(seen)
        moments = {name: x._replace(samples=x.samples.max()) for name, x in moments.items()}
        return jax.tree.unflatten(tree, [moments.get(str(i)) for i in range(len(parts))])

    def __call__(
        self, obs: Any, carry: Array | None = None, key: Array | None = None
    ) -> tuple[Any, Array]:
        """Choose an action.

        Args:
            obs: Observations as the env returns them, `[B, ...]`; a dict or tuple of such arrays
                for a Dict or Tuple space. With `network.actor_inputs`, those entries are enough.
            carry: The recurrent state `[B, C]` that the last call returned. Pass None at the start
                of an episode, and always if the network has no core.
            key: A JAX random key, with which the action is drawn as in training. Without one, the
                action is the greedy one.

        Returns:
            The action `[B, ...]`, in NumPy unless it is traced, and the next carry `[B, C]`. For a
            Dict or Tuple space, the action is a dict or tuple of such arrays.

        Raises:
            ConfigError: The observation or the carry does not fit the policy.
        """
        numbers = self._weights, self._settings, self._bounds
        inputs = self._inputs(self._actor.acting_space, obs, carry)
        action, carry = self._functions.act(*numbers, *inputs, key)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(action)):
            return action, carry
        return self._actor.spec.cast(action, _as_numpy), carry

    def value(self, obs: Any, carry: Array | None = None) -> Array:
        """Estimate the discounted return from an observation: V, or the largest Q.

        SAC and TD3 have no such value, since their critics judge actions.

        Args:
            obs: Observations as the env returns them, `[B, ...]`.
            carry: The recurrent state `[B, C]` before this observation, or None.

        Returns:
            The values `[B]`, in the units of the env's own rewards.
        """
        inputs = self._inputs(self._actor.whole_space, obs, carry)
        return self._functions.value(self._weights, *inputs)

    def _inputs(self, space: Any, obs: Any, carry: Array | None) -> tuple[Any, Array]:
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(obs))
        expected = str(jax.tree.map(str, space)).replace("'", "")
        try:
            obs = conform(space, obs, lambda _, leaf: (jnp if traced else np).asarray(leaf))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The policy takes observations like {expected}, and this {type(obs).__name__} "
                f"failed with {error!r}."
            ) from None
        pairs = list(zip(jax.tree.leaves(space), jax.tree.leaves(obs), strict=True))
        batch = pairs[0][1].shape[: max(0, pairs[0][1].ndim - len(pairs[0][0].shape))]
        if any(x.shape != (*batch, *part.shape) for part, x in pairs):
            shapes = ", ".join(str(list(x.shape)) for _, x in pairs)
            raise ConfigError(
                f"The policy takes observations like {expected}, one or a batch; got the shape "
                f"{shapes}."
            )
        shape = (*batch, self._actor.carry_size)
        if carry is not None and np.shape(carry) != shape:
            raise ConfigError(
                f"The carry has the shape {np.shape(carry)}, and these observations need {shape}. "
                "Pass the last call's, or None."
            )
        obs = conform(space, obs, (lambda part, x: x.astype(part.dtype)) if traced else _checked)
        return obs, jnp.zeros(shape) if carry is None else carry

    @functools.cached_property
    def _functions(self) -> _Compiled:
        return _compiled(self._actor)


def policy_of(
    actor: Actor | Lineup, weights: Weights, settings: Any, bounds: Any, player: str | int | None
) -> Policy:
    """Return a member's policy, which in a game is that of one `player`."""
    if isinstance(actor, Actor) and player is None:
        return Policy(actor, weights, settings, bounds)
    team, place = games.find_player(actor.spec, player)
    assert isinstance(actor, Lineup)
    own_bounds = actor.teams[team].seats[place].bounds(bounds)
    return Policy(actor.players[team][place], actor.split(weights)[team], settings, own_bounds)


class _Compiled(NamedTuple):
    act: Any
    value: Any


@functools.lru_cache(maxsize=4)  # a callback may ask for a new policy at every log point
def _compiled(actor: Actor) -> _Compiled:
    def forward(weights: Weights, obs: Any, carry: Array) -> tuple[Outputs, Array]:
        return actor.bind(weights)(obs, jnp.zeros(carry.shape[:-1], bool), carry)

    def act(
        weights: Weights, settings: Settings, bounds: Any, obs: Any, carry: Array, key: Array | None
    ) -> tuple[Any, Array]:
        outputs, after = forward(weights, actor.completed(obs), carry)
        noise = None if key is None else actor.noise(key, carry.shape[:-1])
        action = env_action(actor.spec.action, actor.choose(outputs, obs, noise, settings), bounds)
        return actor.spec.cast(action, _as_jax), after

    def value(weights: Weights, obs: Any, carry: Array) -> Array:
        obs = actor.completed(obs)
        return actor.value(forward(weights, obs, carry)[0], obs) * actor.reward_unit(weights)

    return _Compiled(jax.jit(act), jax.jit(value))


def _as_jax(action: Array, space: Space, dtype: str | None) -> Array:
    keeps = dtype is None or not isinstance(space, Discrete)
    return action if keeps else action.astype(jax.dtypes.canonicalize_dtype(dtype))


def _as_numpy(action: Array, space: Space, dtype: str | None) -> Any:
    """An env may use its action as a key or an index, or write to it."""
    return np.array(cast_action(np.asarray(action), np.dtype(dtype or action.dtype)))[()]


def _checked(space: Space, given: np.ndarray) -> np.ndarray:
    """Convert an observation to the dtype of `space`, or raise if the network would misread it."""
    wrong = misfit(space, given, batched=True)
    if wrong is None:
        with np.errstate(over="ignore"):
            stored = given.astype(space.dtype)
        if (finite := np.isfinite(stored)).all():
            return stored
        wrong = f"that holds {given[~finite].flat[0]}", "finite numbers"
    raise ConfigError(
        f"The policy got an observation {wrong[0]}, but a value of {space} calls for {wrong[1]}. "
        "Pass it as the env returns it: the policy does its own scaling."
    )


def input_spaces(policy: Policy) -> tuple[SpaceTree, Box]:
    """The spaces of the observation and of the carry that an exported policy takes."""
    return policy._actor.acting_space, Box((policy._actor.carry_size,))


def action_space(policy: Policy) -> tuple[SpaceTree, Any]:
    """The space of a policy's actions, and the lowest and highest values of any Box in it."""
    return policy._actor.spec.action, policy._bounds


def nudged(policy: Policy, share: float, random: np.random.Generator) -> Policy:
    """The policy with each weight changed at random, by about that share of itself.

    Its bounds move by the rounding error of a tanh that is mapped onto them.
    """
    other, flat = copy.copy(policy), np.asarray(policy._weights.flat)
    factors = np.float32(1 + share * random.normal(size=flat.shape))
    other._weights = policy._weights._replace(flat=jnp.asarray(flat * factors))
    if policy._bounds is not None:
        low, high = policy._bounds
        shift = 1e-6 * jnp.where(high - low < UNBOUNDED, high - low, 0)
        other._bounds = low + shift, high + shift
    return other


def exported(policy: Policy, batch: int | None = None) -> bytes:
    """Serialise the greedy policy and its weights with `jax.export`.

    It takes batches of the size `batch`, or of any size if that is None.
    """
    rows = batch or jax.export.symbolic_shape("batch")[0]
    obs, carry = jax.tree.map(
        lambda space: jax.ShapeDtypeStruct((rows, *space.shape), space.dtype), input_spaces(policy)
    )
    act = jax.jit(jax.vmap(lambda obs, carry: policy(obs, carry)))
    limit = jax.config.jax_traceback_in_locations_limit  # type: ignore[attr-defined]
    jax.config.update(
        "jax_traceback_in_locations_limit", 0
    )  # or the file holds this machine's paths
    try:
        program = jax.export.export(act, platforms=("cpu", "cuda", "rocm", "tpu"))(obs, carry)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    return bytes(program.serialize())
