"""`jaxrl.make`: one member's training as pure functions."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.api.saving import saved_as_run
from jaxrl.api.settings import OpenSettings
from jaxrl.config.loading import Overrides, Source, load_config
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import members
from jaxrl.display import Display
from jaxrl.engine import member
from jaxrl.engine.population import Population
from jaxrl.engine.state import HParams, Start, State
from jaxrl.engine.varying import unchecked
from jaxrl.envs.protocol import JaxEnv, env_params
from jaxrl.errors import ConfigError
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.plan.batches import Builder, MemberBatch, idle_keys_of
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import CompileGroup, make_groups, with_every_param
from jaxrl.plan.start import prepare
from jaxrl.plan.totals import totals
from jaxrl.plan.warm_start import first_weights
from jaxrl.results.policy import policy_of
from jaxrl.results.run import Run


class MemberState(NamedTuple):
    """A member's state, with the seed that `jaxrl.train` keeps beside it."""

    seed: Array  # [2] the words of the key that `init` was given
    training: State


Changes = dict[str, Array]  # the settings that differ from the config's, by dotted key
Result = tuple[MemberState, dict[str, Array]]


class _Given(NamedTuple):
    """The arrays that follow from the config. They are arguments, so that none is compiled in."""

    hparams: HParams
    start: Start | None
    demonstrations: Demonstrations | None


class _Variant(NamedTuple):
    """What must be traced beyond the config's own settings. `jaxrl.train` builds these in."""

    env_params: bool = False
    loop_counts: bool = False


