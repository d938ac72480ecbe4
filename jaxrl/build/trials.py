"""One stage of training on made-up inputs, so that its kernel can be compared with XLA."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.build.groups import CompileGroup
from jaxrl.build.regimes import planner_for
from jaxrl.build.regimes.planner import Planner
from jaxrl.build.setups import Fused, make_setup
from jaxrl.core import schedules
from jaxrl.core.reductions import ENV_AXIS
from jaxrl.core.spaces import ACTION_MASK, choice_sizes
from jaxrl.core.types import Learner, Rollout, Settings, Weights
from jaxrl.kernels import TargetGPU
from jaxrl.learning.actor import NetworkActor
from jaxrl.learning.epoch_regime import EpochRegime
from jaxrl.training import blocks, iteration
from jaxrl.training.collect import collect
from jaxrl.training.setup import TrainingSetup
from jaxrl.training.state import HParams

_STEPS = 3  # of a rollout; later ones would show an env's chaos, not the kernel's error
_ITERATIONS = 2  # of a block, for the same reason
_FEWEST_CASES = {"rollout": 16}  # envs, or else 4 members
_TOLERANCE, _FLOOR = 0.1, 2e-3  # of an array's norm, and of the norm of all those beside it
# Rounding can flip an action or a ReLU, so that a case differs although the kernel is right.
_MAY_DIFFER = 0.25
# Few and small steps, since those of a whole iteration would magnify rounding.
_SETTINGS = {"learning_rate": 3e-5, "epsilon": 0.25}


@dataclasses.dataclass(frozen=True, eq=False)
class KernelTrial:
    """A stage with the kernels `fuse`. Its results are lists of trees, with a row for each case."""

    group: CompileGroup
    stage: str
    platform: str
    fuse: Fused
    gpu: TargetGPU

    def on_xla(self) -> KernelTrial:
        return dataclasses.replace(self, fuse=())

    @property
    def _runs_blocks(self) -> bool:
        planner = planner_for(self.group.config)
        return self.stage == "update" and planner.block_length(self.platform) is not None

    @functools.cached_property
    def setup(self) -> TrainingSetup:
        member, structure = self.group.members[0], self.group.structure
        if self.stage != "rollout" and not self._runs_blocks:
            config, steps = planner_for(member.config).for_trial(structure.steps)
            member, structure = (
                member._replace(config=config),
                dataclasses.replace(structure, steps=steps),
            )
        group = dataclasses.replace(self.group, members=[member], structure=structure)
        return make_setup(group, self.platform, self.fuse, self.gpu)

    @property
    def members(self) -> int:
        return min(self.gpu.members, 2)

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        """Raises `Unsupported` if a kernel declines."""
        stage: Any = {"rollout": _rollout, "values": _values}.get(self.stage, _learning)
        if self._runs_blocks:
            stage = functools.partial(_block, planner_for(self.group.config))

        def member(hparams: HParams, flat: Array, rollout: Rollout) -> Any:
            weights = _actor(self.setup).untrained(flat)
            run = functools.partial(stage, self.setup, hparams, self._settings(hparams), weights)
            return jax.vmap(run, axis_name=ENV_AXIS)(rollout)

        def shape(x: Any, *leading: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.members, *leading, *x.shape), x.dtype)

        flat = shape(_actor(self.setup).weight_shapes.flat)
        rollout = jax.tree.map(
            lambda x: shape(x, self.setup.shards.count), self.setup.rollout_shapes
        )
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.vmap(member)).trace(self._hparams(0), flat, rollout)

    def _settings(self, hparams: HParams) -> Settings:
        values = schedules.read(hparams.table, jnp.int32(0), jnp.zeros(2, jnp.int32))
        fixed = _SETTINGS | planner_for(self.group.config).trial_settings()
        # They stay traced, so that the kernel's source stays the one that training uses.
        return {
            name: jnp.where(x == x, fixed[name], x) if name in fixed else x
            for name, x in self.setup.named(values).items()
        }

    def _hparams(self, seed: int) -> HParams:
        members = [self.group.members[0]._replace(seed=seed + i) for i in range(self.members)]
        return dataclasses.replace(self.group, members=members).hparams()

    def inputs(self) -> Iterator[tuple[HParams, np.ndarray, Rollout]]:
        """The arguments of as many calls as make enough cases."""
        each = self.members * (self.setup.num_envs if self.stage == "rollout" else 1)
        for call in range(-(-_FEWEST_CASES.get(self.stage, 4) // each)):
            random = np.random.default_rng(call)
            flat = np.stack([_made_up_weights(self.setup, random) for _ in range(self.members)])
            rollout = _made_up_rollout(self.setup, random, (self.members, self.setup.shards.count))
            yield self._hparams(call * self.members), flat, rollout


def _actor(setup: TrainingSetup) -> NetworkActor:
    assert isinstance(setup.regime.actor, NetworkActor)
    return setup.regime.actor


def _made_up_weights(setup: TrainingSetup, random: np.random.Generator) -> np.ndarray:
    """Large enough for every layer to matter, which a new policy's head is not."""
    shapes = jax.tree.leaves(_actor(setup).shapes)
    parts = [random.normal(0, x.shape[-2] ** -0.5 if x.ndim > 1 else 0.5, x.size) for x in shapes]
    return np.concatenate(parts).astype(np.float32)


