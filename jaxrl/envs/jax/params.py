"""How `env.params` reach a JAX env.

A traced parameter is an argument of the compiled program, so it can be swept or scheduled without
compiling again. Any other is built into the program as a constant.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.values import Schedule, suggestion, values_of
from jaxrl.envs.protocol import Params
from jaxrl.errors import ConfigError

_EXACT_IN_FLOAT32 = 2**24
_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")  # gymnax's name and Craftax's
_SCALARS = {bool: np.bool_, int: np.int32, float: np.float32}


@dataclasses.dataclass(frozen=True)
class ParamBinding:
    """Makes the env's own parameter object from the current values of the traced parameters."""

    base: Any  # holds the first value of each traced field
    traced: tuple[str, ...] = ()

    def __call__(self, params: Params) -> Any:
        values = {name: _cast(params[name], getattr(self.base, name)) for name in self.traced}
        return replace(self.base, **values)

    def example(self) -> dict[str, np.float32]:
        """Return the first value of each traced parameter."""
        return {name: np.float32(getattr(self.base, name)) for name in self.traced}


def replace(params: Any, **values: Any) -> Any:
    """Return a copy of a named tuple or a dataclass, with some fields changed."""
    if not values:
        return params
    if hasattr(params, "_replace"):
        return params._replace(**values)
    return dataclasses.replace(params, **values)


def field_names(params: Any) -> list[str]:
    """List the fields of a named tuple or a dataclass. Anything else has none."""
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params)]
    return list(getattr(params, "_fields", ()))


def limit_field(params: Any) -> str | None:
    """Return the name of the field of `params` that holds the time limit, or None."""
    names = [name for name in _LIMIT_FIELDS if name in field_names(params)]
    return next((name for name in names if getattr(params, name) is not None), None)


def one_step_longer(params: Any) -> Any:
    """Return `params` with the time limit raised by one step.

    If a step is `done` under the original params and not under these, it was truncated. Finding
    that out takes the step twice, but the compiler merges whatever the two have in common.
    """
    field = limit_field(params)
    return params if field is None else replace(params, **{field: getattr(params, field) + 1})


def build_in(defaults: Any, settings: Mapping[str, Any], key: str = "env.params") -> Any:
    """Return the env's `defaults` with the first values of `settings`, the config's `key`."""
    names = field_names(defaults)
    for name in settings:
        if name not in names:
            fix = f"It has {', '.join(names)}." if names else "It has none: use env.kwargs."
            raise ConfigError.at(
                f"{key}.{name}", f"the env has no such parameter.{suggestion(name, names)} {fix}"
            )
    values = {name: _read(defaults, name, setting, key) for name, setting in settings.items()}
    # Envs are written for parameters that jit has made arrays: `~True` is -2. NumPy scalars act
    # like those arrays, and can still set a shape.
    return jax.tree.map(_numpy_scalar, replace(defaults, **values))


def choose_traced(
    base: Any, settings: Mapping[str, Any], traces: Callable[[ParamBinding], bool]
) -> ParamBinding:
    """Decide which parameters are traced: every number for which the env allows it.

    Args:
        base: The env's parameter object, from `build_in`.
        settings: The config's `env.params`.
        traces: Says whether the env can be traced with a given binding.
    """
    names = tuple(name for name, setting in settings.items() if _can_trace(base, name, setting))
    if names and not traces(ParamBinding(base, names)):
        names = tuple(name for name in names if traces(ParamBinding(base, (name,))))
    for name, setting in settings.items():
        if isinstance(setting, Schedule) and name not in names:
            raise ConfigError.at(
                f"env.params.{name}",
                "the env needs this value when it is compiled (it is not a "
                "scalar pytree field, or it sets a shape), so it cannot follow a schedule. "
                "Give one value.",
            )
    return ParamBinding(base, names)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _kind(value: Any) -> str:
    """Return NumPy's letter for the type of a number or an array, and "O" for anything else."""
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    return np.asarray(value).dtype.kind if numeric else "O"


def _read(defaults: Any, name: str, setting: Any, key: str) -> Any:
    """Return a setting's first value, converted to the type of the env's default."""
    value = values_of(setting)[0]
    default = getattr(defaults, name)
    kind = _kind(default)
    if kind == "O":
        return tuple(value) if isinstance(value, list) else value
    annotations = [getattr(c, "__annotations__", {}).get(name) for c in type(defaults).__mro__]
    if kind in "iu" and next(filter(None, annotations), None) in (float, "float"):
        kind = "f"
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or (array.ndim and not np.ndim(default)):
        raise ConfigError.at(f"{key}.{name}", f"expected a value like {default}, got {value!r}.")
    if kind in "iu" and not isinstance(setting, Schedule) and (array % 1).any():
        raise ConfigError.at(
            f"{key}.{name}", f"the env declares a whole number, got {value!r}. Round it."
        )
    if np.ndim(default):
        return jnp.asarray(array if array.ndim else np.full(default.shape, array), default.dtype)
    return bool(value) if kind == "b" else float(value) if kind == "f" else round(value)


def _numpy_scalar(value: Any) -> Any:
    if type(value) is int and abs(value) >= 2**31:
        return value
    return _SCALARS[type(value)](value) if type(value) in _SCALARS else value


def _can_trace(base: Any, name: str, setting: Any) -> bool:
    value = getattr(base, name)
    if not isinstance(setting, Schedule) and not _is_number(setting):
        return False
    if not _is_number(value) or (_kind(value) in "iu" and abs(value) > _EXACT_IN_FLOAT32):
        return False
    return is_leaf(base, name)


def is_leaf(params: Any, name: str) -> bool:
    """Return whether a field is part of the pytree, and not of its static structure."""
    marker = np.copy(getattr(params, name))
    return any(leaf is marker for leaf in jax.tree.leaves(replace(params, **{name: marker})))


def _cast(value: Any, like: Any) -> jax.Array:
    value = jnp.asarray(value, jnp.float32)
    return jnp.round(value).astype(jnp.int32) if _kind(like) in "iu" else value
