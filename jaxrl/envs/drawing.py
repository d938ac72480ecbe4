"""Drawing the frames of one episode, for `jaxrl render`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from jaxrl.core import games
from jaxrl.core.calling import blame
from jaxrl.core.spaces import map_leaves
from jaxrl.envs.jax.simulated import SimulatedEnv
from jaxrl.envs.jax.simulator import Pose
from jaxrl.envs.protocol import Env, Params, StepOutcome
from jaxrl.envs.python import contract
from jaxrl.envs.python.env import PythonEnv
from jaxrl.envs.python.layers import attribute, layers
from jaxrl.envs.python.pool import Pool
from jaxrl.envs.repeat import Repeated
from jaxrl.envs.stacking import Stacked
from jaxrl.errors import ConfigError

Act = Callable[[Any], Any]  # from one observation to an action; it may keep a recurrent state

_SMALLEST_SIDE = 240  # smaller pictures are enlarged


class Recording(NamedTuple):
    """What one episode looked like, and its return."""

    frames: list[Any]  # the start, then one per step: each uint8 [height, width, 3], or a Pose
    returns: np.ndarray  # one for each player
    step_seconds: float | None  # the simulated time between two frames, if the env has one


def record_episode(
    env: Env, params: Params, act: Act, seed: int, max_steps: int, poses: bool = False
) -> Recording:
    """Play and draw one episode, or its first `max_steps` steps.

    With `poses`, the env must have a MuJoCo model, whose poses take the place of the pictures.
    """
    if isinstance(env, Stacked):
        env, act = env.inner, env.on_frames(act)
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if isinstance(env, Repeated):  # the steps between two decisions are drawn too
        env, act, max_steps = env.inner, _held(act, env.times), max_steps * env.times
    if isinstance(env, PythonEnv):
        recording = _record_python(env, params, act, seed, max_steps, poses)
    else:
        assert isinstance(env, SimulatedEnv)
        recording = _record_jax(env, params, act, seed, max_steps, poses)
    if poses:
        return recording
    if isinstance(recording.frames[0], Pose):
        from jaxrl.envs.mujoco_drawing import pictures

        recording = recording._replace(frames=pictures(recording.frames))
    corner = recording.frames[0][0, 0]
    if all((frame == corner).all() for frame in recording.frames):
        raise ConfigError.at("env.id", "the env drew only blank frames. Correct its render method.")
    return recording


def _no_model() -> ConfigError:
    return ConfigError.at(
        "env.id",
        "a web page shows a MuJoCo model, and this env has none. End --out in .gif or .mp4.",
    )


def _held(act: Act, times: int) -> Act:
    """Return a function that asks `act` at every `times`-th call, and repeats its answer."""
    pending: list[Any] = []

    def held(obs: Any) -> Any:
        if not pending:
            pending.extend([act(obs)] * times)
        return pending.pop()

    return held


def _rewards(env: Env, outcome: StepOutcome) -> np.ndarray:
    """Return each player's reward in one env's step."""
    return np.ravel(outcome.next_obs[games.REWARDS] if env.spec.game else outcome.reward)


def _record_jax(
    env: SimulatedEnv, params: Params, act: Act, seed: int, max_steps: int, poses: bool
) -> Recording:
    @jax.jit
    def advance(key: jax.Array, state: Any, action: Any, start: Any) -> tuple[Any, ...]:
        key, step_key = jax.random.split(key)
        step = env.advance(step_key, state, action, params)
        return key, step, *env.restart(step, state, params, start)

    def frame(inner: Any) -> np.ndarray | Pose:
        with _drawing():
            if pose := env.simulator.pose(inner):
                return pose
            if poses:
                raise _no_model()
            return _to_frame(env.simulator.draw(inner, bound), "render(state, params)")

    bound = env.bind(params)
    key, reset_key = jax.random.split(jax.random.key(seed))
    obs, state = start = jax.jit(env.reset)(reset_key, dict(params))
    frames, total = [frame(state[0])], np.zeros(1)
    for _ in range(max_steps):
        key, step, obs, state, outcome = advance(key, state, act(jax.device_get(obs)), start)
        total = total + _rewards(env, outcome)
        done = outcome.terminated or outcome.truncated
        # An env that restarts by itself has already lost its last state.
        if step.restart_obs is None or not (step.terminated or step.truncated):
            frames.append(frame(step.state))
        if done:
            break
    return Recording(frames, total, env.simulator.step_seconds)


class _Camera:
    """A wrapper that draws after each step, before the pool can reset the env."""

    def __init__(self, env: Any, poses: bool) -> None:
        self.env, self.reset, self._poses = env, env.reset, poses
        self._bare = list(layers(env))[-1]
        self._is_mujoco = type(getattr(self._bare, "model", None)).__name__ == "MjModel"
        self.step_seconds = getattr(self._bare, "dt", None) if self._is_mujoco else None
        self.frames: list[np.ndarray | Pose] = []

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.shoot()
        return result

    def shoot(self) -> None:
        if self._poses:
            if not self._is_mujoco:
                raise _no_model()
            data = self._bare.data
            mocap = data.mocap_pos.copy(), data.mocap_quat.copy()
            self.frames.append(Pose(self._bare.model, data.qpos.copy(), mocap))
            return
        picture, render = None, attribute(self.env, "render")
        with _drawing(), contextlib.ExitStack() as stack:
            if self._is_mujoco:
                from jaxrl.envs.mujoco_drawing import needing_opengl

                stack.enter_context(needing_opengl())
            with contextlib.suppress(NotImplementedError):
                picture = render and render()
            self.frames.append(_to_frame(picture, "render()"))


def _record_python(
    env: PythonEnv, params: Params, act: Act, seed: int, max_steps: int, poses: bool
) -> Recording:
    try:
        drawn, limit = env.recipe.build(drawn=not poses)
    except ConfigError:
        drawn, limit = env.recipe.build()  # it takes no render_mode, and may draw all the same
    camera = _Camera(drawn, poses)
    pool = Pool(env.alone(camera, limit), env.spec, env.terms.log_info)
    with contextlib.closing(pool):
        pool.configure({name: np.array([x]) for name, x in params.items()})
        obs, total = pool.reset([seed]), np.zeros(1)
        camera.shoot()
        for _ in range(max_steps):
            action = act(jax.tree.map(lambda leaf: leaf[0], obs))
            obs, outcome = pool.step(
                map_leaves(lambda x: np.asarray(x)[None], action), np.ones(1, bool)
            )
            total = total + _rewards(env, outcome)
            if outcome.terminated[0] or outcome.truncated[0]:
                break
    return Recording(camera.frames, total, camera.step_seconds)


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    with blame("env.id", "drawing the env"):
        try:
            yield
        except gymnasium.error.DependencyNotInstalled as error:
            if "pygame" not in str(error):
                raise
            raise ConfigError.at(
                "env.id",
                "drawing this env needs the render extra. In a clone of jaxrl, run: "
                'pip install ".[render]"',
            ) from None


def _to_frame(picture: Any, method: str) -> np.ndarray:
    """Convert what `method` returned to a uint8 image `[height, width, 3]`."""
    if _is_several(picture):
        picture = picture[0]
    if hasattr(picture, "savefig"):
        picture = _rasterise(picture)
    image = np.asarray(picture)
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or image.shape[-1] not in (1, 3, 4) or image.dtype.kind not in "biuf":
        found = "" if picture is None else f" (it gave {contract.described(picture)})"
        raise ConfigError.at(
            "env.id",
            f"this env cannot be drawn{found}. Give it a {method} method that returns an "
            "RGB array or a Matplotlib figure.",
        )
    if image.dtype.kind in "bf" and image.max() <= 1:
        image = image * 255.0
    image = np.broadcast_to(image[..., :3], (*image.shape[:2], 3)).clip(0, 255).astype(np.uint8)
    zoom = max(1, _SMALLEST_SIDE // max(image.shape[:2]))
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _is_several(picture: Any) -> bool:
    """Return whether this is gymnax's `(figure, axes)`, or a vector env's pictures."""
    if isinstance(picture, list):
        return bool(picture) and np.ndim(picture[0]) == 3
    return isinstance(picture, tuple) and bool(picture)


def _rasterise(figure: Any) -> np.ndarray:
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())
