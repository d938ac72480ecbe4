"""The replay regime in the form that the replay kernel takes: as functions of one drawn sample.

They are the regime's own draw, window and n-step return, and the agent's own targets and loss.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.kernels import Drawn, ForwardPass
from jaxrl.accel.cuda.stages.mlp import flat_network
from jaxrl.core.control import select
from jaxrl.core.rows import merge_axes
from jaxrl.core.types import Learner, Outputs, Rollout, Settings, Weights
from jaxrl.learn.batch import Batch, Observations
from jaxrl.learn.replay.buffer import Replay, Ring
from jaxrl.learn.replay.regime import ReplayDue, ReplayMemory, ReplayRegime
from jaxrl.learn.updates import StepSums


class _Position(NamedTuple):
    """Where replay stands after an iteration of a block."""

    cursor: Array
    size: Array
    written: Array  # the steps that the block has added
    # These two depend on where episodes begin, so only the kernel can work them out.
    frames: Array  # that the block has added
    lost: Array  # as in `Ring`


class BlockResult(NamedTuple):
    """What some of a block's `K` iterations have done."""

    learner: Learner
    envs: Any  # [N, ...]
    records: Any  # [K * T, N, ...]
    sums: StepSums  # [K, ...]
    lost: Array  # [K] as in `Ring`, after each iteration


@dataclasses.dataclass(frozen=True)
class KernelReplay:
    """A block's gradient steps and target updates, in one kernel with the envs' steps."""

    regime: ReplayRegime
    gpu: kernels.TargetGPU

    def __post_init__(self) -> None:
        config = self.regime.config
        declined = {
            "prioritised replay": config.prioritized,
            "normalised observations": config.normalize_observations,
            "normalised rewards": config.normalize_rewards,
            "an agent without target networks": not self.regime.agent.target_networks,
            "an agent's own state": self.regime.step.first_state(),
            "a network with a core": self.regime.actor.carry_size,
            "replay in host memory": self.regime.host,
            "runtime.env_shards": self.regime.step.shards.count > 1,
        }
        for what in filter(declined.get, declined):
            raise kernels.Unsupported(f"this kernel does not take {what}")

    def run(
        self,
        named: Callable[[Array], Settings],
        obs_of: Callable[[Any], Any],
        step: Callable[..., Any],
        shapes: Rollout,
        learner: Learner,
        memory: ReplayMemory,
        envs: Any,
        values: Array,
        draws: Any,
        due: ReplayDue,
        count: Array,
    ) -> BlockResult:
        """Run the first `count` of `K` iterations, and leave replay as it is.

        Args:
            named: Gives the settings by name, from one row of `values`.
            obs_of: Gives the observation in one env's state.
            step: One env's `(state, outputs, draw) -> (state, record)`. A record is a tuple that
                starts with the step as a `Rollout`.
            shapes: Those of an iteration's rollout.
            learner: As it is before the first iteration.
            memory: Likewise.
            envs: Likewise, each env's state `[N, ...]`.
            values: The settings `[K, S]`.
            draws: For each step of each env, `[K * T, N, ...]`.
            due: From the regime's `plan`, `[K, ...]`.
            count: How many iterations to run.
        """
        regime, weights, ring = self.regime, learner.weights, memory.ring
        if due.noise is None:
            raise kernels.Unsupported("an iteration draws too many samples for this kernel")
        reader = _SampleReader(regime, regime.replay(shapes), shapes, weights, named)
        kept = regime.target_share(due.target_updates, named(values.T[..., None]))
        position = _positions(reader.replay, ring, due, len(values) * shapes.valid.size)
        mean_due = float(shapes.valid.size / regime.config.update_period)
        planned = values, draws, due.gradient_steps, kept, due.noise, position, mean_due
        end, records, terms, position = kernels.replay_block(
            flat_network(regime.actor),
            self.gpu,
            kernels.EnvLoop(lambda env: regime.actor.features(weights, obs_of(env)), step),
            reader.learning(values[0], may_lose=ring.lost is not None),
            kernels.ReplayState(weights.flat, learner.optimizer, learner.extra.target, envs),
            ring,
            kernels.ReplaySchedule(*planned),
            count,
        )
        extra = learner.extra._replace(target=end.target)
        learner = Learner(weights._replace(flat=end.weights), end.optimizer, extra)
        sums = StepSums(due.gradient_steps, due.gradient_steps * regime.windows, terms)
        return BlockResult(learner, end.envs, records, sums, _Position(*position[1:].T).lost)

    def remember(self, memory: ReplayMemory, steps: Rollout, lost: Array) -> ReplayMemory:
        """Write a block's valid steps to replay, whose cursor and size stay as they were.

        `lost` is that of the `BlockResult`, with zeros for the iterations that do not count.
        """
        ring, _ = self.regime.replay(steps).write(memory.ring, steps)
        if ring.most_lost is not None:
            ring = ring._replace(most_lost=jnp.maximum(ring.most_lost, lost.max()))
        return memory._replace(ring=ring._replace(cursor=memory.ring.cursor, size=memory.ring.size))


