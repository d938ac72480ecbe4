"""Building an env as it was for a run of an earlier revision (`EnvSpec.revision`).

Under revisions 1 and 2:

- What `refuse_if_new` refuses is only warned of.
- A factory is given no `seed`, and `num_envs` only if its signature names that.

Under revision 1 alone:

- A factory is not given `num_envs`, so a vector env holds one env and keeps its leading axis.
- A Box action is clipped but never rescaled. It is float32 until a Python env's own step.
- Integer observations are int32 whatever their bounds, and a JAX env's have their reset's dtype.
- `env.max_episode_steps` cuts an episode from outside, unseen by the env and its wrappers.
- Brax's `AutoResetWrapper` stays in place, and the limit of its `EpisodeWrapper` is not read.
- A Brax env keeps no spare start state, and its `metrics` are logged only if `env.log_info` asks.
- Replay holds each step with its observation and its successor, and no frames.
"""

from __future__ import annotations

from jaxrl.config.sections import EnvConfig
from jaxrl.core.spaces import REVISION
from jaxrl.errors import ConfigError


class _Revised(EnvConfig):
    revision: int = REVISION


def at_revision(config: EnvConfig, revision: int) -> EnvConfig:
    """Return a config from which every adapter builds its env as it did under `revision`."""
    return _Revised.model_construct(**dict(config), revision=revision)


def revision_of(config: EnvConfig) -> int:
    """Return the revision that `at_revision` gave a config, or else the current one."""
    return config.revision if isinstance(config, _Revised) else REVISION


def refuse_if_new(config: EnvConfig, *faults: str) -> tuple[str, ...]:
    """Refuse an env with `faults`. A run that was begun with them gets them back as warnings."""
    if faults and revision_of(config) > 2:
        raise ConfigError("\n".join(faults))
    return faults
