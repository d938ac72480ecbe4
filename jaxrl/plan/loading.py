"""Reading a config for a command that computes, so that JAX is set up before the user's code runs.

Validating a config imports the user's agent, and an array at the top of that file starts JAX, whose
devices are fixed from then on.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from pydantic import ValidationError

from jaxrl.config import imports
from jaxrl.config.layers import ConfigLayer, flatten, make_layer, merge
from jaxrl.config.loading import Overrides, Source, load_layer
from jaxrl.config.schema import Config
from jaxrl.config.sections import RuntimeConfig
from jaxrl.config.sweeps import validate_with_sweep


def load_to_run(source: Source, overrides: Overrides | None = None, join: bool = True) -> Config:
    """`load_config`, after `before_own_agent`."""
    imports.renew()
    return validate_with_sweep(before_own_agent(load_layer(source, overrides), join))


def before_own_agent(layer: ConfigLayer, join: bool = True) -> ConfigLayer:
    """Set JAX up if the layer names an agent to import, and return the layer.

    Any other config is validated without waiting for JAX. Without `join`, the other processes of a
    run on several hosts are not waited for.
    """
    keys = flatten(layer.data)
    if not any(":" in str(value) for key, value in keys.items() if key.endswith("agent.name")):
        return layer
    first = {
        key.removeprefix("sweep."): values[0]
        for key, values in keys.items()
        if key.startswith("sweep.runtime.") and isinstance(values, list) and values
    }
    data = merge(layer.data, make_layer(first, layer.places, Path()).data).get("runtime") or {}
    with contextlib.suppress(ValidationError):  # validating the whole config reports it
        wanted = RuntimeConfig.model_validate(data)
        from jaxrl.plan import runtime

        runtime.start(wanted, join)
    return layer
