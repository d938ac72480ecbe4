"""One episode of a trained policy as a GIF."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image

from jaxrl.api.run import Run
from jaxrl.build.groups import make_groups
from jaxrl.config.loading import Overrides
from jaxrl.envs.drawing import record_episode
from jaxrl.running import scoring
from jaxrl.training.setup import env_params


def animate(
    run: Run, member: int, best: bool, overrides: Overrides, seed: int, steps: int
) -> tuple[bytes, int, float]:
    """Draw one greedy episode of a member's policy.

    Args:
        run: The run that holds the policy.
        member: The member's number.
        best: Take its best evaluated policy in place of the final one.
        overrides: Keys of the config to change for this episode.
        seed: The episode's seed.
        steps: The most steps to draw.

    Returns:
        The GIF, its number of frames, and the return of the steps drawn.
    """
    saved, policy, carry = run._policies.get(member, best), run.policy(member, best=best), None
    (group,) = make_groups(
        scoring.changed_members(run._policies, [member], overrides), saved.envs()
    )
    scoring.check_spaces(group, saved)

    def act(obs: Any) -> np.ndarray:
        nonlocal carry
        action, carry = policy(obs, carry)
        return np.asarray(action)

    params = env_params(scoring.settings_for(group, saved, 0, overrides))
    recording = record_episode(group.env, params, act, seed, steps)
    first, *rest = map(Image.fromarray, recording.frames)
    file = io.BytesIO()
    first.save(
        file,
        "GIF",
        save_all=True,
        append_images=rest,
        duration=40 if len(rest) > 100 else 120,
        loop=0,
    )
    return file.getvalue(), len(recording.frames), recording.episode_return
