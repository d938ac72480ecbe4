"""Control flow that is written for one member and stays cheap for a population."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.differentiation import is_differentiable
from jaxrl.errors import ConfigError

Tree = TypeVar("Tree")
UNBOUNDED = 2**24  # a loop of this length or more is meant to be ended by `proceed` alone


@jax.custom_batching.custom_vmap
def for_any_member(flag: Array) -> Array:
    """`flag` itself; under vmap, one unbatched answer for all members.

    A loop on a batched predicate would select over its whole carry at every step.
    """
    return flag


@for_any_member.def_vmap
def _reduce(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return for_any_member(flag.any(0) if batched[0] else flag), False


@jax.custom_batching.custom_vmap
def _with_row(rows: Array, row: Array, index: Array) -> Array:
    """`rows` with one replaced. `index` is one number, with an axis for each that precedes its own.

    Under vmap, JAX's own rule makes a scatter of this, which XLA cannot fuse with the row.
    """
    return lax.dynamic_update_index_in_dim(rows, row, index.reshape(()), index.ndim)


@_with_row.def_vmap
def _same_row(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
    pairs = zip(args[:2], batched[:2], strict=True)
    rows, row = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in pairs)
    return _with_row(rows, row, args[2][None]), True


def for_each(function: Callable[..., Any], *args: Any) -> Any:
    """`vmap`, except that a batch of one keeps the plain, faster forms of its operations."""
    if len(jax.tree.leaves(args)[0]) > 1:
        return jax.vmap(function)(*args)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))


def select(flag: Array, new: Tree, old: Tree) -> Tree:
    """`new` where `flag`, whose axes are the leading axes of every leaf."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(jnp.reshape(flag, flag.shape + (1,) * (a.ndim - flag.ndim)), a, b)

    return jax.tree.map(pick, new, old)


def scan(
    body: Callable[[Tree, Any], tuple[Tree, Any]],
    carry: Tree,
    xs: Any,
    length: int,
    proceed: Callable[[Tree, Array], Array] | None = None,
    unroll: int = 1,
) -> tuple[Tree, Any]:
    """`lax.scan` of `body(carry, (index, x))` that ends early once no member wants to `proceed`.

    The body also runs for members that do not, and must leave them as they are. Outputs of steps
    that did not run are zeros. For a derivative, every step runs.
    """
    if proceed is None or (is_differentiable() and length < UNBOUNDED):
        return lax.scan(body, carry, (jnp.arange(length), xs), unroll=unroll)
    if is_differentiable():
        raise ConfigError.at(
            "agent.epochs",
            "a derivative needs a fixed number of epochs. Give this key one number "
            "in the config, set any early stop such as agent.target_kl to null there, and pass "
            "neither among the settings.",
        )
    body = jax.jit(body, inline=True)  # traced once, for the shapes and for the loop

    def inputs(index: Array) -> tuple[Array, Any]:
        return index, jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), xs)

    def more(loop: tuple[Array, Tree, Any]) -> Array:
        return for_any_member((loop[0] < length) & proceed(loop[1], loop[0]))

    def step(loop: tuple[Array, Tree, Any]) -> tuple[Array, Tree, Any]:
        index, carry, ys = loop
        carry, y = body(carry, inputs(index))
        return index + 1, carry, jax.tree.map(lambda rows, row: _with_row(rows, row, index), ys, y)

    shapes = jax.eval_shape(body, carry, inputs(jnp.int32(0)))[1]
    ys = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), shapes)
    return lax.while_loop(more, step, (jnp.int32(0), carry, ys))[1:]
