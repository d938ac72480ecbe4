"""What jaxrl sets in a Python env between steps: its `env.params`, and its random generators."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.config.values import Schedule, suggestion
from jaxrl.envs.python.layers import held, layers
from jaxrl.envs.python.recipe import OwnRandomness
from jaxrl.errors import ConfigError


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _holder(env: Any, name: str) -> tuple[Any, Any]:
    """Return the innermost layer that has the attribute, and its value; or else two Nones."""
    for layer in reversed(list(layers(env))):
        if hasattr(layer, "get_attr") and layer.call("has_wrapper_attr", name)[0]:
            return layer, layer.get_attr(name)[0]  # a vector env that holds single ones
        if hasattr(layer, name):
            return layer, getattr(layer, name)
    return None, None


def check_params(env: Any, params: Mapping[str, Any]) -> None:
    """Refuse any of `env.params` that is not a number, or not an attribute that holds one."""
    for name, value in params.items():
        if _is_number(_holder(env, name)[1]) and (_is_number(value) or isinstance(value, Schedule)):
            continue
        known = [k for layer in layers(env) for k, x in vars(layer).items() if _is_number(x)]
        raise ConfigError.at(
            f"env.params.{name}",
            f"in a Python env this sets a number, and needs an attribute {name} that holds one."
            f"{suggestion(name, {*known} - {name})} Give the env that, or pass the value to its "
            f"constructor as env.kwargs.{name}.",
        )


def write_params(env: Any, params: Mapping[str, Any]) -> None:
    """Set attributes to float32 `params`. A whole number stays an int if the attribute is one."""
    for name, value in params.items():
        (layer, old), number = _holder(env, name), float(str(np.float32(value)))
        new = int(number) if isinstance(old, int | np.integer) and number.is_integer() else number
        if hasattr(layer, name):
            setattr(layer, name, new)
        else:
            layer.set_attr(name, new)


def reseed(env: Any, seeds: np.random.Generator) -> None:
    """Seed each generator that an env holds anew. Unlike `reset(seed=...)`, this resets no more."""
    if isinstance(env, OwnRandomness):
        env.seed(int(seeds.integers(2**31)))
    for own, name in held(env):
        if isinstance(found := own[name], np.random.Generator):
            found.bit_generator.state = type(found.bit_generator)(seeds.integers(2**31)).state
        elif isinstance(found, np.random.RandomState | random.Random):
            found.seed(int(seeds.integers(2**31)))
