"""Any optax optimiser on weights that are held as one flat vector."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.learn.actor import flatten_params, unflatten_params

# These treat every weight alike and on its own, so they give the same on a vector as on a tree.
_ELEMENTWISE = (
    optax.adabelief,
    optax.adadelta,
    optax.adagrad,
    optax.adam,
    optax.adamax,
    optax.adamaxw,
    optax.adamw,
    optax.amsgrad,
    optax.lion,
    optax.radam,
    optax.rmsprop,
    optax.sgd,
    optax.yogi,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """An optax optimiser that is built anew from each step's learning rate, which is traced."""

    factory: Callable[..., optax.GradientTransformation]  # takes `learning_rate`
    shapes: Any  # of the parameters that it trains

    @property
    def name(self) -> str:
        function = getattr(self.factory, "func", self.factory)
        return getattr(function, "__name__", type(function).__name__)

    @functools.cached_property
    def elementwise(self) -> bool:
        """Whether it runs on the flat vector, which is faster. Others see the Flax parameters."""
        factory, arguments = self.factory, []
        while isinstance(factory, functools.partial):
            arguments += [*factory.args, *factory.keywords.values()]
            factory = factory.func
        plain = all(isinstance(x, int | float | None) for x in arguments)  # so no mask
        return plain and factory in _ELEMENTWISE

    def init(self, flat: Array, learning_rate: Array) -> Any:
        """Make the optimiser's state. If only one link of a chain has any, it is that link's."""
        state = self.factory(learning_rate=learning_rate).init(self._view(flat))
        if type(state) is tuple and len(kept := list(filter(jax.tree.leaves, state))) == 1:
            return kept[0]
        return state

    def step(
        self, flat: Array, state: Any, gradient: Array, learning_rate: Array
    ) -> tuple[Array, Any]:
        """The weights and the state after one step along a gradient."""
        leaves, kept = jax.tree.flatten(state)
        changes, after = self.factory(learning_rate=learning_rate).update(
            self._view(gradient), jax.tree.unflatten(self._structure, leaves), self._view(flat)
        )
        flat = flat + (changes if self.elementwise else flatten_params(changes))
        return flat, jax.tree.unflatten(kept, jax.tree.leaves(after))

    @functools.cached_property
    def _structure(self) -> Any:
        """The structure of the state as optax wants it."""
        size = sum(x.size for x in jax.tree.leaves(self.shapes))

        def init() -> Any:
            return self.factory(learning_rate=jnp.float32(1)).init(self._view(jnp.zeros(size)))

        return jax.tree.structure(jax.eval_shape(init))

    def _view(self, flat: Array) -> Any:
        return flat if self.elementwise else unflatten_params(self.shapes, flat)
