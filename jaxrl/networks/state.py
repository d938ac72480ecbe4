"""Modules that act otherwise in training, as BatchNorm and dropout do.

What a module keeps beside its parameters is stored among them, so it lies in the same flat vector.
Target networks, checkpoints, populations and exports then need no code for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax

from jaxrl.core.reductions import ENV_AXIS, Shards
from jaxrl.core.types import LOSSES
from jaxrl.errors import ConfigError

DROPOUT = "dropout"  # Flax's name for the stream of random keys that it draws from
_PASSING = ("params", LOSSES, "intermediates")  # the collections that are no state
_BATCH: contextvars.ContextVar[tuple[Array, Shards] | None] = contextvars.ContextVar(
    "batch", default=None
)

Path = tuple[str, ...]


class Training(NamedTuple):
    """What a network needs in order to be called as in training."""

    valid: Array  # [L, B] false for padding
    shards: Shards
    # The features and any inputs of further samples `[L, B, ...]`, which only the statistics see.
    beside: tuple[Any, Array | None] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Kept:
    """The collection and the dtype of each array of a network's state, by its path."""

    places: dict[Path, tuple[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, variables: Any) -> Kept:
        state = {name: tree for name, tree in variables.items() if name not in _PASSING}
        arrays = traverse_util.flatten_dict(state).items()
        return cls({path[1:]: (path[0], x.dtype) for path, x in arrays})

    @property
    def collections(self) -> list[str]:
        return sorted({collection for collection, _ in self.places.values()})

    def variables(self, params: Any) -> dict[str, Any]:
        """Return Flax's variables, from parameters that have the state among them."""
        if not self.places:
            return {"params": params}
        found = {}
        for path, x in traverse_util.flatten_dict(params).items():
            collection, dtype = self.places.get(path, ("params", None))
            found[collection, *path] = lax.stop_gradient(x).astype(dtype) if dtype else x
        return traverse_util.unflatten_dict(found)

    def merged(self, params: Any, variables: Any) -> Any:
        """Return `params` with the state that is in `variables`."""
        if not self.places:
            return params
        new = traverse_util.flatten_dict(variables)
        state = {path: jnp.float32(new[own, *path]) for path, (own, _) in self.places.items()}
        return traverse_util.unflatten_dict(traverse_util.flatten_dict(params) | state)


@contextlib.contextmanager
def statistics_over(valid: Array, shards: Shards) -> Iterator[None]:
    """Within this, BatchNorm sees only the `valid` `[B]` samples, and those of all shards."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
            return batch_norm(context.module, method, *args, **kwargs)
        return method(*args, **kwargs)

    token = _BATCH.set((valid, shards))
    try:
        with nn.intercept_methods(intercept):
            yield
    finally:
        _BATCH.reset(token)


def batch_norm(
    layer: Any,
    call: Callable[..., Array],
    x: Array,
    use_running_average: bool | None = None,
    **kwargs: Any,
) -> Array:
    """Make the `call` of a BatchNorm `layer` of linen or NNX, as `statistics_over` has asked."""
    frozen = layer.use_running_average if use_running_average is None else use_running_average
    if frozen or (batch := _BATCH.get()) is None:
        return call(x, use_running_average, **kwargs)
    valid, shards = batch
    if x.shape[:-1] == (1,) and shards.count == 1:
        raise ConfigError.at(
            "network.torso",
            "a BatchNorm would train on batches of one sample, which it turns into zeros. Make "
            "the agent's batches or minibatches larger, or use LayerNorm.",
        )
    if len(x) % len(valid):
        raise ConfigError.at(
            "network.torso",
            f"a BatchNorm got the shape {x.shape} for a batch of {len(valid)}, so jaxrl cannot "
            "tell which rows are padding. Keep the batch as the first axis.",
        )
    mask = jnp.repeat(valid, len(x) // len(valid)).reshape(-1, *[1] * (x.ndim - 1))
    if kwargs.get("mask") is not None:
        mask &= kwargs["mask"]
    rows, gathered = len(x), functools.partial(lax.all_gather, axis_name=ENV_AXIS, tiled=True)
    if shards.count > 1:
        x, mask = gathered(x), gathered(mask)
    mask |= ~mask.any()  # a batch of padding alone changes nothing, but must not give NaN
    y = call(x, use_running_average, **kwargs | {"mask": jnp.broadcast_to(mask, x.shape)})
    return lax.dynamic_slice_in_dim(y, shards.index() * rows, rows)
