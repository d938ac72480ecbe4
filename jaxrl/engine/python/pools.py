"""The Python envs that a program has open: one pool to train on, and one to evaluate on."""

from __future__ import annotations

import numpy as np

from jaxrl.engine.evaluation import quotas
from jaxrl.envs.protocol import Env, EnvPool, HostEnv
from jaxrl.errors import ConfigError, JaxrlError

_EVALUATION_ENVS = 8  # per member, unless training has more


class Pools:
    """The pools of one program. Each is opened on first use, and holds the envs of all members."""

    def __init__(self, env: HostEnv, members: int, num_envs: int) -> None:
        self._env, self._members, self._num_envs = env, members, num_envs
        self._most_evaluated = max(num_envs, _EVALUATION_ENVS)
        self._training: EnvPool | None = None
        self._evaluation: dict[tuple[Env, int], EnvPool] = {}

    def training(self) -> EnvPool:
        """The envs to train on."""
        if self._training is None:
            self._training = self._env.open(self._members * self._num_envs, self._members)
        return self._training

    def evaluation(self, env: Env, episodes: int) -> tuple[EnvPool, np.ndarray]:
        """The envs to evaluate on, and how many of a member's `episodes` each is to play."""
        assert isinstance(env, HostEnv)
        quota = quotas(episodes, self._most_evaluated)
        try:
            if (env, len(quota)) not in self._evaluation:
                count = self._members * len(quota)
                self._evaluation[env, len(quota)] = env.open(count, self._members)
        except JaxrlError as error:
            if len(quota) > self._num_envs:  # perhaps no more can be open than training has
                self._most_evaluated = self._num_envs
                return self.evaluation(env, episodes)
            if self._training is None:
                raise
            raise ConfigError.at(
                "evaluate.every_iterations",
                "this needs more envs beside those that train, and "
                "they could not be made. Remove the key: the closing evaluation waits until the "
                f"others are closed.\n{error}",
            ) from None
        return self._evaluation[env, len(quota)], quota

    def save(self) -> list[bytes] | None:
        """The training envs' states; None if they cannot be saved, or have failed."""
        try:
            return None if self._training is None else self._training.save()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close every pool. Each opens again if it is used."""
        pools = [self._training, *self._evaluation.values()]
        self._training, self._evaluation = None, {}
        for pool in filter(None, pools):
            pool.close()
