"""What an agent's targets and losses are given: experience, and networks to call on it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.values import suggestion
from jaxrl.core import returns
from jaxrl.core.control import select
from jaxrl.core.reductions import Shards
from jaxrl.core.types import LOSSES, Outputs, Rollout, Weights
from jaxrl.learn.actor import Actor, on_single_steps
from jaxrl.learn.epochs.values import Valuation

_DROPOUT_KEYS = 2**30  # folded into an agent's key from here up, clear of its own draws


class Predecessors(NamedTuple):
    """The steps that lead up to some successors, which a core must see first."""

    obs: Any
    first: Array
    pick: Callable[[Array], Array]  # from a value for each step to one for each successor


@dataclasses.dataclass(frozen=True)
class Observations:
    """Observations to call a network on. They know their place in their episodes, for a core.

    Attributes:
        raw: As the env gave them, `[L, B, ...]`.
        mask: The allowed choices `[L, B, sum(sizes)]`, or None if the env has no action mask.
    """

    raw: Any
    mask: Array | None
    _first: Array
    _predecessors: Predecessors | None = None

    @classmethod
    def _of(cls, actor: Actor, obs: Any, first: Array) -> Observations:
        return cls(obs, actor.mask(obs), first)

    @classmethod
    def _after(
        cls, actor: Actor, obs: Any, shape: tuple[int, ...], steps: Predecessors
    ) -> Observations:
        # A final observation keeps its old episode's carry.
        return cls(obs, actor.mask(obs), jnp.zeros(shape, bool), steps)


class RolloutContext(NamedTuple):
    """What the methods that need a whole rollout read."""

    rollout: Rollout
    valuation: Valuation
    obs: Observations  # like the next, as the batch was made: an agent may replace a batch's own
    next_obs: Observations


@dataclasses.dataclass(frozen=True)
class Batch:
    """Experience with time as the first axis: a rollout `[T, N]`, or a draw from replay `[L, B]`.

    `reward + discount * V(next_obs)` is the bootstrapped target, also at a time limit. A copy from
    `dataclasses.replace` works like the original, with its new fields.

    Attributes:
        obs: The observations.
        action: `[L, B, A]`, as the agent's `act` returned it.
        reward: `[L, B]`, scaled as the config says. With `n_step`, the discounted sum.
        discount: `[L, B]`: gamma (with `n_step`, its power), or 0 after a termination.
        next_obs: The true successors, never the start of the next episode.
        done: `[L, B]`: whether the episode ended at this step, for either reason.
        valid: `[L, B]`: false for padding, which jaxrl leaves out of every loss.
    """

    obs: Observations
    action: Array
    reward: Array
    discount: Array
    next_obs: Observations
    done: Array
    valid: Array
    _shards: Shards
    _context: RolloutContext | None = None

    def lambda_returns(self, next_value: Array, lambda_: Array | float) -> Array:
        """A rollout's TD(lambda) returns `[T, N]`. Less the values, they are GAE's advantages.

        They are made of the batch's `reward`, `discount`, `done` and `valid`. The trace is cut
        where an episode or the rollout ends. Only a discount of 0 stops the bootstrap.

        Args:
            next_value: The value of each step's successor, `[T, N]`.
            lambda_: From 0, for one-step targets, to 1, for whole returns.
        """
        recurrence = self._whole("Batch.lambda_returns").valuation.recurrence
        discount = jnp.broadcast_to(self.discount, self.valid.shape)
        return returns.lambda_returns(
            self.reward, next_value, discount, self.done, self.valid, lambda_, recurrence
        )

    def mean(self, values: Array) -> Array:
        """The mean over the valid steps, on all env shards.

        Args:
            values: `[L, B]`.
        """
        return self._shards.moments(values, self.valid)[1]

    def variance(self, values: Array) -> Array:
        """The variance over the valid steps, on all env shards.

        Args:
            values: `[L, B]`.
        """
        return self._shards.moments(values, self.valid)[2]

    def _whole(self, user: str) -> RolloutContext:
        if self._context is None:
            raise TypeError(f"{user} takes a whole rollout, in an EpochAgent's targets.")
        return self._context


class CallScope(NamedTuple):
    """The batch on which networks are called, and what the call is part of."""

    key: Any = None
    valid: Any = None  # [L, B]
    shards: Shards = Shards()
    state: dict[str, Array] | None = None  # the agent's own
    trained: tuple[str, ...] = ()  # the networks whose loss is being computed


class _StateInLoss(dict[str, Array]):
    def __setitem__(self, name: str, value: Array) -> None:
        raise TypeError(f"A loss can only read networks.state. Change {name!r} in targets.")


class Networks:
    """An agent's networks with their weights.

    `networks(obs)` calls the acting network, and `networks["critic"](obs, action)` calls any
    network by its name, with the same arguments.

    Attributes:
        state: The arrays that the agent's `first_state` named. Assign to an entry in `targets`, and
            jaxrl keeps the new value. A loss can read them.
    """

    def __init__(
        self,
        actor: Actor,
        weights: Weights,
        carry: Array,
        params: Any = None,
        scope: CallScope | None = None,
    ) -> None:
        self._actor, self._weights, self._carry, self._scope = (
            actor,
            weights,
            carry,
            scope or CallScope(),
        )
        self._params = dict(
            actor.by_network(actor.params(weights.flat)) if params is None else params
        )
        self._sown: list[tuple[str, tuple[int, ...], Array]] = []  # network, leading axes, loss
        self._held: Callable[[Outputs], Outputs] = lambda outputs: outputs  # see `Imitation.hold`
        self._calls = itertools.count()
        self.state = (_StateInLoss if self._scope.trained else dict)(self._scope.state or {})

    def __call__(
        self,
        obs: Any,
        *inputs: Array,
        train: bool | None = None,
        beside: tuple[Any, ...] | None = None,
    ) -> Outputs:
        """Call the acting network, which returns a dict with each head as `[L, B, K]`.

        Args:
            obs: An `Observations`. Raw observations with any leading axes also do, and a
                recurrent core then takes each as the start of an episode.
            *inputs: The further inputs of a network that has some, each `[L, B, ...]`.
            train: Whether BatchNorm uses the batch's statistics and dropout is on. By default that
                is so in the loss of an update that trains this network, and only there do the
                running statistics move.
            beside: With `train`, other observations and their inputs, as `(obs, *inputs)` of the
                same shapes. They share the batch's statistics, and give no outputs.
        """
        return self._call(self._actor.acting, obs, *inputs, train=train, beside=beside)

    def __getitem__(self, name: str) -> Callable[..., Outputs]:
        if name not in self._params:
            known = suggestion(name, self._params) or f" It has {', '.join(self._params)}."
            raise LookupError(f"The agent has no network {name!r}.{known}")
        return functools.partial(self._call, name)

    def values(self, batch: Batch) -> tuple[Outputs, Array, Array]:
        """The acting network's outputs on a rollout, and its values of each step and successor.

        The values are the agent's `value`, `[T, N]`. This takes one pass over the rollout where
        calls on `batch.obs` and `batch.next_obs` would take two. Unless you have replaced one of
        those, the value of a successor means nothing after a termination.

        Args:
            batch: The rollout that an `EpochAgent`'s `targets` is given.
        """
        context = batch._whole("Networks.values")
        if batch.obs is context.obs and batch.next_obs is context.next_obs:
            return context.valuation.values(self._actor, self._weights, context.rollout)
        outputs, value = self(batch.obs), self._actor.agent.value
        next_value = value(self(batch.next_obs), batch.next_obs.mask)
        return outputs, value(outputs, batch.obs.mask), next_value

    def _call(self, name: str, obs: Any, *inputs: Array, **how: Any) -> Outputs:
        return self._held(self._outputs(name, obs, *inputs, **how))

    def _outputs(
        self, name: str, obs: Any, *inputs: Array, train: bool | None = None, beside: Any = None
    ) -> Outputs:
        actor, scope, size = self._actor, self._scope, self._actor.models[name].carry_size
        known = isinstance(obs, Observations)
        first = obs._first if known else jnp.ones(self._leading_axes(obs), bool)
        training = None
        if actor.models[name].has_modes and (name in scope.trained if train is None else train):
            if beside is not None:
                other = actor.features(self._weights, getattr(beside[0], "raw", beside[0]))
                beside = other, self._joined(name, first.shape, tuple(beside[1:]))
            fits = scope.valid is not None and scope.valid.shape == first.shape[-2:]
            training = jnp.broadcast_to(scope.valid if fits else True, first.shape), beside
        given = obs.raw if known else obs, self._joined(name, first.shape, inputs), training
        apply, carry = functools.partial(self._apply, name), jnp.zeros((*first.shape, size))
        if known:
            before, start = obs._predecessors, actor.carry_of(name, self._carry)
            if before is None:
                return apply(first, start, *given)[0]
            if size:
                carry = before.pick(apply(before.first, start, before.obs, None, None)[1])
        return on_single_steps(apply, first, carry, *given)[0]

    def _apply(
        self, name: str, first: Array, carry: Array, obs: Any, inputs: Array | None, batch: Any
    ) -> tuple[Outputs, Array]:
        """`batch` is None, or for training the valid samples and those that are `beside` them."""
        model, params, scope = self._actor.models[name], self._params[name], self._scope
        arguments = self._actor.features(self._weights, obs), first, carry, inputs
        if batch is None:
            result, sown = model.apply(model.kept.variables(params), *arguments, mutable=LOSSES)
        else:
            key = jax.random.fold_in(scope.key, _DROPOUT_KEYS + next(self._calls))
            result, sown, after = model.trained_on(
                params, key, batch[0], scope.shards, batch[1], *arguments
            )
            self._params[name] = after if name in scope.trained else params
        self._sown += [(name, first.shape, loss) for loss in jax.tree.leaves(sown)]
        return result

    def _leading_axes(self, obs: Any) -> tuple[int, ...]:
        space, part = jax.tree.leaves(self._actor.spec.observation)[0], jax.tree.leaves(obs)[0]
        return part.shape[: part.ndim - len(space.shape)]

    def _joined(self, name: str, lead: tuple[int, ...], inputs: tuple[Array, ...]) -> Array | None:
        wanted, shapes = self._actor.models[name].inputs, [jnp.shape(x) for x in inputs]
        parts = [jnp.reshape(x, (*lead, -1)) for x in inputs if jnp.shape(x)[: len(lead)] == lead]
        if len(parts) < len(inputs) or sum(part.shape[-1] for part in parts) != wanted:
            raise TypeError(
                f"The network {name!r} has inputs={wanted}, so after the observations it takes "
                f"{f'arrays that join to the shape {(*lead, wanted)}' if wanted else 'nothing'}; "
                f"got {', '.join(map(str, shapes)) or 'nothing'}."
            )
        return jnp.concatenate(parts, -1, jnp.float32) if parts else None


@jax.tree_util.register_pytree_node_class
class Sample:
    """The entries that an agent's `targets` returned, as `sample.name` or `sample["name"]`."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        entries = vars(self).get("_entries", {})
        if name not in entries:
            raise AttributeError(f"The sample has no entry {name!r}. It has {', '.join(entries)}.")
        return entries[name]

    def __repr__(self) -> str:
        return f"Sample({self._entries})"

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._entries,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> Sample:
        return cls(*children)


def kept_state(networks: Networks, wanted: Array) -> dict[str, Array] | None:
    """Return the agent's state as its `targets` has left it, if that batch is `wanted`."""
    before, shards = networks._scope.state, networks._scope.shards
    shapes = [{k: jnp.shape(x) for k, x in each.items()} for each in (before or {}, networks.state)]
    if shapes[0] != shapes[1]:
        raise TypeError(
            f"networks.state has the shapes {shapes[1]}, and first_state gave {shapes[0]}. Make "
            "the two agree."
        )
    if before is None:
        return None
    after = shards.sum({name: jnp.float32(x) / shards.count for name, x in networks.state.items()})
    return select(wanted, after, before)
