"""Reading what only a vector env returns. `contract` has all that it shares with a single one.

`N` is the number of envs in the vector env.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, utils

from jaxrl.core.spaces import ACTION_MASK
from jaxrl.envs.info import lookup, not_a_number
from jaxrl.envs.python import contract
from jaxrl.envs.python.contract import Contract, Leaf
from jaxrl.envs.python.layers import attribute, layers
from jaxrl.errors import ConfigError


def reset_mode(env: Any) -> AutoresetMode:
    """Return how a vector env says that it resets."""
    # The attribute comes first, since Gymnasium's own classes share one `metadata` among instances.
    mode = attribute(env, "autoreset_mode") or attribute(env, "metadata").get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ConfigError.at(
            "env.id",
            "this vector env does not say when it resets. Set its "
            'metadata["autoreset_mode"] to NEXT_STEP, SAME_STEP or DISABLED of '
            "gymnasium.vector.AutoresetMode.",
        ) from None


def wrong_mode(mode: AutoresetMode) -> ConfigError:
    """Return the error for a vector env that gives `final_obs` in a mode that has none."""
    return ConfigError.at(
        "env.id",
        f"this vector env's autoreset_mode is {mode.name}, but it gives "
        'info["final_obs"], so it resets within the step. Declare SAME_STEP.',
    )


def some_actions(space: Any, size: int) -> Any:
    """Return `size` actions from a single env's space. They are the same at every call."""
    batched = utils.batch_space(copy.deepcopy(space), size)
    batched.seed(0)
    return batched.sample()


def step(result: Any, size: int) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
    """Check what `step` returned, and copy its reward and flags, each `[N]`."""
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
        raise contract.wrong_step(result)
    columns = [np.asarray(x) for x in result[1:4]]
    for name, x in zip(("reward", "terminated", "truncated"), columns, strict=True):
        if x.shape != (size,) or x.dtype.kind not in "biuf":
            raise ConfigError.at(
                "env.id",
                f"step returned {contract.described(x)} as {name}. Return one number for "
                f"each of the {size} envs.",
            )
    reward, terminated, truncated = columns
    return result[0], reward.astype(np.float32), terminated != 0, truncated != 0, result[4]


def final_observations(
    terms: Contract, obs: list[np.ndarray], info: dict[str, Any], over: np.ndarray
) -> list[np.ndarray]:
    """Return `obs` with the last observation of each episode that is `over`, under `SAME_STEP`."""
    final = info.get("final_obs")
    if final is None:
        raise ConfigError.at(
            "env.id",
            "this vector env's autoreset_mode is SAME_STEP, but an episode ended without "
            'info["final_obs"]. Put the last observations there, or declare the mode that it has.',
        )
    # Gymnasium's classes give an observation or None for each env, and others give a whole batch.
    by_env = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
    apart = terms.mask_source in ("method", "info")
    result = [x.copy() for x in obs]
    for leaf, rows in zip(terms.leaves, result, strict=True):
        own = leaf._replace(path=leaf.path[apart:])
        if apart and leaf.is_mask:
            rows[over] = masks(None, info.get("final_info", {}), "info", leaf, len(rows))[over]
        elif by_env:
            rows[over] = [contract.read(own, final[i], "step") for i in over.nonzero()[0]]
        else:
            rows[over] = contract.read(own, final, "step", len(rows))[over]
    return result


def mask_method(env: Any) -> Any:
    """Return a function that gives every env's `action_masks()`, or None if they have none."""
    if callable(method := attribute(env, "action_masks")):
        return method
    call = getattr(list(layers(env))[-1], "call", None)
    if call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: call("action_masks")
    return None


def masks(env: Any, info: dict[str, Any], source: str, leaf: Leaf, size: int) -> np.ndarray:
    """Return the action masks `[N, choices]`. An env that gives none may take any action."""
    found = mask_method(env)() if source == "method" else info.get(ACTION_MASK)
    given = info.get(f"_{ACTION_MASK}") if source == "info" else None
    if found is None:
        return np.ones((size, *leaf.space.shape), bool)
    everything = np.ones(leaf.space.shape, bool)
    rows = (_row(found, i) if given is None or given[i] else everything for i in range(size))
    return np.stack([contract.flat_mask(leaf, row) for row in rows])


def _row(batch: Any, index: int) -> Any:
    """One env's share of a batch. In a dict, Gymnasium adds `_key` to say which envs gave `key`."""
    if isinstance(batch, dict):
        own = (key for key in batch if not (key.startswith("_") and key[1:] in batch))
        return {key: _row(batch[key], index) for key in own}
    return None if batch is None else batch[index]


def column(info: dict[str, Any], key: str, size: int) -> np.ndarray:
    """Return an entry of `env.log_info` as float32 `[N]`, with NaN where an env gave none."""
    value = lookup(info, key)
    if value is None:
        return np.full(size, np.nan, np.float32)
    try:
        numbers = np.broadcast_to(np.asarray(value, np.float32).squeeze(), size)
    except (TypeError, ValueError):
        raise not_a_number(key, contract.described(value)) from None
    head, dot, last = key.rpartition(".")
    given = lookup(info, f"{head}{dot}_{last}")
    return np.where(True if given is None else given, numbers, np.float32("nan"))
