"""One stage of training on made-up inputs, so that its kernel can be compared with XLA."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.check import trial_stages
from jaxrl.accel.cuda.check.agreement import Call, Findings
from jaxrl.accel.cuda.check.trial_stages import Case, Stage
from jaxrl.accel.cuda.stages import record
from jaxrl.config.regimes import ReplayConfig
from jaxrl.config.schema import Config
from jaxrl.config.values import MAX_COUNT
from jaxrl.core import counters, schedules
from jaxrl.core.reductions import ENV_AXIS
from jaxrl.core.spaces import ACTION_MASK, choice_sizes
from jaxrl.core.types import Rollout
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams
from jaxrl.plan.groups import CompileGroup
from jaxrl.plan.setups import make_setup

_FEWEST_MEMBERS, _FEWEST_ENVS = 4, 16  # over all calls; a rollout needs the envs and two members
_SHAKEN_RUNS, _SHAKE = 16, 2.0**-7  # of the weights, which is 16 times float16's rounding
_EPOCHS_IF_UNKNOWN = 5  # more than one launch makes
# Small steps, since those of real training would magnify rounding.
_SETTINGS = {"learning_rate": 1.5e-5, "epsilon": 0.25}


@dataclasses.dataclass(frozen=True, eq=False)
class KernelTrial:
    """A stage with the kernels `fuse`, laid out for `gpu`."""

    group: CompileGroup
    stage: str
    platform: str
    fuse: Collection[str]
    gpu: kernels.TargetGPU

    @property
    def _stage(self) -> Stage:
        if self.stage == "update" and self.group.config.agent.regime == "replay":
            return trial_stages.BLOCK
        named = {"rollout": trial_stages.ROLLOUT, "values": trial_stages.VALUES}
        return named.get(self.stage, trial_stages.LEARNING)

    def setup_with(self, fuse: Collection[str]) -> TrainingSetup:
        """The trial's setup, in which the stages `fuse` take a kernel."""
        member, structure = self.group.members[0], self.group.structure
        if not self._stage.follow:
            config, steps = _with_gradient_steps(member.config, structure.steps)
            member = member._replace(config=config)
            structure = dataclasses.replace(structure, steps=steps)
        group = dataclasses.replace(self.group, members=[member], structure=structure)
        setup = make_setup(group, self.platform, record.stages(group, fuse, self.gpu))
        record.check_agent(setup, fuse)
        return setup

    @functools.cached_property
    def setup(self) -> TrainingSetup:
        return self.setup_with(self.fuse)

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        """The side with the kernels. It raises `Unsupported` if one of them declines."""
        return self._trace(self.setup, self._stage.run)

    @functools.cached_property
    def launches(self) -> list[kernels.Launch]:
        return list(dict.fromkeys(kernels.launches(self.traced.jaxpr)))

    @functools.cached_property
    def reference(self) -> jax.stages.Traced:
        """XLA's side, which also takes the kernel's record and a `shake` for each member."""
        run, follow = self._stage
        shake = jax.ShapeDtypeStruct((self._members, self.setup.collector.shards.count), jnp.int32)
        function = follow or (lambda setup, case, *_: run(setup, case)[0])
        return self._trace(self.setup_with(()), function, self.traced.out_info[1], shake)

    def calls(self, kernel: Callable[..., Any], reference: Callable[..., Any]) -> Iterator[Call]:
        """Run the compiled `traced` and `reference`, as often as makes enough cases."""
        setup, shape = self.setup, (self._members, self.setup.collector.shards.count)
        members = _FEWEST_MEMBERS
        if self.stage == "rollout":
            members = max(2, -(-_FEWEST_ENVS // setup.collector.num_envs))

        def call(seed: int) -> Call:
            random, hparams = np.random.default_rng(seed), self._hparams(seed)
            flat = np.stack([_made_up_weights(setup, random) for _ in range(self._members)])
            rollout = _made_up_rollout(setup, random, shape)
            if self.group.config.agent.regime == "epochs":
                size = setup.collector.steps * setup.collector.num_envs
                early = np.arange(size).reshape(setup.collector.steps, -1) < size - size // 4
                rollout.valid[hparams.seed % 2 == 1] = early
            found, played = kernel(hparams, flat, rollout)

            def by_xla(shake: int) -> Findings:
                noise = np.random.default_rng([seed, abs(shake)]).normal(size=flat.shape)
                weights = np.float32(flat * (1 + np.sign(shake) * _SHAKE * noise))
                shakes = np.full(shape, shake, np.int32)
                return jax.device_get(reference(hparams, weights, rollout, played, shakes))

            shakes = [sign * n for n in range(1, _SHAKEN_RUNS // 2 + 1) for sign in (1, -1)]
            return Call(jax.device_get(found), by_xla(0), map(by_xla, shakes))

        return map(call, range(0, members, self._members))

    @property
    def _members(self) -> int:
        """How many members one call has."""
        return min(self.gpu.members, 2)

    def _trace(self, setup: TrainingSetup, function: Any, *others: Any) -> jax.stages.Traced:
        limit = self.group.structure.time_limit

        def shard(hparams: HParams, flat: Array, rollout: Rollout, *others: Any) -> Any:
            weights, values = setup.regime.actor.untrained(flat), self._settings(hparams)
            return function(
                setup, Case(self.gpu, limit, hparams, values, weights, rollout), *others
            )

        def shape(x: Any, *leading: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self._members, *leading, *x.shape), x.dtype)

        flat = shape(setup.regime.actor.weight_shapes.flat)
        rollout = jax.tree.map(
            lambda x: shape(x, setup.collector.shards.count), setup.collector.rollout_shapes
        )
        member = jax.vmap(shard, (None, None, 0, *[0] * len(others)), axis_name=ENV_AXIS)
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.vmap(member)).trace(self._hparams(0), flat, rollout, *others)

    def _settings(self, hparams: HParams) -> Array:
        """The values `[S]`. They stay traced, so that the kernel's source is that of training."""
        values = schedules.read(hparams.table, jnp.int32(0), jnp.zeros(2, jnp.int32))
        epochs = self.group.structure.fixed_epochs or _EPOCHS_IF_UNKNOWN
        # Members differ, so that a kernel which gives one the settings of another fails.
        fixed = {name: x * (1 + hparams.seed % 2) for name, x in _SETTINGS.items()}
        early_stop = getattr(self.group.config.agent.definition, "early_stop", None)
        fixed |= {"epochs": epochs} | ({early_stop[0]: math.inf} if early_stop else {})
        named = self.setup.named(values).items()
        return jnp.stack([jnp.where(x == x, fixed.get(name, x), x) for name, x in named])

    def _hparams(self, seed: int) -> HParams:
        """Return the numbers of members that have consecutive seeds and no budget."""
        members = [self.group.members[0]._replace(seed=seed + i) for i in range(self._members)]
        hparams = dataclasses.replace(self.group, members=members).hparams()
        hparams.limits.iterations[:] = 2**31 - 1
        hparams.limits.env_steps[:] = counters.from_int(MAX_COUNT)
        return hparams


def _with_gradient_steps(config: Config, steps: int) -> tuple[Config, int]:
    """Return a config and a rollout's length with which one rollout leads to gradient steps."""
    if not isinstance(config.agent, ReplayConfig):
        return config, steps
    # One rollout fills a small replay with whole windows, and makes two gradient steps due.
    length = 2 * (config.window_length + config.agent.n_step)
    size = length * config.collect.num_envs
    changes = {"warmup_env_steps": 0, "env_steps_per_update": size / 2, "replay_capacity": size}
    return config.model_copy(update={"agent": config.agent.model_copy(update=changes)}), length


def _made_up_weights(setup: TrainingSetup, random: np.random.Generator) -> np.ndarray:
    """Large enough for every layer to matter, which a new policy's head is not."""
    shapes = jax.tree.leaves(setup.regime.actor.shapes)
    parts = [random.normal(0, x.shape[-2] ** -0.5 if x.ndim > 1 else 0.5, x.size) for x in shapes]
    return np.concatenate(parts).astype(np.float32)


def _made_up_rollout(
    setup: TrainingSetup, random: np.random.Generator, leading: tuple[int, ...]
) -> Rollout:
    def noise(x: Any, share: float = 0.5) -> np.ndarray:
        shape = (*leading, *x.shape)
        values = random.normal(size=shape) if x.dtype.kind == "f" else random.random(shape) < share
        return values.astype(x.dtype)

    shapes, action = setup.collector.rollout_shapes, setup.collector.env.spec.action
    rollout = jax.tree.map(noise, shapes)
    terminated, truncated = noise(shapes.terminated, 0.1), noise(shapes.truncated, 0.1)
    if sizes := choice_sizes(action):
        choices = rollout.action[..., : len(sizes)]
        choices[...] = random.integers(sizes, size=choices.shape, dtype=np.int32)
    if setup.collector.env.spec.masked:  # or the action would be a forbidden one
        rollout.obs[ACTION_MASK][...] = True
    return rollout._replace(
        terminated=terminated, truncated=truncated & ~terminated, valid=noise(shapes.valid, 1)
    )
