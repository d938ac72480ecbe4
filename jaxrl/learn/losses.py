"""An update's whole loss: the agent's own, the extra loss, imitation, and what modules sow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Minibatch, Outputs, Settings, Weights
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.learn.agent import Terms
from jaxrl.learn.batch import CallScope, Networks, Observations, Sample
from jaxrl.learn.imitation import (
    ADVICE,
    CLONING_WEIGHT,
    OWN_WEIGHT,
    TEACHER_WEIGHT,
    Imitation,
    Shown,
    imitation_loss,
)


def function_name(function: Any) -> str:
    """How a message names a user's function."""
    function = getattr(function, "func", function)
    if owner := getattr(function, "__self__", None):
        return f"{type(owner).__name__}.{function.__name__}"
    return getattr(function, "__name__", type(function).__name__)


def checked(result: Any, shape: tuple[int, ...], culprit: str) -> tuple[Array, Terms]:
    """A loss function's result, with a float32 of that shape for the loss and for each term."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ConfigError(
            f"{culprit} must return the loss and a dict of values to log, like "
            f'(loss, {{"name": value}}) or (loss, {{}}); got {_described(result)}.'
        )

    def fitted(value: Any, what: str, shapes: tuple[tuple[int, ...], ...]) -> Array:
        if not isinstance(value, int | float) and not hasattr(value, "dtype"):
            raise ConfigError(f"{culprit} returned {_described(value)} as {what}. Return an array.")
        if jnp.shape(value) not in shapes:
            advice = (
                f"Return one for each sample, {shape} here; jaxrl takes the mean. A head is "
                "[..., K], so index it with [..., 0]"
                if shape
                else "It is given one sample, so return one number"
            )
            raise ConfigError(f"{culprit} returned {what} of shape {jnp.shape(value)}. {advice}.")
        value = jnp.asarray(value, jnp.float32)
        return jnp.broadcast_to(value, shape) if shape else value.reshape(())

    one = () if shape else ((1,),)
    terms = {str(k): fitted(x, repr(k), (shape, (), *one)) for k, x in result[1].items()}
    return fitted(result[0], "a loss", (shape, *one)), terms


def _described(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_described, value))})"
    return f"an array {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def _merged(terms: Terms, more: Terms, culprit: str) -> Terms:
    if twice := terms.keys() & more.keys():
        raise ConfigError(f"{culprit} logs {min(twice)}, which is logged already. Rename it.")
    return terms | more


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """The loss of each sample, and the terms to log, for one update."""

    actor: Actor
    trained: tuple[str, ...]  # the networks that the update trains
    function: Callable[..., Any] | None  # an `Update`'s own; None for the agent's `loss`
    extra: Callable[..., Any] | None  # `agent.extra_loss`, in the one update that takes it
    prefix: str = ""  # of its term for sown losses
    imitation: Imitation | None = None

    def __call__(
        self,
        params: dict[str, Any],
        weights: Weights,
        batch: Minibatch,
        samples: dict[str, Any],
        scope: CallScope,
        settings: Settings,
        shown: Shown | None = None,
    ) -> tuple[Array, Terms, dict[str, Any]]:
        """Compute the loss on a minibatch `[L, B]`, with `params` for those in `weights`.

        `shown` holds a minibatch of demonstrations, if the run clones them. Also returns the
        parameters, with the running statistics that the minibatch has moved.
        """
        actor, imitation, samples = self.actor, self.imitation, dict(samples)
        obs, shape = Observations._of(actor, batch.obs, batch.first), batch.valid.shape
        scope, advice = (
            scope._replace(valid=batch.valid, trained=self.trained),
            samples.pop(ADVICE, None),
        )
        networks = Networks(actor, weights, batch.carry, params, scope)
        if imitation and advice:
            networks._held = functools.partial(imitation.hold, advice=advice)

        @functools.cache
        def outputs() -> Outputs:
            # An update's own function calls the networks itself, and what they sow counts once.
            own = (
                Networks(actor, weights, batch.carry, params, scope) if self.function else networks
            )
            return own._outputs(actor.acting, obs)

        if self.function is None:
            loss, terms = self.on_outputs(networks._held(outputs()), samples, settings)
        else:
            result = self.function(networks, obs, Sample(samples), scope.key, settings)
            loss, terms = checked(result, shape, f"agent.name: {function_name(self.function)}")
            if self.extra is not None:
                loss, terms = self._with_extra(loss, terms, outputs(), samples, settings)
        if imitation and advice:
            loss, terms = imitation.own_part((loss, terms), advice, batch.valid)
        if imitation and imitation.taught:
            error = imitation_loss(actor, outputs(), batch.obs, advice.action, settings)
            loss = settings[OWN_WEIGHT] * loss + settings[TEACHER_WEIGHT] * error
            terms = terms | {"imitation_loss": error}
        if imitation and imitation.clones and shown:
            whole = params if actor.is_plural else params[actor.acting]
            error = jnp.broadcast_to(shown.cloning_loss(actor, whole, weights, settings), shape)
            loss, terms = loss + settings[CLONING_WEIGHT] * error, terms | {"cloning_loss": error}
        sown = [
            x.reshape(*shape, -1).mean(-1)
            if lead == shape and x.shape[:1] == (loss.size,)
            else x.mean()
            for name, lead, x in networks._sown
            if name in self.trained
        ]
        if sown:
            total = jnp.broadcast_to(jnp.float32(sum(sown)), shape)
            more = {f"{self.prefix}sown_loss": total}
            loss, terms = loss + total, _merged(terms, more, "network: a module")
        return loss, terms, networks._params

    def on_outputs(
        self, outputs: Outputs, samples: dict[str, Any], settings: Settings
    ) -> tuple[Array, Terms]:
        """The agent's `loss` and the extra one, for any leading axes or none. Kernels call this."""
        agent, shape = self.actor.agent, next(iter(outputs.values())).shape[:-1]
        result = agent.loss(outputs, Sample(samples), settings)
        loss, terms = checked(result, shape, f"agent.name: {function_name(agent.loss)}")
        if self.extra is None:
            return loss, terms
        return self._with_extra(loss, terms, outputs, samples, settings)

    def _with_extra(
        self,
        loss: Array,
        terms: Terms,
        outputs: Outputs,
        samples: dict[str, Any],
        settings: Settings,
    ) -> tuple[Array, Terms]:
        """The extra loss sees one sample at a time, so a mean in it cannot take in padding."""
        extra, culprit = self.extra, f"agent.extra_loss: {function_name(self.extra)}"
        assert extra is not None

        def one(outputs: Outputs, sample: dict[str, Any]) -> tuple[Array, Terms]:
            return checked(extra(outputs, Sample(sample), settings), (), culprit)

        for _ in loss.shape:
            one = jax.vmap(one)
        more, values = one(outputs, samples)
        logged = _merged({"extra_loss": more}, dict(sorted(values.items())), culprit)
        return loss + more, _merged(terms, logged, culprit)
