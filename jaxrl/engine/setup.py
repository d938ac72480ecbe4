"""The structure of a training program: everything that is closed over, and not passed in."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config.guidance import CurriculumConfig
from jaxrl.config.players import SelfPlayConfig
from jaxrl.config.sections import PBTConfig
from jaxrl.core import trees
from jaxrl.core.types import AnyArray, Learner, Settings
from jaxrl.engine.collector import Collector
from jaxrl.engine.state import EnvStates, HParams, State
from jaxrl.engine.status import Names
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.imitation import Pretraining
from jaxrl.learn.regime import Regime
from jaxrl.learn.stages import Stages
from jaxrl.learn.teams.versus import Past


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSetup:
    """One member's collector, regime and sizes: all that a compiled program holds fixed."""

    collector: Collector
    regime: Regime
    stages: Stages
    setting_names: tuple[str, ...]
    block_length: int = 1  # the iterations in a block
    on_accelerator: bool = False  # where each operation is a launch, and so has a price
    watch_return: bool = False  # some member stops on its mean return
    pbt: PBTConfig | None = None
    num_seeds: int = 1  # members in a row that are one point of the sweep
    # A forward pass's multiply-adds, or infinity if an iteration is not to be inlined.
    gradient_work: float = math.inf
    curriculum: CurriculumConfig | None = None
    pretraining: Pretraining | None = None
    self_play: SelfPlayConfig | None = None  # if it plays against earlier versions

    @property
    def periods(self) -> list[int]:
        """The intervals, in iterations, at which a block must end because its inputs may change."""
        return [each.every_iterations for each in (self.curriculum, self.self_play) if each]

    def facing(self, past: Past | None) -> TrainingSetup:
        """Return the setup with a member's earlier versions, which are traced."""
        if past is None:
            return self
        return dataclasses.replace(self, collector=dataclasses.replace(self.collector, past=past))

    def given(self, hparams: HParams, data: Demonstrations | None) -> TrainingSetup:
        """Return the setup with one member's teacher and with the demonstrations, both traced."""
        if hparams.teacher is None and data is None:
            return self
        collector = dataclasses.replace(self.collector, teacher_numbers=hparams.teacher)
        regime = self.regime
        if data is not None:
            regime = regime.with_step(dataclasses.replace(regime.step, demonstrations=data))
        return dataclasses.replace(self, collector=collector, regime=regime)

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.setting_names, (*self.collector.metrics, *self.regime.metrics))

    def named(self, values: AnyArray) -> Settings:
        """Return the settings by name, from their values `[S]`."""
        return self.names.named(values)

    @functools.cached_property
    def shapes(self) -> tuple[Learner, EnvStates]:
        """The shapes and dtypes of one member's learner and envs."""

        def first(weights: Any) -> tuple[Learner, EnvStates]:
            key, settings = jax.random.key(0), self.named(jnp.ones(len(self.setting_names)))
            return self.regime.init(key, weights, settings), self.collector.start(key, settings)

        return jax.eval_shape(first, self.regime.actor.weight_shapes)

    def live(self, state: State) -> State:
        """Undo `plain`, for a member or a population."""
        learner, envs = self.shapes
        return _with_opaque(
            state,
            trees.unflattened(state.learner.optimizer, learner.optimizer),
            trees.unflattened(state.envs.state, envs.state),
        )


def plain(state: State) -> State:
    """Return a state that holds no class of optax or of an env, and no typed random key.

    A compiled program takes and gives its state so, and can thus be used without those libraries.
    """
    optimizer, env_state = map(trees.flattened, (state.learner.optimizer, state.envs.state))
    return _with_opaque(state, optimizer, env_state)


def _with_opaque(state: State, optimizer: Any, env_state: Any) -> State:
    learner = state.learner._replace(optimizer=optimizer)
    return state._replace(learner=learner, envs=state.envs._replace(state=env_state))
