"""Running a function of one member for many: over devices, and on each vmapped or in turn."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from jaxrl.core.control import for_each
from jaxrl.core.reductions import ENV_AXIS
from jaxrl.engine.state import State

MEMBER_AXIS = "member"
BY_MEMBER = Spec(MEMBER_AXIS)
BY_ENV = Spec(MEMBER_AXIS, ENV_AXIS)
STATE_SPECS: Any = State._make(
    BY_ENV if name in ("envs", "memory") else BY_MEMBER for name in State._fields
)


@dataclasses.dataclass(frozen=True)
class Population:
    """Where members live. Arrays have `padded` rows; the spare ones never train."""

    mesh: Mesh
    each: int  # members on one device
    together: bool  # they are vmapped; otherwise they take turns, chunk by chunk

    @classmethod
    def plan(cls, members: int, devices: Sequence[Any], shards: int, together: bool) -> Population:
        rows = len(devices) // shards
        each = -(-members // rows)
        # Every process must hold a part. A lone one leaves out devices that would get only padding.
        rows = rows if jax.process_count() > 1 else -(-members // each)
        grid = np.array(devices[: rows * shards]).reshape(rows, shards)
        return cls(Mesh(grid, (MEMBER_AXIS, ENV_AXIS)), each, together or each == 1)

    @property
    def padded(self) -> int:
        return self.mesh.shape[MEMBER_AXIS] * self.each

    def shardings(self, specs: Any) -> Any:
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)

    def place(self, tree: Any, specs: Any = BY_MEMBER) -> Any:
        """Pad host arrays with copies of their last member, and put them on the devices."""

        def put(sharding: NamedSharding, array: np.ndarray) -> jax.Array:
            rows = np.minimum(np.arange(self.padded), len(array) - 1)
            shape = (self.padded, *array.shape[1:])
            return jax.make_array_from_callback(
                shape, sharding, functools.partial(_part, array, rows)
            )

        return jax.tree.map(put, jax.tree.broadcast(self.shardings(specs), tree), tree)

    def _sharded(
        self, function: Callable[..., Any], in_specs: Any, out_specs: Any
    ) -> Callable[..., Any]:
        """`shard_map` goes outside the vmap, so that a gate asks only this device's members."""

        def call(*args: Any) -> Any:
            # An empty operand, such as the carry without a core, crashes JAX 0.11's partitioner.
            # The constants that `function` closes over would be operands too, but for the `jit`.
            leaves, tree = jax.tree.flatten(args)
            specs = jax.tree.leaves(jax.tree.broadcast(in_specs, args))

            def local(*parts: Any) -> Any:
                filled = [
                    part
                    if x.size
                    else jnp.zeros(self.shardings(spec).shard_shape(x.shape), x.dtype)
                    for part, x, spec in zip(parts, leaves, specs, strict=True)
                ]
                return jax.jit(function)(*jax.tree.unflatten(tree, filled))

            # Most gymnax envs fail check_vma.
            sharded = jax.shard_map(
                local, mesh=self.mesh, in_specs=tuple(specs), out_specs=out_specs, check_vma=False
            )
            return sharded(*(x if x.size else None for x in leaves))

        return call

    def map(
        self,
        function: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        *,
        vmapped: bool = True,
        **shared: Any,
    ) -> Callable[..., Any]:
        """`function` for every member; one at a time unless `vmapped`. All get `shared` whole."""

        def local(args: tuple[Any, ...], shared: dict[str, Any]) -> Any:
            own = functools.partial(function, **shared)
            if vmapped and self.together:
                return for_each(own, *args)
            return lax.map(lambda member: own(*member), args)

        return lambda *args: self._sharded(local, (in_specs, Spec()), out_specs)(args, shared)

    def update(
        self, function: Callable[..., State], state: State, *args: Any, **shared: Any
    ) -> State:
        """`function(state, *args, **shared)` for every member, in place."""

        def local(state: State, args: tuple[Any, ...], shared: dict[str, Any]) -> State:
            def turn(index: Any, state: State) -> State:
                own = jax.tree.map(
                    lambda x: lax.dynamic_index_in_dim(x, index, 0, False), (state, *args)
                )
                write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
                return jax.tree.map(write, state, function(*own, **shared))

            if self.together:
                return for_each(functools.partial(function, **shared), state, *args)
            return lax.fori_loop(0, self.each, turn, state)

        return self._sharded(local, (STATE_SPECS, BY_MEMBER, Spec()), STATE_SPECS)(
            state, args, shared
        )


def _part(array: np.ndarray, rows: np.ndarray, index: Any) -> np.ndarray:
    return array[(rows[index[0]], *index[1:])]


def fetch(tree: Any, members: int, *index: slice) -> Any:
    """NumPy copies, without the padding, on every process. `index` cuts the following axes."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(lambda x: np.asarray(x)[:members, *index].copy(), tree)
