"""Trees of arrays as flat dicts with dotted names, which is how a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import ConfigError


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flattened(tree: Any) -> dict[str, jax.Array]:
    """Return a tree's arrays by their dotted paths, with random keys as their data."""
    leaves = jax.tree.leaves_with_path(tree)
    found = {_dotted(path): jax.random.key_data(x) if _is_key(x) else x for path, x in leaves}
    if len(found) < len(leaves):
        raise ConfigError(
            "Two arrays in the state of the env or of the optimiser have the same dotted path, "
            "as 'a.b' and the b within a do. Rename one of them."
        )
    return found


def unflattened(arrays: Mapping[str, jax.Array], like: Any) -> Any:
    """Return the tree `like` with the arrays that `flattened` gave, whatever their leading axes."""

    def find(path: Any, wanted: Any) -> jax.Array:
        x = arrays[_dotted(path)]
        return jax.random.wrap_key_data(x, impl=wanted.dtype._impl) if _is_key(wanted) else x

    return jax.tree.map_with_path(find, like)


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{_dotted(path)}".rstrip(".").replace("/", "|")


def to_named(prefix: str, tree: Any) -> dict[str, Any]:
    """Name a tree's arrays for a checkpoint. Orbax refuses empty ones, so they are left out."""
    return {_name(prefix, path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}


def from_named(prefix: str, arrays: Mapping[str, Any], like: Any, members: int) -> Any:
    """Return the tree `like` with the first `members` rows of the arrays that `to_named` gave.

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

    return jax.tree.map_with_path(find, like)
