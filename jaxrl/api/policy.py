"""One member's trained policy."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents.actor import NetworkActor
from jaxrl.core.spaces import Discrete, Space, cast_action, conform, env_action, misfit
from jaxrl.core.types import Outputs, Settings, Weights
from jaxrl.errors import ConfigError


class Policy:
    """Takes raw observations, one or a batch, and gives actions as the env takes them."""

    def __init__(self, actor: NetworkActor, weights: Weights, settings: Any, bounds: Any) -> None:
        self._actor, self._bounds = actor, bounds
        self._weights = jax.tree.map(jnp.asarray, weights)
        self._settings: Settings = settings

    @property
    def params(self) -> Any:
        """The network's Flax parameters."""
        return self._actor.params(self._weights.flat)

    def __call__(
        self, obs: Any, carry: Array | None = None, key: Array | None = None
    ) -> tuple[Any, Array]:
        """The action and the next carry. Pass no carry at an episode's start.

        The action is the greedy one, or with a `key` one drawn as in training.
        """
        action, carry = self._act(self._weights, *self._inputs(obs, carry), key)
        if isinstance(action, jax.core.Tracer):
            return action, carry
        # As NumPy, since an env may use its action as a key or an index, or write to it.
        dtype = np.dtype(self._actor.spec.action_dtype or action.dtype)
        return np.array(cast_action(np.asarray(action), dtype))[()], carry

    def value(self, obs: Any, carry: Array | None = None) -> Array:
        """V, or max Q, in the env's reward units."""
        return self._value(self._weights, *self._inputs(obs, carry))

    def _inputs(self, obs: Any, carry: Array | None) -> tuple[Any, Array]:
        space = self._actor.spec.observation
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(obs))
        expected = str(jax.tree.map(str, space)).replace("'", "")
        try:
            obs = conform(space, obs, lambda _, leaf: (jnp if traced else np).asarray(leaf))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The policy takes observations like {expected}; this one failed with {error!r}."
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

    def _forward(self, weights: Weights, obs: Any, carry: Array) -> tuple[Outputs, Array]:
        return self._actor.bind(weights)(obs, jnp.zeros(carry.shape[:-1], bool), carry)

    @functools.cached_property
    def _act(self) -> Any:
        def act(weights: Weights, obs: Any, carry: Array, key: Array | None) -> tuple[Array, Array]:
            outputs, after = self._forward(weights, obs, carry)
            noise = None if key is None else self._actor.noise(key, carry.shape[:-1])
            action = self._actor.choose(outputs, obs, noise, self._settings)
            spec = self._actor.spec
            action = env_action(spec.action, action, self._bounds)
            if isinstance(spec.action, Discrete) and spec.action_dtype:
                action = action.astype(jax.dtypes.canonicalize_dtype(spec.action_dtype))
            return action, after

        return jax.jit(act)

    @functools.cached_property
    def _value(self) -> Any:
        def value(weights: Weights, obs: Any, carry: Array) -> Array:
            return self._actor.value(
                self._forward(weights, obs, carry)[0], obs
            ) * self._actor.reward_unit(weights)

        return jax.jit(value)


def _checked(space: Space, given: np.ndarray) -> np.ndarray:
    """`given` in the dtype of `space`, unless the network would misread it in silence."""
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


def exported(policy: Policy) -> bytes:
    """The greedy policy for batches of any size, with its weights inside, through `jax.export`."""
    (batch,), actor = jax.export.symbolic_shape("batch"), policy._actor
    obs = jax.tree.map(
        lambda space: jax.ShapeDtypeStruct((batch, *space.shape), space.dtype),
        actor.spec.observation,
    )
    carry = jax.ShapeDtypeStruct((batch, actor.carry_size), jnp.float32)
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
