"""The replay regime: keep steps in a buffer, and train on draws from it beside target networks.

Gradient steps and target updates fall due at fixed counts of env steps after warm-up. After each
collection, every one that has come due is run, in the order in which they fell due. So the number
of envs changes neither of the two rates, and both are known for many iterations ahead.
"""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.regimes import ReplayConfig
from jaxrl.core import normalization, returns
from jaxrl.core.control import scan, select
from jaxrl.core.reductions import masked_sum
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Minibatch, Moments, Report, Rollout, Settings, Weights
from jaxrl.learn.agent import ReplayAgent
from jaxrl.learn.batch import Batch, CallScope, Networks, Observations, Predecessors, kept_state
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.imitation import REPLAY_SHARE
from jaxrl.learn.regime import Regime
from jaxrl.learn.replay import priorities
from jaxrl.learn.replay.buffer import Replay, Ring, Window
from jaxrl.learn.replay.frames import Frames
from jaxrl.learn.replay.tables import HostMemory
from jaxrl.learn.updates import AGENT_KEYS, GradientStep, StepSums

PRIORITY_TERM = "td_error"  # the logged value from which priorities are made
_LEAST_ERROR = 1e-6  # keeps every step's priority above 0
_MOST_DRAWS_AHEAD = 2**16  # in one iteration; if it has more, each gradient step makes its own


class Clocks(NamedTuple):
    warmup: Array  # env steps left
    update: Array  # env steps since the last gradient step, times the period's denominator
    target: Array  # env steps since the last target update


class TargetState(NamedTuple):
    target: Array | None  # [W] the target networks' weights, if the agent has any
    clocks: Clocks


class ReplayMemory(NamedTuple):
    ring: Ring
    priorities: priorities.Priorities | None
    returns: Array | None = None  # [N] each stream's discounted return so far, to scale rewards by


class ReplayDue(NamedTuple):
    """What one iteration is to do. `U` is the most gradient steps that an iteration can have."""

    key: Array
    cursor: Array  # the slot of its first step
    written: Array  # the steps that it adds to this shard's replay
    size: Array  # the filled slots after that
    size_before: Array
    gradient_steps: Array
    target_updates: Array  # [U + 1] how many come before each gradient step, and after the last
    noise: Array | None  # [U, ...] for the draws from replay, unless that would be large


class Draw(NamedTuple):
    """One gradient step's draw from replay."""

    key: Array
    noise: Array
    wanted: Array  # false where only another member has a gradient step due, or replay is empty
    written: Array  # steps that this iteration added to replay


class Mix(NamedTuple):
    """The demonstrations in one gradient step's batch."""

    data: Demonstrations
    starts: Array  # [B] of a window for each column
    columns: Array  # [B] bool: the columns that take theirs

    def chosen(self, shown: Any, replayed: Any) -> Any:
        """Join two trees of `[L, B, ...]`, column by column."""
        lead = jax.tree.leaves(replayed)[0].shape[:2]
        return select(jnp.broadcast_to(self.columns, lead), shown, replayed)

    def into(self, replayed: Rollout) -> Rollout:
        """Return windows from replay with the demonstrations put in. Those advise what they did."""
        shown = self.data.window(self.starts, len(replayed.valid))
        advice = replayed.advice and replayed.advice._replace(action=shown.action)
        return self.chosen(shown._replace(carry=replayed.carry, advice=advice), replayed)


class _LoopState(NamedTuple):
    learner: Learner
    priorities: priorities.Priorities | None
    sums: StepSums


