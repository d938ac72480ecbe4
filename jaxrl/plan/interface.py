"""How a network meets its env: what it is given, what it gives, and what is doubtful in that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config.players import WORLD_STATE
from jaxrl.config.schema import Config
from jaxrl.core import games
from jaxrl.core.actions import action_frame
from jaxrl.core.spaces import Box, Space, box_size
from jaxrl.envs.protocol import Env
from jaxrl.learn.actor import is_scaled
from jaxrl.networks.images import ImageLayout, layouts
from jaxrl.plan.env_cache import first_bounds

_LARGEST_CODE = 32  # a uint8 entry that stays below this is hardly a picture
_LARGEST_SQUARABLE = 1e18  # in float32, with room to sum the squares
_FAR_SPREAD = 30  # the ratio between a Box's half width and the policy's first deviation


class ObservationEntry(NamedTuple):
    """One array of an observation."""

    name: str
    space: Space
    scaled: bool  # divided by 255
    layout: ImageLayout | None  # if a CNN takes it for an image
    peak: float  # its largest magnitude in the start-up trial; NaN without one

    @property
    def holds_codes(self) -> bool:
        return self.scaled and 0 < self.peak < _LARGEST_CODE


def entries(config: Config, env: Env) -> list[ObservationEntry]:
    network, leaves = config.network, jax.tree.leaves_with_path(env.spec.observation)
    shapes = [space.shape if isinstance(space, Box) else () for _, space in leaves]
    found = layouts(network.image_layout, shapes, env.spec.frame_stack)
    found = found if network.has_image_torso else [None] * len(leaves)
    peaks = env.peaks or [math.nan] * len(leaves)
    return [
        ObservationEntry(
            f"observation{jax.tree_util.keystr(path)}",
            space,
            is_scaled(network, space),
            layout,
            peak,
        )
        for (path, space), layout, peak in zip(leaves, found, peaks, strict=True)
        if env.spec.game is None or path[0].key in (games.PLAYERS, WORLD_STATE)
    ]


def images(config: Config, env: Env) -> list[dict[str, Any]]:
    """Describe, for the plan, each entry that is convolved or holds uint8."""
    return [
        {
            "entry": entry.name,
            "layout": entry.layout and entry.layout.name,
            "size": entry.layout and list(entry.layout.size),
            "scaled": entry.scaled if entry.space.dtype == "uint8" else None,
        }
        for entry in entries(config, env)
        if entry.layout or entry.space.dtype == "uint8"
    ]


def interface_warnings(config: Config, env: Env) -> Iterator[str]:
    yield from env.warnings
    network, parts = config.network, entries(config, env)
    if network.image_layout != "auto" and not network.has_image_torso:
        yield "network.image_layout has no effect, since network.torso is not cnn or impala."
    if network.scale_images is True and not any(entry.scaled for entry in parts):
        yield "network.scale_images has no effect, since no observation is uint8."
    for entry in parts:
        yield from _entry_warnings(config, entry)
    log_std = getattr(config.agent, "initial_log_std", None)
    if box_size(env.spec.action) and log_std is not None:
        yield from _spread_warnings(config, env, log_std)


def size_advice(size: float, normalized: bool) -> str | None:
    """What to do about observations as large as `size`, if they can make training diverge."""
    if size > _LARGEST_SQUARABLE:
        return (
            f"Observations reach {size:.3g}, whose square float32 cannot hold, so neither the "
            "network nor agent.normalize_observations can use them. Scale them down in the env."
        )
    if size > 1e4 and not normalized:
        return f"Observations reach {size:.3g}. Set agent.normalize_observations to true."
    return None


def _entry_warnings(config: Config, entry: ObservationEntry) -> Iterator[str]:
    shape, network = list(entry.space.shape), config.network
    if entry.layout and entry.layout.doubtful:
        height, width, channels = entry.layout.size
        yield (
            f"The {entry.name} of shape {shape} is read as {height} x {width} pixels with "
            f"{channels} channels ({entry.layout.name}), which is a guess. Set "
            "network.image_layout to hwc, chw or stacked_hwc."
        )
    if (
        network.has_image_torso
        and isinstance(entry.space, Box)
        and len(shape) == 4
        and not entry.layout
    ):
        yield (
            f"The {entry.name} of shape {shape} is flattened. If it is a stack of images, set "
            "network.image_layout to stacked_hwc."
        )
    if (
        entry.holds_codes
        and network.scale_images == "auto"
        and not config.agent.normalize_observations
    ):
        yield (
            f"The {entry.name} is divided by 255 like an image, but in a trial it reached only "
            f"{entry.peak:.0f}, far below unit scale once divided. If it holds codes or counts, "
            "set network.scale_images to false."
        )
    if advice := size_advice(entry.peak, normalized=True):
        yield advice


def _spread_warnings(config: Config, env: Env, log_std: float) -> Iterator[str]:
    space: Any = env.spec.action
    halves = action_frame(space, first_bounds(config.env, env))[1]
    half = 1.0 if space.rescaled else float(np.median(halves))
    if half > 0 and not 1 / _FAR_SPREAD < half < _FAR_SPREAD and log_std == 0:
        yield (
            f"Actions lie within {half:.3g} of zero, and the policy explores at unit scale. Give "
            "the env actions from -1 to 1, as gymnasium.wrappers:RescaleAction does, or set "
            f"agent.initial_log_std to about {math.log(half):.1f}."
        )
