"""The tasks of MuJoCo Playground, by name. `env.kwargs` change the task's own config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict
from mujoco_playground import dm_control_suite, locomotion, manipulation, registry
from mujoco_playground._src.mjx_env import MENAGERIE_PATH

from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import shown, suggestion
from jaxrl.core.calling import blame
from jaxrl.envs.jax.brax_env import adapt, quieten_warp
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.suites import check_name
from jaxrl.errors import ConfigError

_PHYSICS = ("jax", "warp")


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    # The registry's own list lacks the tasks that a user has registered since its import.
    with_robots = (*locomotion.ALL_ENVS, *manipulation.ALL_ENVS)
    check_name("playground", name, (*dm_control_suite.ALL_ENVS, *with_robots))
    if name in with_robots and not MENAGERIE_PATH.exists():
        raise ConfigError.at(
            "env.id",
            f"playground:{name} needs the robot models of MuJoCo Menagerie, which are a "
            "download that jaxrl does not start. With git and a network connection, run this "
            'once: python -c "from mujoco_playground._src import mjx_env; '
            f'mjx_env.ensure_menagerie_exists()". Or put a copy at {MENAGERIE_PATH}.',
        )
    quieten_warp()
    settings = registry.get_default_config(name)
    if config.max_episode_steps:  # some tasks watch the clock themselves
        settings.episode_length = config.max_episode_steps
    changes = dict(config.kwargs)
    physics = changes.get("impl", settings.get("impl"))
    if "impl" not in settings:  # the task's code fixes its physics, which is checked below
        changes.pop("impl", None)
    _change(settings, changes, "env.kwargs")
    if "impl" in config.kwargs and physics not in _PHYSICS:
        raise ConfigError.at(
            "env.kwargs.impl",
            f"expected jax (MJX) or warp, got {shown(physics)}."
            f"{suggestion(str(physics), _PHYSICS)}",
        )
    if settings.get("vision") and physics == "jax":
        raise ConfigError.at(
            "env.kwargs.vision", "the renderer is Warp's. Set env.kwargs.impl to warp."
        )
    if config.randomize is True:
        config = config.model_copy(
            update={"randomize": registry.get_domain_randomizer(name) or True}
        )
    try:
        with blame("env.id", f"building {name}"):
            env = adapt(registry.load(name, settings), config)
    except ConfigError as error:
        if "unexpected keyword argument 'a_max'" not in str(error):
            raise
        raise ConfigError.at(
            "env.id",
            f"playground:{name} calls jax.numpy.clip with a_max, which JAX has dropped. "
            "Upgrade Playground, or subclass the task, write max in place of a_max, and name your "
            "class in env.id.",
        ) from None
    if physics not in (None, built := "warp" if env.spec.warp else "jax"):
        raise ConfigError.at(
            "env.kwargs.impl", f"{name} offers no choice of physics. Set this to {built}."
        )
    if (meant := settings.get("action_repeat", 1)) not in (1, config.action_repeat):
        fault = ConfigError.at(
            "env.action_repeat",
            f"the config of {name} has action_repeat {meant}, which is for the "
            f"trainer to apply. Set this to {meant}, or else env.kwargs.action_repeat to 1.",
        )
        env.faults += (fault,)
    return env


def _change(settings: ConfigDict, changes: Mapping[str, Any], key: str) -> None:
    """Write nested or dotted `changes` into a task's config, which must have each of them."""
    for name, value in changes.items():
        name, dot, rest = str(name).partition(".")
        value = {rest: value} if dot else value
        if name not in settings:
            raise ConfigError.at(
                f"{key}.{name}",
                f"the task's config has no such key.{suggestion(name, settings)} "
                f"It has {', '.join(settings)}.",
            )
        if isinstance(settings[name], ConfigDict) and isinstance(value, Mapping):
            _change(settings[name], value, f"{key}.{name}")
            continue
        try:
            settings[name] = value
        except TypeError:
            raise ConfigError.at(
                f"{key}.{name}",
                f"expected a value like {shown(settings[name])}, got {shown(value)}.",
            ) from None
