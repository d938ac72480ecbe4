"""Two tasks for a point that is pushed around a plane, as gymnax envs."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Point(environment.EnvState):
    position: jax.Array
    velocity: jax.Array
    wind: jax.Array


@struct.dataclass
class Weather(environment.EnvParams):
    max_steps_in_episode: int = 50
    wind: float = 0.5  # the strongest that an episode can have, along each axis
    distance: float = 11.0  # from the start of `Dock` to its goal


class Reach(environment.Environment):
    """Stay at the origin in a wind. Only `privileged` shows the velocity and the wind."""

    default_params = Weather()

    def action_space(self, params=None):
        return spaces.Box(-1, 1, (2,), jnp.float32)

    def observation_space(self, params):
        sizes = {"state": 2, "privileged": 6}
        return spaces.Dict({k: spaces.Box(-3, 3, (n,), jnp.float32) for k, n in sizes.items()})

    def get_obs(self, point, params=None, key=None):
        everything = jnp.concatenate([point.position, point.velocity, point.wind])
        return {"state": point.position, "privileged": everything}

    def reset_env(self, key, params):
        position, gust = jax.random.uniform(key, (2, 2), minval=-1, maxval=1)
        point = Point(time=0, position=position, velocity=jnp.zeros(2), wind=params.wind * gust)
        return self.get_obs(point), point

    def step_env(self, key, point, action, params):
        velocity = point.velocity + 0.2 * (action + point.wind)
        position = (point.position + 0.2 * velocity).clip(-3, 3)
        point = Point(point.time + 1, position, velocity.clip(-2, 2), point.wind)
        away = jnp.linalg.norm(position)
        info = {"success": jnp.float32(away < 0.15)}
        return self.get_obs(point), point, jnp.exp(-3 * away), jnp.array(False), info


class Dock(Reach):
    """Get to the origin from `distance` away. Only arriving pays."""

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,), jnp.float32)

    def get_obs(self, point, params=None, key=None):
        return point.position

    def reset_env(self, key, params):
        angle = jax.random.uniform(key, maxval=2 * jnp.pi)
        position = params.distance * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return position, Point(time=0, position=position, velocity=jnp.zeros(2), wind=jnp.zeros(2))

    def step_env(self, key, point, action, params):
        point = point.replace(time=point.time + 1, position=point.position + 0.25 * action)
        arrived = jnp.linalg.norm(point.position) < 0.3
        return (
            point.position,
            point,
            jnp.float32(arrived),
            arrived,
            {"success": jnp.float32(arrived)},
        )
