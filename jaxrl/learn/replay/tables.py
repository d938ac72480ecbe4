"""Large tables of rows, on the device or, if they do not fit an accelerator, in host memory.

A table on the device is an array. One on the host is a NumPy array, which compiled code reaches by
calling back into Python. It is changed in place, so only the newest state of a run can be used.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(eq=False)
class HostMemory:
    """The tables on the host by name, each `[members, shards, rows, width]`."""

    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def rows_of(self, name: str) -> np.ndarray:
        """A view of one of them that a `HostTable.number` indexes."""
        return self.arrays[name].reshape(-1, *self.arrays[name].shape[2:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostTable:
    """What stands in a state for one shard's table on the host."""

    # [1] Which member's and shard's it is. A write returns it, so that later reads wait for that.
    number: Array
    memory: HostMemory = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})
    form: jax.ShapeDtypeStruct = dataclasses.field(metadata={"static": True})


Table = Array | HostTable


def blank(forms: dict[str, Any], host: HostMemory | None) -> dict[str, Any]:
    """Tables of zeros with these shapes and dtypes. Those on the `host` still need `attach`."""
    if host is None:
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in forms.items()}
    return {
        name: HostTable(jnp.zeros(1, jnp.int32), host, name, jax.ShapeDtypeStruct(x.shape, x.dtype))
        for name, x in forms.items()
    }


def take(table: Table, rows: Array) -> Array:
    """The `rows` of a table, which must exist."""
    if not isinstance(table, HostTable):
        return table.at[rows].get(mode="promise_in_bounds")
    result = jax.ShapeDtypeStruct((rows.size, table.form.shape[1]), table.form.dtype)
    return _on_host(_take, table, result, rows.ravel()).reshape(*rows.shape, -1)


def put(table: Table, rows: Array, values: Array) -> Table:
    """Replace some distinct `rows` `[R]`. Those beyond the table's end are dropped."""
    if not isinstance(table, HostTable):
        return table.at[rows].set(values, mode="drop", unique_indices=True)
    result = jax.ShapeDtypeStruct((1,), jnp.int32)
    return dataclasses.replace(table, number=_on_host(_put, table, result, rows, values))


def _on_host(function: Callable[..., Any], table: HostTable, result: Any, *args: Array) -> Array:
    """One call serves all members, whose axis then comes first in each argument."""
    call = functools.partial(function, table.memory, table.name)
    return jax.pure_callback(call, result, table.number, *args, vmap_method="broadcast_all")


def _take(memory: HostMemory, name: str, number: Array, rows: Array) -> np.ndarray:
    return memory.rows_of(name)[np.asarray(number), np.asarray(rows)]


def _put(memory: HostMemory, name: str, *args: Array) -> np.ndarray:
    array, (number, rows, values) = memory.rows_of(name), map(np.asarray, args)
    kept = rows < array.shape[1]
    array[np.broadcast_to(number, rows.shape)[kept], rows[kept]] = values[kept]
    return number


def _is_on_host(node: Any) -> bool:
    return isinstance(node, HostTable)


def on_host(tree: Any) -> list[HostTable]:
    """The tables of a tree that are in host memory."""
    return list(filter(_is_on_host, jax.tree.leaves(tree, _is_on_host)))


def _replaced(tree: Any, function: Callable[[HostTable], Any]) -> Any:
    return jax.tree.map(lambda x: function(x) if _is_on_host(x) else x, tree, is_leaf=_is_on_host)


def attach(tree: Any, place: Callable[[np.ndarray], Array]) -> Any:
    """Allocate the host's tables for a population's tree, and number them through `place`."""

    def attached(table: HostTable) -> HostTable:
        shape = table.number.shape
        table.memory.arrays[table.name] = np.zeros(shape + table.form.shape, table.form.dtype)
        numbers = np.arange(table.number.size, dtype=np.int32).reshape(shape)
        return dataclasses.replace(table, number=place(numbers))

    return _replaced(tree, attached)


def contents(tree: Any) -> Any:
    """A population's tree with each host table as the array that it would be on the device.

    These are views, once all writes have ended. For a tree of shapes, they are shapes.
    """

    def array(table: HostTable) -> Any:
        (members, shards), (rows, width) = table.number.shape, table.form.shape
        if isinstance(table.number, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((members, shards * rows, width), table.form.dtype)
        table.number.block_until_ready()
        return table.memory.arrays[table.name].reshape(members, shards * rows, width)

    return _replaced(tree, array)
