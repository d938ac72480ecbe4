"""Policies that are not being trained: teachers, baselines and opponents."""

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

from jaxrl.core import games
from jaxrl.core.actions import env_action, flattened_action, plain_space
from jaxrl.core.distributions import Categorical
from jaxrl.core.spaces import (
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
from jaxrl.learn.teams.lineup import Lineup, joint_action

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
        mask = games.mask_of(self.spec, obs, jnp)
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

    def actions(self, obs: Any, wanted: Array) -> Array:
        """Return the action `[..., A]` for each observation that is `wanted`, and else zeros."""
        flat = flat_action(self.spec.action)

        def on_host(obs: Any, wanted: Any) -> np.ndarray:
            obs = jax.tree.map(np.asarray, obs)
            actions = np.zeros((*np.shape(wanted), flat.size), flat.dtype)
            for index in map(tuple, np.argwhere(wanted)):
                actions[index] = self.action(jax.tree.map(lambda x, i=index: x[i], obs), np)
            return actions

        if not self.traced:
            shape = jax.ShapeDtypeStruct((*wanted.shape, flat.size), flat.dtype)
            return jax.pure_callback(on_host, shape, obs, wanted, vmap_method="broadcast_all")
        act: Any = functools.partial(self.action, xp=jnp)
        for _ in wanted.shape:
            act = jax.vmap(act)
        return jnp.where(wanted[..., None], act(obs), 0)

    def bind(self, weights: None) -> Forward:
        return lambda obs, first, carry: ({ACTION: self.actions(obs, jnp.ones_like(first))}, carry)


@dataclasses.dataclass(frozen=True, eq=False)
class Rules(Controller):
    """In a game, the user's function from one player's observation to its action."""

    rules: tuple[Rule, ...]  # for each player

    @property
    def calls_python(self) -> bool:
        return any(rule.calls_python for rule in self.rules)

    def bind(self, weights: None) -> Forward:
        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            seats, acting = games.seats(self.spec), games.is_acting(obs)
            actions = [
                rule.actions(obs[games.PLAYERS][seat.name], acting[..., seat.number])
                for seat, rule in zip(seats, self.rules, strict=True)
            ]
            return {ACTION: joint_action(seats, actions)}, carry

        return forward


class PolicyNumbers(NamedTuple):
    """The numbers of one saved policy."""

    weights: Weights
    settings: dict[str, Any]
    bounds: Any  # of its Box actions


@dataclasses.dataclass(frozen=True, eq=False)
class Trained(Controller):
    """The greedy policy of another run. It is given only the inputs that it knows."""

    actor: Actor | Lineup

    @property
    def carry_size(self) -> int:
        return self.actor.carry_size

    def _known(self, obs: Any) -> Any:
        if isinstance(self.actor, Lineup):  # a global state that only its critics read may be gone
            blank = self.actor.spec.zeros(*obs[games.STATUS].shape[:-1])
            return {name: obs.get(name, x) for name, x in blank.items()}
        return conform(
            self.actor.acting_space, obs, lambda own, x: x[..., : own.shape[-1]] if own.shape else x
        )

    def _action(self, outputs: Any, obs: Any, noise: Any, settings: Any, bounds: Any) -> Array:
        chosen = self.actor.choose(outputs, obs, noise, settings)
        return flattened_action(
            self.spec.action, env_action(self.actor.spec.action, chosen, bounds), jnp
        )

    def bind(self, weights: PolicyNumbers) -> Forward:
        network = self.actor.bind(weights.weights)

        def forward(obs: Any, first: Array, carry: Array) -> tuple[Outputs, Array]:
            obs = self._known(obs)
            outputs, after = network(self.actor.completed(obs), first, carry)
            return self._outputs(outputs, obs, first.shape, weights), after

        return forward

    def _outputs(self, outputs: Any, obs: Any, lead: tuple[int, ...], own: PolicyNumbers) -> Any:
        return {ACTION: self._action(outputs, obs, None, own.settings, own.bounds)}


@dataclasses.dataclass(frozen=True, eq=False)
class Sampled(Trained):
    """The policy of another run, which draws its actions as it did in training."""

    def _outputs(self, outputs: Any, obs: Any, lead: tuple[int, ...], own: PolicyNumbers) -> Any:
        return outputs, jax.tree.map(lambda x: jnp.broadcast_to(x, lead + x.shape), own[1:])

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.actor.noise(key, shape)

    def choose(self, outputs: Any, obs: Any, noise: Array | None, settings: Settings) -> Array:
        assert noise is not None
        act: Any = self._action
        for _ in noise.shape[:-1]:
            act = jax.vmap(act)
        return act(outputs[0], self._known(obs), noise, *outputs[1])
