"""Trees of arrays as flat dicts with dotted names, which is how a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import ConfigError


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".").replace(
        "/", "|"
    )


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def keys_as_data(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def data_as_keys(tree: Any, like: Any) -> Any:
    def wrap(x: Any, wanted: Any) -> Any:
        return jax.random.wrap_key_data(x, impl=wanted.dtype._impl) if _is_key(wanted) else x

    return jax.tree.map(wrap, tree, like)


def to_named(prefix: str, tree: Any) -> dict[str, Any]:
    """Orbax refuses empty arrays, so they are left out."""
    return {
        _name(prefix, path): x
        for path, x in jax.tree.leaves_with_path(keys_as_data(tree))
        if x.size
    }


def from_named(prefix: str, arrays: Mapping[str, Any], like: Any, members: int) -> Any:
    """The tree `like`, whose first axis is members. Keys come back as their data.

    `arrays` are NumPy's, or still on disk.
    """

    def find(path: Any, wanted: Any) -> Any:
        name, shape = _name(prefix, path), (members, *wanted.shape[1:])
        if 0 in shape:
            return np.zeros(shape, wanted.dtype)
        found = arrays[name][:members] if name in arrays else None
        if found is None or (found.shape, found.dtype.name) != (shape, wanted.dtype.name):
            has = "nothing" if found is None else f"{found.dtype.name}{list(found.shape)}"
            raise ConfigError(
                f"The checkpoint has {has} for {name}, and the run needs "
                f"{wanted.dtype}{list(shape)}. "
                "The env's or the network's code has changed since: restore it, or start a new run."
            )
        return found

    return jax.tree.map_with_path(find, jax.eval_shape(keys_as_data, like))
