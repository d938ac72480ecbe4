"""Pictures of JaxMARL's envs, each family of which is drawn in its own way."""

from __future__ import annotations

from typing import Any

import numpy as np


def picture(env: Any, family: str | None, state: Any) -> Any:
    """Return an image or a Matplotlib figure of `state`, or None if the env has no way to draw."""
    if family == "mpe":
        from jaxmarl.environments.mpe import MPEVisualizer

        return MPEVisualizer(env, [state]).fig
    if family == "overcooked":
        from jaxmarl.viz.overcooked_visualizer import TILE_PIXELS, OvercookedVisualizer

        edge = env.agent_view_size - 2
        return OvercookedVisualizer._render_grid(
            np.asarray(state.maze_map[edge:-edge, edge:-edge]),
            tile_size=TILE_PIXELS,
            highlight_mask=None,
            agent_dir_idx=state.agent_dir_idx,
            agent_inv=state.agent_inv,
        )
    if family == "overcooked_v2":
        from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

        return OvercookedV2Visualizer()._render_state(state, env.agent_view_size)
    if family == "smax":
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(5, 5))
        env, state = vars(env).get("_env", env), getattr(state, "state", state)
        attacks = dict(zip(env.agents, state.prev_attack_actions, strict=True))
        env.init_render(axes, (None, state, attacks), 0, int(state.step))
        return figure
    return env.render(state) if hasattr(env, "render") else None
