"""The `HostEnv` for PettingZoo's envs."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxrl.config.players import Seating
from jaxrl.config.sections import EnvConfig
from jaxrl.core import games
from jaxrl.core.spaces import Game
from jaxrl.envs.games import trial
from jaxrl.envs.games.pettingzoo import GameRecipe, Table, Turns
from jaxrl.envs.games.seating import seated
from jaxrl.envs.python.env import PythonEnv
from jaxrl.envs.python.layers import layers
from jaxrl.envs.python.pool import Pool
from jaxrl.envs.python.single_group import EnvGroup
from jaxrl.envs.spaces import mask_note


class PythonGame(PythonEnv):
    recipe_class = GameRecipe

    def __init__(self, config: EnvConfig, made: Any, seating: Seating, seeded: bool) -> None:
        self._seating = seating
        keys = ("use_action_mask", "time_limit_is_terminal", "log_info")
        choices = {key: getattr(config, key) for key in keys}
        super().__init__(config, made, seeded=seeded, world_state=seating.world_state, **choices)

    def _mask_method(self, env: Any) -> None:
        """Each player's mask is a part of its own observation."""

    def _describe(self, env: Any) -> None:
        super()._describe(env)
        table = next(layer for layer in layers(env) if isinstance(layer, Table))
        alone = len(table.names) == 1
        turns = isinstance(table, Turns) and not alone
        game = Game(tuple(table.names), tuple(table.masks), turns, steady=alone)
        self.spec = seated(self.spec, game, self._seating)
        if table.masks:
            source = "info" if table.masks_in_info else "observation"
            self.notes += (mask_note(f"the action_mask in each player's {source}"),)

    def _try_out(self, group: EnvGroup) -> None:
        super()._try_out(group)
        if games.sides(self.spec):
            pool = Pool(group, self.spec, self.terms.log_info)
            outcomes = trial.play_python(self, pool, trial.STEPS)[1]
            self.has_rivals = trial.are_rivals(self.spec, outcomes)

    def _random_action(self, rng: np.random.Generator, obs: list[np.ndarray]) -> Any:
        joint = jax.tree.unflatten(jax.tree.structure(self.spec.observation), obs)
        noise = rng.random((1, trial.noise_size(self.spec)))
        return trial.random_action(self.spec, joint, noise, self._bounds, np)
