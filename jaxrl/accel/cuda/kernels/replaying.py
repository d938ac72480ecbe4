"""The replay kernels: a block of an off-policy agent's iterations in one launch.

One block of threads takes one member. It acts, steps the envs, draws from replay, makes the targets
and the gradient steps, and updates the target network (`src/replay.cuh`). Axes: `K` iterations, `T`
steps, `N` envs, `U` gradient steps of an iteration, `B` samples of a gradient step, `S` settings.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda.kernels import acting, costs, passes
from jaxrl.accel.cuda.kernels.acting import EnvLoop
from jaxrl.accel.cuda.kernels.assembly import Kernel, Later
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.gradients import SampleLoss, add_loss
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.accel.cuda.kernels.network import FlatNetwork, blocks
from jaxrl.accel.cuda.kernels.translation import one_of, word_count
from jaxrl.accel.cuda.kernels.updating import SplitOptimizer
from jaxrl.accel.cuda.kernels.wide import WARPS, WideLayout

_NARROW = ("tiles.cuh", "narrow.cuh", "gradient.cuh", "owned.cuh", "replay.cuh", "narrow_replay.cu")
_WIDE = ("tiles.cuh", "wide.cuh", "wide_gradient.cuh", "replay.cuh", "wide_replay.cu")


class ForwardPass(NamedTuple):
    """A call of the network that an agent's targets need."""

    on_next: bool  # it reads a sample's successor, and not its observation
    by_target: bool  # it has the target network's weights


class Drawn(NamedTuple):
    """All that a function of one drawn sample reads. It must gather from the first two."""

    replay: Any  # as it was before the block
    records: Any  # [K * T, N, ...] of the block's own steps so far
    position: Array  # the iteration's row of `ReplaySchedule.position`
    noise: Array  # the sample's word of `ReplaySchedule.noise`
    settings: Array  # [S]


class ReplayLearning(NamedTuple):
    """How an agent learns from one sample."""

    features: Callable[[Drawn, bool], Any]  # the network's input: if true, that of the successor
    forward_passes: tuple[ForwardPass, ...]
    targets: Callable[[Drawn, list[dict[str, Array]]], Any]  # from those passes' outputs
    loss: SampleLoss  # it takes what `targets` returned, and the settings
    descend: Callable[..., tuple[Array, Any]]  # as for `update`, with the settings last
    # If an iteration's position depends on its steps: from the replay, the records, the previous
    # position and the planned one, to the true one.
    locate: Callable[[Any, Any, Array, Array], Array] | None


class ReplaySchedule(NamedTuple):
    """What each of a block's iterations is to do."""

    settings: Array  # [K, S]
    draws: Any  # [K * T, N, ...] for the envs' steps
    due: Array  # [K] gradient steps
    kept: Array  # [K, U + 1] the target's own share in its update before each step, and after all
    noise: Array  # [K, U, B] a word for each sample
    position: Array  # [K + 1, P] where replay stands at first, and after each iteration's steps
    mean_due: float  # the gradient steps of an iteration in the long run


class ReplayState(NamedTuple):
    """What the iterations change."""

    weights: Array
    optimizer: Any
    target: Array
    envs: Any  # [N, ...]


def replay_block(
    network: FlatNetwork,
    gpu: TargetGPU,
    loop: EnvLoop,
    learning: ReplayLearning,
    start: ReplayState,
    replay: Any,
    schedule: ReplaySchedule,
    count: Array,
) -> tuple[ReplayState, Any, Array, Array]:
    """Run the first `count` iterations of a `schedule`. Nothing stops it, and it only reads replay.

    Returns:
        The state after them, the records of `loop.step` `[K * T, N, ...]`, each iteration's sums
        `[K, terms + 1]`, and the true positions. The sums are of the loss's terms and then of the
        gradients' norms, and are NaN if a weight is not finite. The rows of iterations that did
        not run hold anything.
    """
    acting.check_state(start.envs)
    if (words := word_count(replay)) >= 2**31:
        raise Unsupported(f"this kernel takes a replay of under 2**31 numbers, not {words:,}")
    arguments = network, loop, learning, start, replay, schedule, count
    if is_narrow(network) and len(network.towers) == 1 and acting.suits_a_thread(start.envs):
        with contextlib.suppress(Unsupported):  # the env's step, or the weights, may be too large
            return _narrow(_ReplayKernel(*arguments, team=False), network, gpu)
    layout = WideLayout(network, backward=True)
    if network.free:
        raise Unsupported("with these layers, this kernel takes a network with no learned vectors")
    return _wide(_ReplayKernel(*arguments, team=True), layout, network.inputs, gpu)


