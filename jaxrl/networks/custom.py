"""The user's own torso and recurrent cell, as parts of the network.

Axes: `L` sequence length, `B` sequences, `I` inputs, `C` the carry's size.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel.cpu import convolution
from jaxrl.core.control import select
from jaxrl.core.types import LOSSES
from jaxrl.errors import ConfigError
from jaxrl.networks.state import DROPOUT, Kept
from jaxrl.networks.torsos import flatten


@dataclasses.dataclass(frozen=True, eq=False)
class CustomModules:
    """Unbound linen modules. They are held here so that Flax does not take them for submodules."""

    torso: nn.Module | None = None
    cell: nn.Module | None = None
    carry_size: int = 0  # of one tower's cell
    sees_action: bool = False  # the torso takes the network's further inputs

    def torso_in(self, parent: nn.Module) -> nn.Module:
        """A copy of the torso as a submodule of `parent`, with weights of its own."""
        assert self.torso is not None
        return self.torso.clone(parent=parent, name="torso", _deep_clone=True)


def offered(module: Any, **values: Any) -> dict[str, Any]:
    """Return those of the `values` that a module's `__call__` has an argument for.

    `train` is offered under each of the names that Flax code usually gives it.
    """
    if "train" in values:
        values |= dict.fromkeys(("training", "is_train", "is_training"), values["train"])
        values |= dict.fromkeys(("deterministic", "use_running_average"), not values["train"])
    named = inspect.signature(type(module).__call__).parameters
    return {name: value for name, value in values.items() if name in named}


def with_fast_convolutions(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax interceptor that has each `nn.Conv` use jaxrl's convolution, unless it has its own."""
    layer = context.module
    if isinstance(layer, nn.Conv) and layer.conv_general_dilated is None:
        object.__setattr__(layer, "conv_general_dilated", convolution)  # the layer is a bound copy
    return method(*args, **kwargs)


def name_of_module(module: nn.Module) -> str:
    """The name of the user's class, also if it is an NNX one inside a linen wrapper."""
    return getattr(module, "nnx_name", type(module).__name__)


def _refuse_state(variables: Any, cell: nn.Module) -> None:
    if others := Kept.of(variables).collections:
        raise ConfigError.at(
            "network.core",
            f"{name_of_module(cell)} keeps {others[0]}, which one step of a few sequences cannot "
            "estimate. Use LayerNorm in the cell, or move its BatchNorm into network.torso.",
        )


class CustomCore(nn.Module):
    """Runs a Flax recurrent cell over sequences, and resets it where an episode starts.

    The rest of jaxrl holds a carry as one float32 vector, in which zeros stand for a fresh start.
    So the vector is the cell's carry, flattened, and then a 1 that says that a step has been taken.
    """

    modules: CustomModules

    @nn.compact
    def __call__(
        self, x: Array, first: Array, carry: Array, train: bool = False
    ) -> tuple[Array, Array]:
        """Run the cell over `x` of `[L, B, I]`, from `carry` of `[B, C]`; afresh if that is empty.

        Returns each step's output `[L, B, H]` and the carry after each step `[L, B, C]`.
        """
        cell = self.modules.cell
        assert cell is not None
        variables = {"params": self.variable("params", "cell", self.first_params, x[0]).value}
        initial = jax.tree.map(
            lambda part: jnp.broadcast_to(part, (x.shape[1], *part.shape[1:])),
            cell.apply(variables, x[0], method=_initial_carry),
        )

        def step(before: Array, inputs: tuple[Any, ...]) -> tuple[Array, Any]:
            state = select(inputs[1] | (before[:, -1] == 0), initial, _unpacked(before, initial))
            result, sown = cell.apply(
                variables,
                state,
                inputs[0],
                mutable=LOSSES,
                rngs=inputs[2],
                **offered(cell, train=train),
            )
            _check_result(cell, result, state)
            after = _packed(result[0])
            return after, (flatten(result[1]), after, jax.tree.leaves(sown))

        start = carry if carry.size else jnp.zeros_like(_packed(initial))
        inputs = (
            x,
            first,
            {DROPOUT: jax.random.split(self.make_rng(DROPOUT), len(x))} if train else {},
        )
        if len(x) == 1:
            steps = jax.tree.map(
                lambda y: y[None], step(start, jax.tree.map(lambda y: y[0], inputs))[1]
            )
        else:
            steps = lax.scan(step, start, inputs)[1]
        outputs, carries, losses = steps
        for loss in losses:  # in the shape that a torso's would have, which sees L * B samples
            by_sample = loss.shape[:2] == first.shape
            self.sow(
                LOSSES, "cell", loss.reshape(-1, *loss.shape[2:]) if by_sample else loss.mean(0)
            )
        return outputs, carries

    @nn.nowrap
    def first_params(self, x: Array) -> Any:
        def first_step(cell: nn.Module) -> Any:
            return cell(_initial_carry(cell, x), x[:1], **offered(cell, train=False))

        cell = self.modules.cell
        assert cell is not None
        variables = cell.init(self.make_rng("params"), method=first_step)
        _refuse_state(variables, cell)
        return variables.get("params", {})


def _initial_carry(cell: Any, x: Array) -> Any:
    """Make one sequence's first carry from a fixed key, so that acting and training agree."""
    carry = jax.tree.map(jnp.asarray, cell.initialize_carry(jax.random.key(0), (1, x.shape[-1])))
    parts = jax.tree.leaves(carry)
    if not parts or any(
        p.shape[:1] != (1,) or not jnp.isdtype(p.dtype, "real floating") for p in parts
    ):
        raise ConfigError.at(
            "network.core",
            f"{name_of_module(cell)}.initialize_carry returned {_shown(carry)} for "
            f"inputs of shape (1, {x.shape[-1]}). Return float arrays with the batch as their "
            "first axis.",
        )
    return carry


def _check_result(cell: nn.Module, result: Any, carry: Any) -> None:
    name, batch = name_of_module(cell), len(jax.tree.leaves(carry)[0])
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ConfigError.at(
            "network.core", f"{name} returned {_shown(result)}. Return the pair (carry, output)."
        )
    if jax.tree.map(jnp.shape, result[0]) != jax.tree.map(jnp.shape, carry):
        raise ConfigError.at(
            "network.core",
            f"{name} was given the carry {_shown(carry)} and returned "
            f"{_shown(result[0])}. Return (carry, output), with the carry in the form that "
            "initialize_carry gives.",
        )
    if {jnp.shape(part)[:1] for part in jax.tree.leaves(result[1])} != {(batch,)}:
        raise ConfigError.at(
            "network.core",
            f"{name} returned the output {_shown(result[1])} for a batch of {batch}. "
            "Keep the batch as the first axis.",
        )


def _shown(tree: Any) -> str:
    return str(jax.tree.map(lambda x: str(jax.typeof(x)), tree)).replace("'", "")


def _packed(carry: Any) -> Array:
    return jnp.pad(flatten(carry).astype(jnp.float32), ((0, 0), (0, 1)), constant_values=1)


def _unpacked(vector: Array, like: Any) -> Any:
    parts, tree = jax.tree.flatten(like)
    pieces = jnp.split(vector, list(itertools.accumulate(p.size // len(p) for p in parts)), -1)
    pairs = zip(pieces[:-1], parts, strict=True)
    return jax.tree.unflatten(tree, [piece.reshape(p.shape).astype(p.dtype) for piece, p in pairs])
