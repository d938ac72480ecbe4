"""JaxMARL's registered envs."""

from __future__ import annotations

import warnings
from typing import Any

import jaxmarl

from jaxrl.config.sections import EnvConfig
from jaxrl.core.calling import blame, own_copy
from jaxrl.envs.suites import check_name


def make(name: str, config: EnvConfig) -> Any:
    check_name("jaxmarl", name, jaxmarl.registered_envs)
    kwargs = own_copy(config.kwargs)
    if name == "overcooked" and isinstance(kwargs.get("layout"), str):
        layouts = jaxmarl.environments.overcooked.overcooked_layouts
        check_name("overcooked", kwargs["layout"], layouts, "env.kwargs.layout", "layout")
        kwargs["layout"] = layouts[kwargs["layout"]]
    if "map_name" in kwargs and "SMAX" in name:
        maps = jaxmarl.environments.smax.smax_env.MAP_NAME_TO_SCENARIO
        check_name("SMAX", chosen := kwargs.pop("map_name"), maps, "env.kwargs.map_name", "map")
        kwargs["scenario"] = maps[chosen]
    with blame("env.kwargs", f"building {name}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return jaxmarl.make(name, **kwargs)