class _ReplayKernel:
    """What both layouts share: the translated functions and the buffers."""

    def __init__(
        self,
        network: FlatNetwork,
        loop: EnvLoop,
        learning: ReplayLearning,
        start: ReplayState,
        replay: Any,
        schedule: ReplaySchedule,
        count: Array,
        *,
        team: bool,
    ) -> None:
        kernel = self.kernel = Kernel("wide_replay", *_WIDE) if team else Kernel("replay", *_NARROW)
        steps, self.envs = jax.tree.leaves(schedule.draws)[0].shape[:2]
        iterations, updates, self.batch = schedule.noise.shape
        self.settings = one_of(schedule.settings, 1)
        self.work = costs.ReplayWork(steps // iterations, self.envs, schedule.mean_due, self.batch)

        features, step = acting.add_env(
            kernel, network, loop, start.envs, schedule.draws, team=team
        )
        kernel.packed("draws", schedule.draws, 2, step.reads[2])
        self._envs = kernel.table("envs", start.envs, 1, written=True)
        self._records = kernel.new_table("records", step.results[1], steps, self.envs)
        kernel.table("replay", replay, 0)
        records = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((steps, self.envs, *x.shape), x.dtype), step.results[1]
        )
        position, noise = one_of(schedule.position, 1), one_of(schedule.noise, 3)
        drawn = Drawn(one_of(replay), records, position, noise, self.settings)
        arena = self._add_learning(network, learning, drawn, team)
        self.arena = max(arena, features.array_bytes, step.array_bytes)

        self.optimizer = SplitOptimizer(start.weights, start.optimizer)
        self.optimizer.add_to(kernel, learning.descend, self.settings)
        arrays = [*self.optimizer.arrays, start.target]
        kernel.inputs(before=arrays, count=count, settings=schedule.settings, due=schedule.due)
        kernel.inputs(kept=schedule.kept, noise=schedule.noise)
        self._position = kernel.in_place("position", [schedule.position])
        self._after = kernel.in_place("after", one_of(arrays))
        self._sums: Later = kernel.output("sums", (iterations, self.terms + 1))
        kernel.define(ITERATIONS=iterations, STEPS=steps // iterations, UPDATES=updates)
        kernel.define(WIDTH=self.batch, SETTINGS=self.settings.size, POSITION=position.size)

    def _add_learning(
        self, network: FlatNetwork, learning: ReplayLearning, drawn: Drawn, team: bool
    ) -> int:
        """Translate the functions of a sample. Returns the bytes that a team needs for them."""
        kernel, looks, arena = self.kernel, learning.forward_passes, 0
        for name, on_next in (("Obs", False), ("NextObs", True)):

            def features(*sample: Any, on_next: bool = on_next) -> Array:
                return network.flat_features(learning.features(Drawn(*sample), on_next))

            made = kernel.function(
                name, "a draw from replay", features, *drawn, team=team, tables=2
            )
            arena = max(arena, made.array_bytes)

        def targets(*sample: Any) -> Any:
            return learning.targets(Drawn(*sample[:-1]), list(map(network.named, sample[-1])))

        def share(outputs: Any, fields: Any, settings: Array) -> tuple[Array, list[Array]]:
            value, terms = learning.loss(outputs, fields, settings)
            return value * (1 / self.batch), terms

        outputs = [network.raw_outputs] * len(looks)
        made = kernel.function("Targets", "the target", targets, *drawn, outputs, tables=2)
        self.field_words = word_count(made.results)
        self.terms = add_loss(kernel, network, share, made.results, drawn.settings)
        locate, examples = learning.locate, (*drawn[:3], drawn.position)
        kernel.function(
            "Locate", "replay", locate or (lambda *given: given[-1]), *examples, tables=2
        )
        kernel.define(
            LOCATES=locate is not None,
            LOOKS=len(looks),
            BY_TARGET=sum(look.by_target << i for i, look in enumerate(looks)),
            ON_NEXT=sum(look.on_next << i for i, look in enumerate(looks)),
        )
        return arena

    def results(self) -> tuple[ReplayState, Any, Array, Array]:
        """What `replay_block` returns, once the kernel has been launched."""
        *arrays, target = self._after()
        state = ReplayState(*self.optimizer.after(arrays), target, self._envs())
        return state, self._records(), self._sums(), self._position()[0]


def _narrow(parts: _ReplayKernel, network: FlatNetwork, gpu: TargetGPU) -> Any:
    kernel, layout = parts.kernel, NarrowLayout(network)
    fields, step_words = (
        4 * blocks(n, 4) for n in (network.inputs + parts.field_words, parts.settings.size)
    )
    sizes = passes.WordCounts(fields, step_words, parts.terms, kernel.constant_words)
    kernel.define(FIELDS=sizes.fields, STEP_WORDS=sizes.step_words, GATHERS=False)
    own_bytes = layout.tower_bytes + 4 * layout.workspace_bytes(32) + 32

    def shape_in(device: TargetGPU) -> passes.PassShape:
        return passes.choose(
            layout, device, sizes, parts.batch, len(parts.optimizer.arrays), own_bytes
        )

    shape = shape_in(gpu)
    # A block mostly waits for its own results, so it pays to fit two of them on a processor.
    with contextlib.suppress(Unsupported):
        half = shape_in(gpu.halved)
        if gpu.members > gpu.processors and half.rows == shape.rows and not half.spilled:
            shape = half
    kernel.loses = costs.of_narrow_replay(gpu, parts.work, shape.rows)
    passes.launch(kernel, layout, shape, parts.batch, 1)
    return parts.results()


def _wide(parts: _ReplayKernel, layout: WideLayout, inputs: int, gpu: TargetGPU) -> Any:
    kernel, terms, numbers = parts.kernel, parts.terms, layout.sum_numbers(parts.terms)
    alone = dataclasses.replace(gpu, members=gpu.processors)
    rows = layout.rows_for(alone, max(parts.batch, parts.envs), parts.arena, terms)
    kernel.loses = costs.of_wide_replay(gpu, parts.work, rows, numbers, inputs)
    acting_rows = min(rows, max(WARPS, 1 << (parts.envs - 1).bit_length()))
    kernel.define(SUM_NUMBERS=numbers, ACTING_ROWS=acting_rows)
    kernel.common("places", layout.places)
    kernel.common("mirrors", layout.mirrors)
    kernel.output("work", (len(parts.optimizer.arrays) + 2, numbers))
    kernel.output("matrices", (layout.packed_numbers + layout.matrix_numbers,), jnp.float16)
    layout.launch(kernel, None, 1, rows=rows, arena=parts.arena, terms=terms)
    return parts.results()
