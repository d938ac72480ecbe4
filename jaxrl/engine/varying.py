"""Running inside the user's `shard_map`, which by default checks how values vary over devices.

That check refuses a loop that starts from a constant, and most gymnax envs. So the arguments are
relabelled as the same on all devices, and the results as varying again. No data moves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec as Spec

Cast = Callable[[Array], Array]


def unchecked(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which must not communicate between devices."""
    axes = frozenset().union(*map(_axes, jax.tree.leaves(args)))
    if not axes:
        return function(*args)

    def varying(x: Array) -> Array:
        return lax.pcast(x, tuple(sorted(axes - _axes(x))), to="varying")

    alike = jax.shard_map(_afresh, in_specs=Spec(), out_specs=Spec(), check_vma=False)
    args = jax.tree.map(lambda x: _relabel(alike, varying, varying(x)), args)
    return jax.tree.map(lambda x: _relabel(varying, alike, x), function(*args))


def _afresh(x: Array) -> Array:
    """`x`, from an operation that works out its result's label. A copy would keep the old one."""
    return lax.select(True, x, x)


def _axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _relabel(cast: Cast, undo: Cast, x: Array) -> Array:
    """`cast(x)`. JAX would believe the new label, and sum the cotangent over the devices."""
    return cast(x)


_relabel.defvjp(
    lambda cast, undo, x: (cast(x), None),
    lambda cast, undo, _, x: (None if x.dtype == jax.dtypes.float0 else undo(x),),
)