@dataclasses.dataclass(frozen=True)
class ReplayRegime(Regime):
    agent: ReplayAgent
    config: ReplayConfig
    step: GradientStep
    length: int  # of a window
    cheap_gates: bool  # a loop that ends early costs no round trip to the host
    frames: Frames | None = None  # of one shard's replay
    gaps: bool = False  # some envs take fewer steps of a rollout than others
    host: HostMemory | None = None  # where the bulk of replay lives, if not on the device
    # The streams of each env, in a game. How many steps they will write is then not known ahead.
    players: int | None = None

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.step.metric_names

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        return self.with_targets(self.step.init(key, weights, settings))

    def with_targets(self, learner: Learner) -> Learner:
        """A new learner, with a copy of its weights as the target networks."""
        clocks = Clocks(jnp.int32(self.config.warmup_env_steps), jnp.int32(0), jnp.int32(0))
        target = learner.weights.flat if self.agent.target_networks else None
        return learner._replace(extra=TargetState(target, clocks))

    def replay(self, rollout: Rollout) -> Replay:
        capacity = self.config.replay_capacity // self.step.shards.count
        replay = Replay.of(rollout, capacity, self.frames, self.gaps)
        sequences = self.length + self.config.n_step + self.config.burn_in > 2
        return dataclasses.replace(replay, linked=self.gaps and sequences)

    def init_memory(self, rollout: Rollout) -> ReplayMemory:
        replay = self.replay(rollout)
        return ReplayMemory(
            replay.init(self.host),
            priorities.init(replay.capacity) if self.config.prioritized else None,
            jnp.zeros(replay.num_envs) if self.config.normalize_rewards else None,
        )

    @property
    def windows(self) -> int:
        """How many one gradient step draws on one shard."""
        return self.config.batch_windows(self.length) // self.step.shards.count

    def most_steps(self, rollout: Rollout) -> Fraction:
        """The gradient steps that a whole rollout of this shape makes due, on average."""
        env_steps = rollout.valid.size // (self.players or 1)
        return env_steps * self.step.shards.count / self.config.update_period

    def ticked(self, clocks: Clocks, collected: Array) -> tuple[Clocks, Array, Array]:
        """The clocks after that many env steps, and the gradient steps and target updates due."""
        period, steps = self.config.update_period, jnp.maximum(collected - clocks.warmup, 0)
        due, update = jnp.divmod(clocks.update + steps * period.denominator, period.numerator)
        targets, target = jnp.divmod(clocks.target + steps, self.config.target_every_env_steps)
        return Clocks(jnp.maximum(clocks.warmup - collected, 0), update, target), due, targets

    def plan(
        self, keys: Array, learner: Learner, memory: ReplayMemory, rollout: Rollout, steps: Array
    ) -> ReplayDue:
        replay, shards, period = self.replay(rollout), self.step.shards, self.config.update_period
        index = jnp.arange(math.ceil(self.most_steps(rollout)))

        def one(key: Array, before: Array, written: Array) -> ReplayDue:
            clocks, _, _ = self.ticked(learner.extra.clocks, shards.sum(before))
            _, due, targets = self.ticked(clocks, shards.sum(written))
            # Target updates that fell due before a gradient step's env step come first.
            earlier = ((index + 1) * period.numerator - clocks.update - 1) // period.denominator
            made = (clocks.target + earlier) // self.config.target_every_env_steps
            made = jnp.where(index < due, made, targets)
            noise = None
            if len(index) * self.windows <= _MOST_DRAWS_AHEAD:
                noise = jax.vmap(lambda i: self.noise(jax.random.fold_in(key, i), memory))(index)
            start = replay.moved_on(memory.ring, before)
            size = replay.moved_on(memory.ring, before + written).size[0]
            counts = jnp.diff(made, prepend=0, append=targets)
            return ReplayDue(key, start.cursor[0], written, size, start.size[0], due, counts, noise)

        return jax.vmap(one)(keys, jnp.cumsum(steps) - steps, steps)

    def noise(self, key: Array, memory: ReplayMemory) -> Array:
        """The randomness of one gradient step's draw."""
        if memory.priorities is None:
            return Replay.noise(key, self.windows)
        return priorities.noise(key, memory.priorities, self.windows)

    def train(
        self,
        due: ReplayDue,
        active: Array,
        learner: Learner,
        memory: ReplayMemory,
        rollout: Rollout,
        settings: Settings,
        share: Array | float,  # not needed: fewer env steps make fewer gradient steps due
        record: int = 0,
    ) -> tuple[Learner, ReplayMemory, StepSums, Minibatch | None]:
        replay, tree = self.replay(rollout), memory.priorities
        if self.players:
            ring, slots = replay.write(memory.ring, rollout)
            due = due._replace(written=rollout.valid.sum())
        else:
            ring = memory.ring._replace(cursor=due.cursor[None], size=due.size_before[None])
            ring, slots = replay.write(ring, rollout)
            ring = ring._replace(size=due.size[None])
        if tree is not None:
            tree = priorities.update(tree, slots, tree.largest, slots < replay.capacity)
            if ring.lost is not None:
                slots, lost = replay.lost_slots(ring, len(slots))
                tree = priorities.update(tree, slots, jnp.zeros(1), lost)
        weights = self.actor.observe(learner.weights, rollout, self.step.shards, settings)
        weights, so_far = self.watch_returns(weights, memory.returns, rollout, settings)
        count = jnp.where(active, due.gradient_steps, 0)
        # The loop may end at the last step that is due, so all later target updates follow it.
        leading = jnp.arange(len(due.target_updates)) < count
        before, after = (jnp.where(x, due.target_updates, 0) for x in (leading, active & ~leading))

        def update(loop: _LoopState, inputs: tuple[Array, Any]) -> tuple[_LoopState, Any]:
            index, (targets, noise) = inputs
            key = jax.random.fold_in(due.key, index)
            noise = self.noise(key, memory) if noise is None else noise
            loop = loop._replace(learner=self.update_target(loop.learner, targets, settings))
            wanted = (index < count) & (ring.size[0] > 0) if self.players else index < count
            draw = Draw(key, noise, wanted, due.written)
            loop, batch = self.update(loop, replay, ring, draw, settings)
            return loop, batch if record else None

        most = self.most_steps(rollout)
        gate = (lambda _, i: i < count) if self.cheap_gates or most.denominator > 1 else None
        start = _LoopState(learner._replace(weights=weights), tree, self.step.nothing())
        end, batches = scan(update, start, (before[:-1], due.noise), math.ceil(most), gate)
        learner = self.update_target(end.learner, after.sum(), settings)
        if not self.players:
            ring = ring._replace(cursor=memory.ring.cursor, size=memory.ring.size)
        batches = jax.tree.map(lambda x: x[None], batches)
        return learner, ReplayMemory(ring, end.priorities, so_far), end.sums, batches

    def watch_returns(
        self, weights: Weights, so_far: Array | None, rollout: Rollout, settings: Settings
    ) -> tuple[Weights, Array | None]:
        """Follow the streams' discounted returns, and widen the scale of rewards to the largest.

        A return goes on through a time limit, as a value does.
        """
        if weights.returns is None or so_far is None:
            return weights, so_far
        steps = rollout.reward, rollout.terminated, rollout.valid
        sums, so_far = returns.running_sums(*steps, so_far, settings["gamma"])
        moments = normalization.with_largest(weights.returns, sums, rollout.valid, self.step.shards)
        return weights._replace(returns=moments), so_far

    def report(self, due: ReplayDue, sums: StepSums) -> Report:
        targets = due.target_updates.sum() * self.agent.target_networks
        return Report(sums.steps, sums.samples, targets, self.step.tallies(sums))

    def as_stored(self, memory: ReplayMemory, rollout: Rollout) -> ReplayMemory:
        row_format = self.replay(rollout).format
        tables: Any = row_format.pack(row_format.unpack(memory.ring.tables))  # type: ignore[arg-type]
        return memory._replace(ring=memory.ring._replace(tables=tables))

    def moved_on(
        self, learner: Learner, memory: ReplayMemory, rollout: Rollout, steps: Array
    ) -> tuple[Learner, ReplayMemory]:
        clocks, _, _ = self.ticked(learner.extra.clocks, self.step.shards.sum(steps))
        ring = memory.ring if self.players else self.replay(rollout).moved_on(memory.ring, steps)
        learner = learner._replace(extra=learner.extra._replace(clocks=clocks))
        return learner, memory._replace(ring=ring)

    def target_share(self, count: Array, settings: Settings) -> Array:
        """How much of the target networks' own weights is left after `count` target updates."""
        return jnp.where(count > 0, (1 - settings["target_tau"]) ** count, 1.0)

    def update_target(self, learner: Learner, count: Array, settings: Settings) -> Learner:
        """Make `count` target updates."""
        if learner.extra.target is None:
            return learner
        kept = self.target_share(count, settings)
        target = kept * learner.extra.target + (1 - kept) * learner.weights.flat
        return learner._replace(extra=learner.extra._replace(target=target))

    def update(
        self, loop: _LoopState, replay: Replay, ring: Ring, draw: Draw, settings: Settings
    ) -> tuple[_LoopState, Minibatch]:
        """One gradient step on windows drawn from replay."""
        learner, tree, shards = loop.learner, loop.priorities, self.step.shards
        if tree is None:
            slots, importance = replay.draw(draw.noise, ring), None
        else:
            slots, probability = priorities.draw(draw.noise, tree)
            importance = priorities.importance(probability, settings["priority_beta"])
            importance = jnp.where(ring.size > 0, importance, 0) if self.players else importance
            importance /= jnp.maximum(shards.max(importance.max()), 1e-30)
        window = replay.window(ring, slots, 0, self.length + self.config.n_step - 1)
        mix = self.mix(draw.key, settings)
        if mix:
            window = window._replace(steps=mix.into(window.steps))
            importance = importance if importance is None else jnp.where(mix.columns, 1, importance)
        online, targets = self.targets(draw.key, learner, replay, ring, window, settings, mix)
        state = kept_state(online, shards.max(draw.wanted))
        learner, carry = learner._replace(state=state), online._carry

        steps, env, _, age = jax.tree.map(lambda x: x[: self.length], window)
        time = (draw.written - 1 - age) // replay.num_envs
        env += shards.index() * replay.num_envs
        env = jnp.where(mix.columns, -1, env) if mix else env
        batch = Minibatch(steps.obs, steps.first, carry, steps.valid & draw.wanted, env, time)
        samples = self.step.samples(targets, steps.obs, steps.advice)
        learner, sums, terms = self.step(learner, batch, samples, draw.key, settings, importance)
        if tree is not None:
            errors = jnp.abs(terms[PRIORITY_TERM])
            error = jax.vmap(masked_sum, 1)(errors, steps.valid) / steps.valid.sum(0)
            priority = (error + _LEAST_ERROR) ** settings["priority_alpha"]
            replayed = batch.valid[0] & ~mix.columns if mix else batch.valid[0]
            tree = priorities.update(tree, slots, priority, replayed)
        return _LoopState(learner, tree, loop.sums.plus(sums)), batch

    def mix(self, key: Array, settings: Settings) -> Mix | None:
        """Draw the demonstrations that take the place of some of a gradient step's windows."""
        data, shards = self.step.demonstrations, self.step.shards
        if data is None or REPLAY_SHARE not in settings:
            return None
        starts = data.starts(jax.random.fold_in(key, AGENT_KEYS - 2), self.windows)
        place = jnp.arange(self.windows) * shards.count + shards.index()
        columns = place < rounded(settings[REPLAY_SHARE] * self.windows * shards.count)
        return Mix(data, starts, columns)

    def burn_in(self, weights: Weights, replay: Replay, ring: Ring, window: Window) -> Array:
        """The carry at a window's start: the stored one, refreshed if the steps before are held."""
        stored, length = window.steps.carry[0], self.config.burn_in
        if not length:
            return stored
        before = replay.window(ring, window.slot[0], -length, length).steps
        _, carries = self.actor.unroll(weights, before.obs, before.first, before.carry[0])
        return select(before.valid.all(0), carries[-1], stored)

    def batch(
        self,
        replay: Replay,
        ring: Ring,
        window: Window,
        settings: Settings,
        mix: Mix | None = None,
        scale: Moments | None = None,
    ) -> Batch:
        """What an agent's targets are given. `window` has `n_step - 1` more steps than that."""
        steps, n = window.steps, self.config.n_step
        reward = steps.reward if scale is None else normalization.scaled_reward(scale, steps.reward)
        reward *= self.config.reward_scale
        ends = steps.done
        if n > 1:  # a resumed run may have started its envs anew in the middle of an episode
            ends |= jnp.pad((steps.first & steps.valid)[1:], ((0, 1), (0, 0)))
        total, discount, last = returns.n_step_returns(
            reward, steps.terminated, ends, steps.valid, settings["gamma"], n
        )

        def at_last(x: Array) -> Array:
            return x if n == 1 else x[last, jnp.arange(last.shape[1])]

        next_obs = (
            steps.next_obs if n == 1 else replay.steps(ring, at_last(window.slot))[0].next_obs
        )
        if mix and n > 1:
            next_obs = mix.chosen(jax.tree.map(at_last, steps.next_obs), next_obs)
        own = steps if n == 1 else jax.tree.map(lambda x: x[: self.length], steps)
        before = Predecessors(steps.obs, steps.first, at_last)
        return Batch(
            Observations._of(self.actor, own.obs, own.first),
            own.action,
            total,
            discount,
            Observations._after(self.actor, next_obs, last.shape, before),
            own.done,
            own.valid,
            self.step.shards,
        )

    def targets(
        self,
        key: Array,
        learner: Learner,
        replay: Replay,
        ring: Ring,
        window: Window,
        settings: Settings,
        mix: Mix | None = None,
    ) -> tuple[Networks, dict[str, Any]]:
        """Return the online networks, with their carry at each window's start, and the targets."""
        batch, both = (
            self.batch(replay, ring, window, settings, mix, learner.weights.returns),
            [learner.weights],
        )
        if learner.extra.target is not None:
            both.append(learner.weights._replace(flat=learner.extra.target))
        carries = [self.burn_in(weights, replay, ring, window) for weights in both]
        if mix:
            shown = (
                mix.data.carry(self.actor, weights, mix.starts, self.length) for weights in both
            )
            carries = [select(mix.columns, *pair) for pair in zip(shown, carries, strict=True)]
        key = jax.random.fold_in(key, AGENT_KEYS)
        scope = CallScope(key, batch.valid, self.step.shards, learner.state)
        online, *copies = (
            Networks(self.actor, *x, None, scope) for x in zip(both, carries, strict=True)
        )
        target: Any = copies[0] if copies else None
        if target is not None:
            target.state = online.state
        return online, self.agent.targets(online, target, batch, key, settings)
