"""One episode of a trained policy as a GIF, an MP4 video or a web page."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from jaxrl.config.loading import Overrides
from jaxrl.envs.drawing import Recording, record_episode
from jaxrl.results import scoring
from jaxrl.results.policy import Policy
from jaxrl.results.run import Run

_SHORTEST_GIF_FRAME = 0.02  # seconds; browsers slow down a GIF with shorter frames


class Animation(NamedTuple):
    """The bytes of a file, and the number of states and the return of the steps that it shows."""

    data: bytes
    frames: int
    returns: dict[str, float]  # by player; the only one has the name ""


def animate(
    run: Run,
    suffix: str,
    overrides: Overrides,
    *,
    member: int,
    best: bool,
    greedy: bool | None,
    seed: int,
    steps: int,
) -> Animation:
    """Play an episode on the run's evaluation env, and draw it as the kind of file `suffix`.

    Args:
        run: The run that holds the policy.
        suffix: `.gif`, `.mp4` or `.html`.
        overrides: Keys of the config to change for this episode.
        member: The member's number.
        best: Take its best evaluated policy in place of the final one.
        greedy: Take the best action in place of drawing one. None follows `evaluate.greedy`.
        seed: The episode's seed.
        steps: The most steps to draw.
    """
    policy, carry = Policy(*run._loaded(member, best)), None
    config, env, params = scoring.played_on(run._policies, member, best, overrides)
    greedy = config.evaluate.greedy if greedy is None else greedy
    keys = (jax.random.fold_in(jax.random.key(seed + 2**30), i) for i in itertools.count())

    def act(obs: Any) -> Any:
        nonlocal carry
        action, carry = policy(obs, carry, None if greedy else next(keys))
        return action

    recording = record_episode(env, params, act, seed, steps, poses=suffix == ".html")
    data = {".gif": _gif, ".mp4": _mp4, ".html": _page}[suffix](recording)
    players = env.spec.game.players if env.spec.game else ("",)
    returns = dict(zip(players, recording.returns, strict=True))
    return Animation(data, len(recording.frames), returns)


def _frame_seconds(recording: Recording) -> float:
    """A simulation plays in real time. Any other episode plays slowly if it is short."""
    return recording.step_seconds or (0.04 if len(recording.frames) > 101 else 0.12)


def _gif(recording: Recording) -> bytes:
    seconds = _frame_seconds(recording)
    stride = math.ceil(round(_SHORTEST_GIF_FRAME / seconds, 3))
    first, *rest = map(Image.fromarray, recording.frames[::stride])
    file, duration = io.BytesIO(), round(1000 * seconds * stride)
    first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue()


def _mp4(recording: Recording) -> bytes:
    import imageio.v3 as imageio

    height, width, _ = recording.frames[0].shape
    to_even = ((0, height % 2), (0, width % 2), (0, 0))  # as H.264 needs
    with warnings.catch_warnings():  # JAX warns of any fork, but this one only starts FFmpeg
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
        return imageio.imwrite(
            "<bytes>",
            [np.pad(frame, to_even, "edge") for frame in recording.frames],
            extension=".mp4",
            plugin="FFMPEG",
            fps=1 / _frame_seconds(recording),
            macro_block_size=2,
            quality=7,
        )


def _page(recording: Recording) -> bytes:
    from jaxrl.envs.mujoco_drawing import page

    return page(recording.frames, _frame_seconds(recording)).encode()