def _positions(replay: Replay, ring: Ring, due: ReplayDue, steps: int) -> Array:
    """Each `_Position` of a block of up to so many `steps`, after that of its start."""
    frames, count = replay.frames, jnp.cumsum(jnp.pad(due.written, (1, 0)))
    if frames and ring.lost is not None and 2 * steps > frames.steps + frames.episodes:
        raise kernels.Unsupported(
            f"this kernel needs room in replay for the {2 * steps:,} observations of a block"
        )
    moved, lost = replay.moved_on(ring, count), 0 if ring.lost is None else ring.lost
    return jnp.stack(jnp.broadcast_arrays(moved.cursor, moved.size, count, 0, lost), 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ReplayInBlock(Replay):
    """Replay as it would be if the first `count` of a block's steps had been written."""

    block: Rollout  # [K * T * N, ...]
    count: Array

    def steps(self, ring: Ring, slots: Array) -> tuple[Rollout, Array]:
        number = self.count - 1 - (ring.cursor - 1 - slots) % self.capacity
        own = jax.tree.map(
            lambda x: x.at[jnp.maximum(number, 0)].get(mode="promise_in_bounds"), self.block
        )
        return select(number >= 0, (own, number % self.num_envs), super().steps(ring, slots))


class _GivenNetworks:
    """Stands for `Networks` in an agent's targets, with outputs that the kernel has computed."""

    def __init__(
        self, batch: Batch, by_target: bool, outputs: Callable[[ForwardPass], Outputs]
    ) -> None:
        self._batch, self._by_target, self._outputs = batch, by_target, outputs

    def __call__(self, obs: Any) -> Outputs:
        for on_next, own in ((False, self._batch.obs), (True, self._batch.next_obs)):
            if obs is own or obs is own.raw:
                return dict(self._outputs(ForwardPass(on_next, self._by_target)))
        raise kernels.Unsupported(
            "this kernel takes targets that call the network only on batch.obs and batch.next_obs"
        )

    def __getitem__(self, name: str) -> _GivenNetworks:
        return self  # the agent has only one


@dataclasses.dataclass(frozen=True)
class _SampleReader:
    """The functions of one sample. Within them it is a batch `[1, 1]`."""

    regime: ReplayRegime
    replay: Replay
    shapes: Rollout  # of an iteration
    weights: Weights
    named: Callable[[Array], Settings]

    def learning(self, values: Array, *, may_lose: bool) -> kernels.ReplayLearning:
        """`values` is an example of the settings. Replay `may_lose` steps for want of frames."""
        update, passes = self.regime.step.updates[0], self._forward_passes(values)

        def features(drawn: Drawn, on_next: bool) -> Any:
            batch = self._batch(drawn)
            obs = _first((batch.next_obs if on_next else batch.obs).raw)
            return self.regime.actor.features(self.weights, obs)

        def targets(drawn: Drawn, outputs: list[Outputs]) -> Any:
            given = dict(zip(passes, jax.tree.map(lambda x: x[None, None], outputs), strict=True))
            unread = jax.random.key(0)
            return _first(
                self._samples(self._batch(drawn), given.__getitem__, unread, drawn.settings)
            )

        def loss(outputs: Outputs, sample: Any, values: Array) -> tuple[Array, list[Array]]:
            value, terms = update.loss.on_outputs(outputs, sample, self.named(values))
            return value, [terms[name] for name in update.terms]

        def descend(weight: Array, state: Any, gradient: Array, norm: Array, values: Array) -> Any:
            return update.move(weight, state, gradient, norm, self.named(values))

        locate = self._locate if may_lose else None
        return kernels.ReplayLearning(features, passes, targets, loss, descend, locate)

    def _batch(self, drawn: Drawn) -> Batch:
        at, ring = _Position(*drawn.position), drawn.replay
        lost = None if ring.lost is None else at.lost[None]
        ring = ring._replace(cursor=at.cursor[None], size=at.size[None], lost=lost)
        block = merge_axes(drawn.records[0]._replace(valid=None))
        replay = _ReplayInBlock(**vars(self.replay), block=block, count=at.written)
        slots = replay.draw(drawn.noise[None], ring)
        window = replay.window(ring, slots, 0, self.regime.config.n_step)
        return self.regime.batch(replay, ring, window, self.named(drawn.settings))

    def _locate(self, ring: Any, records: Any, previous: Array, planned: Array) -> Array:
        """Complete an iteration's `_Position`, with the steps that its frames have cost."""
        before, after, frames = _Position(*previous), _Position(*planned), self.replay.frames
        assert frames is not None
        new = before.written + jnp.arange(self.shapes.valid.size)
        first = merge_axes(records[0].first).at[new].get(mode="promise_in_bounds")
        added = before.frames + frames.added(new < after.written, first).sum()
        moved = ring.frames._replace(cursor=ring.frames.cursor + added)

        def oldest_is_lost(held: Array) -> Array:
            slot = (after.cursor - held) % self.replay.capacity
            *_, numbers = self.replay.format.take(ring.tables, slot)
            return (held > after.written) & ~frames.are_intact(moved, numbers)

        held = jnp.minimum(before.size - before.lost + after.written - before.written, after.size)
        held = lax.while_loop(oldest_is_lost, lambda held: held - 1, held)
        return jnp.stack(after._replace(frames=added, lost=after.size - held))

    def _samples(
        self, batch: Batch, outputs: Callable[[ForwardPass], Outputs], key: Array, values: Array
    ) -> dict[str, Any]:
        networks: Any = (_GivenNetworks(batch, by_target, outputs) for by_target in (False, True))
        online, target = networks
        targets = self.regime.agent.targets(online, target, batch, key, self.named(values))
        return self.regime.step.samples(targets, batch.obs.raw)

    def _forward_passes(self, values: Array) -> tuple[ForwardPass, ...]:
        """List the passes that the agent's targets make, or decline them if they read others."""
        actor, passes = self.regime.actor, set[ForwardPass]()
        network = flat_network(actor)

        def between_others(own: Any, other: Any, key: Array, values: Array) -> Any:
            steps, discount, raw = jax.tree.map(lambda a, b: jnp.stack([b, a, b])[None], own, other)

            def outputs(asked: ForwardPass) -> Outputs:
                passes.add(asked)
                return jax.vmap(jax.vmap(network.named))(raw)

            obs, next_obs = (
                Observations._of(actor, x, steps.first) for x in (steps.obs, steps.next_obs)
            )
            fields = steps.action, steps.reward, discount, next_obs, steps.done, steps.valid
            samples = self._samples(
                Batch(obs, *fields, self.regime.step.shards), outputs, key, values
            )
            return jax.tree.map(lambda x: x[0, 1], samples)

        step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), self.shapes)
        sample = step, step.reward, network.raw_outputs
        _, others, key, _ = kernels.arguments_read(
            "the target", between_others, sample, sample, jax.random.key(0), values
        )
        if others or key:
            culprit = "the other samples of its batch" if others else "random numbers"
            raise kernels.Unsupported(f"this kernel does not take a target that reads {culprit}")
        return tuple(sorted(passes))


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0, 0], tree)
