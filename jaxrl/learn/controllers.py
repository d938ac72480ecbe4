"""Policies that are not being trained: teachers and baselines."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.actions import env_action, flattened_action, plain_space
from jaxrl.core.distributions import Categorical
from jaxrl.core.spaces import (
    ACTION_MASK,
    ActionSpace,
    EnvSpec,
    box_size,
    choice_sizes,
    conform,
    flat_action,
    parts_of,
)
from jaxrl.core.types import Forward, Outputs, Settings, Weights
from jaxrl.learn.actor import Actor

ACTION = "controller's action"  # among the outputs of a step


class Player(Protocol):
    """What can act in an env, as an `Actor` does."""

    @property
    def carry_size(self) -> int: ...

    @property
    def action_space(self) -> ActionSpace:
        """The space of the flat actions that `choose` gives."""

    def bind(self, weights: Any) -> Forward: ...

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array: ...

    def choose(
        self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings
    ) -> Array: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Controller(abc.ABC):
    """A `Player` for the env `spec`, whose outputs are its action in the env's own numbers."""

    spec: EnvSpec

    @property
    def carry_size(self) -> int:
        return 0

    @property
    def action_space(self) -> ActionSpace:
        return plain_space(self.spec.action)

    @property
    def calls_python(self) -> bool:
        """Whether the compiled program calls back into Python for it."""
        return False

    @abc.abstractmethod
    def bind(self, weights: Any) -> Forward:
        """Return it as a function of independent steps, given one member's numbers for it."""

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*shape, 1))

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        return outputs[ACTION]


@dataclasses.dataclass(frozen=True, eq=False)
class Uniform(Controller):
    """Draws any allowed action with equal chance. A Box without bounds gets -1 to 1."""

    @property
    def action_space(self) -> ActionSpace:
        space: Any = plain_space(self.spec.action)
        return dataclasses.replace(space, rescaled=True) if box_size(space) else space

    def bind(self, weights: None) -> Forward:
        return lambda obs, first, carry: ({}, carry)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        size = sum(choice_sizes(self.spec.action)) + box_size(self.spec.action)
        return jax.random.uniform(key, (*shape, size), minval=-1)

    def choose(self, outputs: Outputs, obs: Any, noise: Array | None, settings: Settings) -> Array:
        assert noise is not None
        if not (sizes := choice_sizes(self.spec.action)):
            return noise
        mask = obs[ACTION_MASK] if self.spec.masked else None
        choices = Categorical(sizes).choose({"policy": noise[..., : sum(sizes)]}, mask, None)
        both = jnp.concatenate([choices, noise[..., sum(sizes) :]], -1)
        return both.astype(flat_action(self.spec.action).dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Controller):
    """The user's function from one observation to an action."""

    function: Callable[[Any], Any]
    traced: bool  # if not, it is plain Python, and runs on the host

    @property
    def calls_python(self) -> bool:
        return not self.traced

    def action(self, obs: Any, xp: Any) -> Any:
        """Call the function, and return its action `[A]`. `xp` is NumPy or `jax.numpy`."""
        space = self.spec.action
        action = conform(
            parts_of(space), self.function(obs), lambda s, x: xp.asarray(x).reshape(s.shape)
        )
        return flattened_action(space, action, xp)

    def bind(self, weights: None) -> Forward:
        flat = flat_action(self.spec.action)

        def on_host(obs: Any, first: Any) -> np.ndarray:
            obs = jax.tree.map(np.asarray, obs)
            lead = np.shape(first)
            actions = [
                self.action(jax.tree.map(lambda x, i=i: x[i], obs), np) for i in np.ndindex(lead)
            ]
            return np.reshape(actions, (*lead, flat.size))

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            if not self.traced:
                shape = jax.ShapeDtypeStruct((*first.shape, flat.size), flat.dtype)
                action = jax.pure_callback(on_host, shape, obs, first, vmap_method="broadcast_all")
                return {ACTION: action}, carry
            act: Any = functools.partial(self.action, xp=jnp)
            for _ in first.shape:
                act = jax.vmap(act)
            return {ACTION: act(obs)}, carry

        return forward


class PolicyNumbers(NamedTuple):
    """The numbers of one saved policy."""

    weights: Weights
    settings: dict[str, Any]
    bounds: Any  # of its Box actions


@dataclasses.dataclass(frozen=True, eq=False)
class Trained(Controller):
    """The greedy policy of another run. It is given only the inputs that it knows."""

    actor: Actor

    @property
    def carry_size(self) -> int:
        return self.actor.carry_size

    def bind(self, weights: PolicyNumbers) -> Forward:
        actor, network = self.actor, self.actor.bind(weights.weights)

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            obs = conform(
                actor.acting_space,
                obs,
                lambda space, x: x[..., : space.shape[-1]] if space.shape else x,
            )
            outputs, after = network(actor.completed(obs), first, carry)
            chosen = actor.choose(outputs, obs, None, weights.settings)
            action = env_action(actor.spec.action, chosen, weights.bounds)
            return {ACTION: flattened_action(self.spec.action, action, jnp)}, after

        return forward