class MemberProgram:
    """One member's training as pure functions. `jaxrl.make` returns one.

    The functions work under `jit`, `vmap`, `lax.scan` and `shard_map`, and each is compiled by
    itself when it is called outside `jit`. A state is a pytree of arrays that holds the weights,
    the optimiser, the envs and any replay.

    `jax.grad` of a metric with respect to a setting works too, unless the number of epochs can
    vary. It runs on XLA, without kernels. It is the derivative of this very run, in which discrete
    actions and the ends of episodes stay as they fell.

    Attributes:
        config: The config, with every default filled in.
    """

    def __init__(self, config: Config, group: CompileGroup) -> None:
        # `_own` traces what `jaxrl.train` would, and `_group` also the env's other parameters.
        self.config, self._own, self._group = config, group, with_every_param(group)
        self._unset_params = frozenset(self._group.setting_names) - {*group.setting_names}
        self._open = OpenSettings(self._group)
        self._warn = functools.cache(Display().warn)  # each text once
        self._built = functools.cache(self._build)
        batch = self._built(_Variant())[0]
        for text in idle_keys_of([batch]):
            self._warn(text)
        own = batch.guidance.hparams(self._group), first_weights(batch, self._warn)
        hparams, start = jax.tree.map(lambda x: jnp.asarray(x[0]), own)
        self._given = _Given(
            hparams, start, jax.tree.map(jnp.asarray, batch.guidance.demonstrations)
        )
        self._init, self._step = jax.jit(self._first), jax.jit(self._next)
        self._train = jax.jit(self._whole)

    @property
    def settings(self) -> dict[str, Any]:
        """The traced settings by dotted key, such as `agent.gamma` and `env.params.gravity`.

        Each is a float32 scalar, with infinity for "no limit". One that follows a schedule is a
        vector of the values at its knots: pass another vector to keep the schedule's timing, or
        one number to hold the setting constant. `agent.epochs` and `agent.target_kl` can always
        be passed, but they are listed only if the config lets the number of epochs vary.
        """
        return self._open.listed()

    def init(self, key: Array, settings: Mapping[str, Any] | None = None) -> Any:
        """Make the state before training.

        Args:
            key: A JAX random key, from which all of the run's randomness follows.
                `jax.random.key(n)` gives the run that `jaxrl.train` makes with `seed: n`.
            settings: Other values for any of `settings`, which may be traced. They hold for this
                call alone, so pass them to `step` too.

        Returns:
            The state.
        """
        return unchecked(self._init, self._given, _seed_of(key), self._open.changes(settings))

    def step(
        self, state: Any, settings: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Array]]:
        """Run one iteration: collect experience, and learn from it.

        Once a stop condition is met or the run has diverged, this trains no further.

        Args:
            state: What `init`, `step` or `train` returned.
            settings: Other values for any of `settings` in this iteration. They may be traced.

        Returns:
            The next state, and the metrics as scalars, named as in `Trainer.step`. A mean over
            nothing is NaN, as `train_return` is when no episode ended. Counts are float32.
        """
        return unchecked(self._step, self._given, _checked(state), self._open.changes(settings))

    def train(
        self, key: Array, settings: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Array]]:
        """Train for the whole budget: `init`, and then `step` for each of its `I` iterations.

        Args:
            key: A JAX random key, as for `init`.
            settings: Other values for any of `settings`, which may be traced.

        Returns:
            The final state, and the metrics of `step`, each `[I]`.

        Raises:
            ConfigError: The config does not fix the most iterations that the run can take.
        """
        return unchecked(self._train, self._given, _seed_of(key), self._open.changes(settings))

    def act(
        self,
        state: Any,
        obs: Any,
        carry: Array | None = None,
        key: Array | None = None,
        *,
        player: str | int | None = None,
    ) -> tuple[Any, Array]:
        """Choose an action with a state's policy, under the settings of its last iteration.

        Args:
            state: What `init`, `step` or `train` returned.
            obs: One observation as the env returns it, or a batch `[B, ...]`.
            carry: The recurrent state `[B, C]` that the last call returned, or None at the start
                of an episode.
            key: A JAX random key, with which the action is drawn as in training. Without one, the
                action is the greedy one.
            player: In an env with several, the one who acts on its own observation.

        Returns:
            The action `[B, ...]` as the env takes it, and the next carry `[B, C]`.
        """
        (batch, setups), own = self._built(_Variant()), _checked(state).training
        settings = setups.fast.named(own.settings)
        bounds = self._group.env.action_bounds(env_params(settings))
        return policy_of(batch.actor, own.learner.weights, settings, bounds, player)(
            obs, carry, key
        )

    def save(self, state: Any, folder: str | os.PathLike[str]) -> Run:
        """Write a run folder, which can be evaluated, exported and resumed like any other.

        The policy is evaluated as the config says. A setting that you passed to the last iteration
        is written into the folder's config. Its log has one row, of that iteration.

        Args:
            state: What `init`, `step` or `train` returned. One from under `vmap` becomes a run of
                several seeds.
            folder: The new run folder.

        Returns:
            The run.

        Raises:
            ConfigError: The folder holds a run already, or the members differ in a setting.
        """
        if not isinstance(state, MemberState):
            _checked(state)
        setup = self._built(_Variant())[1].xla
        return saved_as_run(
            self.config, self._given.hparams, setup, state.seed, state.training, folder
        )

    def _first(self, given: _Given, seed: Array, changes: Changes) -> MemberState:
        setups, hparams = self._with(given.hparams, seed, changes)
        return MemberState(seed, member.init(setups.fast, hparams, *given[1:]))

    def _next(self, given: _Given, state: MemberState, changes: Changes) -> Result:
        setups, hparams = self._with(given.hparams, state.seed, changes)
        training, metrics = member.run(setups, state.training, hparams, given.demonstrations, 1)
        metrics = {name: x[0] for name, x in metrics.items()}
        return MemberState(state.seed, training), self._reported(metrics, changes)

    def _whole(self, given: _Given, seed: Array, changes: Changes) -> Result:
        iterations = totals(self.config).iterations
        if iterations is None:
            raise ConfigError.at(
                "stop",
                "program.train must know the most iterations that it can take. Set "
                "stop.iterations, or call program.step in a loop of your own.",
            )
        setups, hparams = self._with(given.hparams, seed, changes)
        first = member.init(setups.fast, hparams, *given[1:])
        last, metrics = member.run(setups, first, hparams, given.demonstrations, iterations)
        return MemberState(seed, last), self._reported(metrics, changes)

    def _reported(self, metrics: dict[str, Array], changes: Changes) -> dict[str, Array]:
        """The metrics, without the env parameters that neither the config nor the caller set."""
        return {k: x for k, x in metrics.items() if k in changes or k not in self._unset_params}

    def _with(
        self, hparams: HParams, seed: Array, changes: Changes
    ) -> tuple[member.Setups, HParams]:
        """The setups that trace `changes`, and the numbers that hold them."""
        variant = _Variant(
            env_params=not self._unset_params.isdisjoint(changes),
            loop_counts=not self._open.loop_keys.isdisjoint(changes),
        )
        table = self._open.applied(hparams.table, changes)
        return self._built(variant)[1], hparams._replace(seed=seed, table=table)

    def _build(self, variant: _Variant) -> tuple[MemberBatch, member.Setups]:
        group, builder = self._group if variant.env_params else self._own, Builder()
        if variant.loop_counts:
            structure = dataclasses.replace(group.structure, fixed_epochs=None)
            group = dataclasses.replace(group, structure=structure)
        with jax.core.eval_context():  # kernels are checked now, even if the caller is being traced
            batch = builder.batch(group, 1, Population.plan(1, jax.local_devices(), 1, True))
            setups = batch.program.setup, builder.xla_setup(group)
        for text in batch.kernels.warnings:
            self._warn(text)
        # All variants name all the settings, so that each can go on from another's state.
        names = self._group.setting_names
        return batch, member.Setups(*(dataclasses.replace(s, setting_names=names) for s in setups))