def _made_up_rollout(
    setup: TrainingSetup, random: np.random.Generator, leading: tuple[int, ...]
) -> Rollout:
    def noise(x: Any, share: float = 0.5) -> np.ndarray:
        shape = (*leading, *x.shape)
        values = random.normal(size=shape) if x.dtype.kind == "f" else random.random(shape) < share
        return values.astype(x.dtype)

    shapes, action = setup.rollout_shapes, setup.env.spec.action
    rollout = jax.tree.map(noise, shapes)
    terminated, truncated = noise(shapes.terminated, 0.1), noise(shapes.truncated, 0.1)
    if sizes := choice_sizes(action):
        choices = rollout.action[..., : len(sizes)]
        choices[...] = random.integers(sizes, size=choices.shape, dtype=np.int32)
    if setup.env.spec.masked:  # or the action would be a forbidden one
        rollout.obs[ACTION_MASK][...] = True
    return rollout._replace(
        terminated=terminated, truncated=truncated & ~terminated, valid=noise(shapes.valid, 1)
    )


def _rollout(
    setup: TrainingSetup, hparams: HParams, settings: Settings, weights: Weights, unused: Rollout
) -> list[Any]:
    state = iteration.init(setup, hparams, weights)
    inputs = iteration.begin(setup, state, hparams, jnp.array(True))
    values = jnp.stack(list(settings.values()))
    _, rollout, info = collect(setup, weights, state.envs, inputs._replace(values=values))
    valid = rollout.valid[:_STEPS]

    def by_env(x: Array) -> Array:
        x = x[:_STEPS].reshape(*valid.shape, -1).astype(jnp.float32)
        return jnp.where(valid[..., None], x, 0).swapaxes(0, 1)

    return [[by_env(x) for x in jax.tree.leaves((rollout, info)) if x.size]]


def _values(
    setup: TrainingSetup, hparams: HParams, settings: Settings, weights: Weights, rollout: Rollout
) -> list[Any]:
    assert isinstance(setup.regime, EpochRegime)
    valuation = setup.regime.valuation
    outputs, value, next_value = valuation.values(setup.regime.actor, weights, rollout)
    decay = jnp.where(rollout.done, 0.0, 0.9)
    sums = [valuation.recurrence(decay, rollout.reward, reverse=way) for way in (False, True)]
    results = [outputs, value, jnp.where(rollout.terminated, 0, next_value), sums]
    return jax.tree.map(lambda x: x[None], results)


def _warmed(learner: Learner) -> Learner:
    """A new optimiser's step follows only the gradient's sign, which rounding can flip."""
    warm = jax.tree.map(lambda x: x + (100 if x.dtype.kind == "i" else 1e-5), learner.optimizer)
    return learner._replace(optimizer=warm)


def _learning(
    setup: TrainingSetup, hparams: HParams, settings: Settings, weights: Weights, rollout: Rollout
) -> list[Any]:
    key, regime = jax.random.key(hparams.seed), setup.regime
    start = regime.init(key, weights, settings)
    learner, _, report = regime.learn(
        key,
        _warmed(start),
        regime.init_memory(rollout),
        rollout,
        settings,
    )
    moved = _actor(setup).params(learner.weights.flat - weights.flat)
    counts = [report.gradient_steps, report.samples_trained]
    results = [moved, *jax.tree.leaves(learner.optimizer), *counts]
    results.append(jnp.stack([total / jnp.maximum(n, 1) for total, n in report.metrics.values()]))
    return jax.tree.map(lambda x: x[None], results)


def _block(
    planner: Planner,
    setup: TrainingSetup,
    hparams: HParams,
    settings: Settings,
    weights: Weights,
    rollout: Rollout,
) -> list[Any]:
    state, count = (
        iteration.init(setup, hparams, weights),
        min(_ITERATIONS, setup.block_length or 1),
    )
    learner, memory = planner.for_block_trial(
        setup.regime, _warmed(state.learner), state.memory, rollout, count * rollout.valid.size
    )
    state = state._replace(learner=learner, memory=memory)
    planned = blocks.plan(setup, state, hparams, jnp.int32(count))
    values = jnp.broadcast_to(jnp.stack(list(settings.values())), planned.inputs.values.shape)
    planned = planned._replace(inputs=planned.inputs._replace(values=values))
    end = blocks.run_block(setup, state, hparams, planned)
    moved = _actor(setup).params(end.learner.weights.flat - weights.flat)
    means = end.window[:, 0] / jnp.maximum(end.window[:, 1], 1)
    results = [moved, *jax.tree.leaves(end.learner.optimizer), end.learner.extra, end.counts]
    results += [end.envs.obs, means[-len(setup.regime.metrics) :]]
    return jax.tree.map(lambda x: x[None], results)


def disagreement(found: list[Any], expected: list[Any]) -> str | None:
    """Compare the results of all of a trial's calls, with a kernel and with XLA."""

    def rows(*calls: Any) -> np.ndarray:
        cases = np.concatenate([np.asarray(x, float) for x in calls])
        return cases.reshape(np.prod(cases.shape[:3]), -1)  # members, shards and their cases

    def norm(x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(x, axis=1)

    def where_defined(ours: np.ndarray, theirs: np.ndarray) -> list[np.ndarray]:
        return [np.where(np.isfinite(theirs), x, 0) for x in (ours, theirs)]  # info may be NaN

    wrong: Any = False
    for trees in zip(jax.tree.map(rows, *found), jax.tree.map(rows, *expected), strict=True):
        pairs = list(map(where_defined, *map(jax.tree.leaves, trees)))
        floor = _FLOOR * norm(np.hstack([b for _, b in pairs]))
        for a, b in pairs:
            wrong = wrong | ~(norm(a - b) <= _TOLERANCE * norm(b) + floor)
    if wrong.mean() <= _MAY_DIFFER:
        return None
    return f"its results differ from XLA's in {wrong.sum()} of {wrong.size} cases"
