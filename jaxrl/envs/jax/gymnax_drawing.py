"""Drawing the state of a gymnax env."""

from __future__ import annotations

import functools
from typing import Any

import jax
import matplotlib
import numpy as np
from gymnax.visualize.vis_gym import SUPPORTED_GYM_ENVS, render_gym_frame

# These envs are drawn from their observation, a grid with one channel for each kind of object.
_GRIDS = ("MinAtar", "Snake-misc", "Pong-misc", "Catch-bsuite", "DeepSea-bsuite")


def draw(env: Any, state: Any, params: Any) -> Any:
    """Return an image or a Matplotlib figure of `state`, or None if the env cannot be drawn."""
    render = getattr(env, "render", None)
    if render is not None and render.__module__.partition(".")[0] != "gymnax":
        return render(state if hasattr(type(env), "render") else _innermost(state), params)
    name, state = getattr(env, "name", ""), _innermost(state)
    if name in SUPPORTED_GYM_ENVS:
        return render_gym_frame(name, state, params)
    if name.endswith(_GRIDS):
        return _colour(np.atleast_3d(_observe(env.observe, state, params)))
    return None if render is None else render(state, params)


def _innermost(state: Any) -> Any:
    while hasattr(state, "env_state"):  # where gymnax's wrappers keep the state that they wrap
        state = state.env_state
    return state


@functools.partial(jax.jit, static_argnums=0)
def _observe(observe: Any, state: Any, params: Any) -> jax.Array:
    return observe(jax.random.key(0), state, None, params)


def _colour(grid: np.ndarray) -> np.ndarray:
    channels = grid.shape[-1]
    palette = np.zeros((channels + 1, 3))
    palette[1:] = matplotlib.colormaps["tab10"](np.arange(channels) % 10)[:, :3]
    return palette[((grid != 0) * np.arange(1, channels + 1)).max(axis=-1)]