def make(config: Source, overrides: Overrides | None = None) -> MemberProgram:
    """Build one member's training as pure functions, for your own `jit`, `vmap` and `grad`.

    This changes no XLA flag and no JAX setting. The program calls no callbacks, only its `save`
    writes files, and its key takes the place of `seed`.

    Args:
        config: The name of a preset, the path of a config file, a dict, or a `Config`.
        overrides: Keys to change, as a dict like `{"agent.gamma": 0.9}` or as words like
            `["agent.gamma=0.9"]`.

    Returns:
        The program, with `settings`, `init`, `step`, `train`, `act` and `save`.

    Raises:
        ConfigError: The config is invalid, or it needs what a pure function of one member cannot
            have: Python envs, a population, several devices, or a clock.
    """
    loaded = load_config(config, overrides)
    with prepare(loaded, pure=True):
        _refuse_impure(loaded)
        (group,) = make_groups(members(loaded), EnvCache())
        if not isinstance(group.env, JaxEnv):
            raise ConfigError.at(
                "env.id",
                "jaxrl.make needs an env that is written in JAX, and this is a Python "
                "env. Use jaxrl.Trainer to step it in a loop of your own.",
            )
        return MemberProgram(loaded, group)


def _refuse_impure(config: Config) -> None:
    """Refuse the keys that a pure function of one member cannot follow."""
    one = "jaxrl.make builds one member, which you can vmap over keys and settings"
    device = "jaxrl.make builds a member for one device, which you can put under shard_map"
    refusals = [
        (config.pbt, "pbt", one, "null"),
        (config.sweep, "sweep", one, "{}"),
        (config.num_seeds > 1, "num_seeds", one, "1"),
        (config.runtime.env_shards > 1, "runtime.env_shards", device, "1"),
        (config.runtime.distributed, "runtime.distributed", device, "null"),
        (config.stop.seconds, "stop.seconds", "a pure function has no clock", "null"),
    ]
    for is_set, key, reason, value in refusals:
        if is_set:
            raise ConfigError.at(key, f"{reason}. Set {key} to {value}, or use jaxrl.train.")


def _seed_of(key: Any) -> Array:
    """The first two words of a key of any kind. They are 0 and `n` for `jax.random.key(n)`."""
    try:
        words = jax.random.key_data(key)
    except TypeError:
        raise ConfigError(
            f"key: expected a random key like jax.random.key(0), got {type(key).__name__}."
        ) from None
    if words.ndim > 1:
        raise ConfigError(
            f"key: expected one key, got {words.shape[:-1]} of them. For several, use jax.vmap."
        )
    return words[:2]


def _checked(state: Any) -> MemberState:
    if not isinstance(state, MemberState):
        raise ConfigError(
            f"state: expected what program.init returns, got {type(state).__name__}. Note that "
            "step and train return the pair (state, metrics)."
        )
    if state.seed.ndim > 1:
        raise ConfigError(
            f"state: expected one member's, got {state.seed.shape[:-1]} of them. Use jax.vmap."
        )
    return state
