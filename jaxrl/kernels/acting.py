"""The rollout kernel: a policy and an environment's own step in one loop, on chip.

A block takes its envs through every step, and reads the weights once. Triton divides a chain of
products among warps by rows only, so a block has one warp for every 16 envs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels import backend, lanes, mlp
from jaxrl.kernels.backend import Span
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.mlp import Tower
from jaxrl.kernels.precision import Operand, narrow_rows

MOST_FEATURES = 128
MOST_WORDS = 256  # of one env's state
_WEIGHTS_FOR_ONE_WARP = 7168  # they fit its registers; four warps read them from shared memory
STEP = "the environment's step"


class _Plan(NamedTuple):
    activation: str
    steps: int
    envs: int  # in a block
    state: list[lanes.Lane]
    heads: dict[str, lanes.Words]
    features: lanes.Words
    successor: list[lanes.Lane]
    observe: lanes.Schedule
    advance: lanes.Schedule


class _Inputs(NamedTuple):
    tower: Tower
    state: lanes.Port
    xs: lanes.Port
    shared: lanes.Port


def rollout(
    tower: Tower,
    free: dict[str, Array],
    activation: str,
    features: Callable[[Any, Any], Array],
    step: Callable[[Any, dict[str, Array], Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    constants: Any,
) -> tuple[Any, Any]:
    """Scan `state` [N, ...] over `xs` [T, N, ...]; return the last state and records [T, N, ...].

    For each env and step, `outputs` holds the tower's heads on `features(state, constants)`,
    flattened, and the vectors in `free`. Then `state, record = step(state, outputs, x, constants)`.
    """
    mlp.check([tower], free, activation)
    if not jax.tree.leaves(xs):
        raise Unsupported("a rollout takes its length from its per-step inputs, and has none")
    steps, envs = jax.tree.leaves(xs)[0].shape[:2]

    def one_step(state: Any, heads: dict, x: Any, free: dict, constants: Any) -> Any:
        observed = jnp.ravel(features(state, constants)).astype(jnp.float32)
        return observed, *step(state, heads | free, x, constants)

    examples = lanes.one_of(state, 1), mlp.output_shapes([tower]), lanes.one_of(xs, 2)
    program = lanes.trace(one_step, *examples, *lanes.one_of((free, constants)))
    state_words, _, x_words, *shared_words = program.arguments
    _, successor, record = program.results
    warps = 1 if mlp.padded_weights(tower) <= _WEIGHTS_FOR_ONE_WARP else 4
    plan = _plan(program, activation, steps, warps * backend.SMALLEST_PRODUCT)
    mlp.check_input(tower, len(plan.features.lanes))
    reads = plan.observe.reads | plan.advance.reads
    inputs = _Inputs(
        tower,
        lanes.source(state, state_words, reads, (envs,)),
        lanes.source(xs, x_words, reads, (steps, envs)),
        lanes.source(
            (free, constants, program.captured), (shared_words, program.captured_words), reads
        ),
    )
    shapes = lanes.sink(successor, (envs,)), lanes.sink(record, (steps, envs))
    needs = backend.Resources(warps, mlp.shared_bytes([tower]))
    last, records = backend.launch(_kernel(plan), inputs, shapes, (-(-envs // plan.envs),), needs)
    return lanes.assemble(successor, (envs,), last), lanes.assemble(record, (steps, envs), records)


def check_state(state: Any, successor: Any) -> None:
    """Raise `Unsupported` unless a kernel's loop can carry an env's state, given as `Words`."""
    if (words := len(lanes.lanes_of(state))) > MOST_WORDS:
        raise Unsupported(
            f"the rollout kernel takes states of up to {MOST_WORDS} numbers, not {words}"
        )
    before, after = (jax.tree.map(lambda w: f"{w.dtype}{w.shape}", s) for s in (state, successor))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise Unsupported(f"{STEP} changes the type of its state from {before} to {after}")


def _plan(program: lanes.Program, activation: str, steps: int, envs: int) -> _Plan:
    state, heads, *_ = program.arguments
    features, successor, record = program.results
    if len(features.lanes) > MOST_FEATURES:
        raise Unsupported(
            f"the rollout kernel takes observations of up to {MOST_FEATURES} numbers, "
            f"not {len(features.lanes)}"
        )
    check_state(state, successor)
    return _Plan(
        activation,
        steps,
        envs,
        lanes.lanes_of(state),
        heads,
        features,
        lanes.lanes_of(successor),
        lanes.Schedule(features, "the observation"),
        lanes.Schedule((successor, record), STEP),
    )


def _kernel(plan: _Plan) -> Callable:
    def rollout(block: tuple[Array], inputs: _Inputs, outputs: tuple[lanes.Port, ...]) -> None:
        envs, tower = Span(block[0] * plan.envs, plan.envs), mlp.load(inputs.tower)
        reads = plan.observe.reads | plan.advance.reads
        shared, start = inputs.shared.read(reads), inputs.state.read(reads, envs)

        def step(t: Array, state: list[Array]) -> list[Array]:
            values = shared | dict(zip(plan.state, state, strict=True))
            values |= inputs.xs.read(reads, t, envs)
            values = plan.advance.run(values | _policy(plan, tower, values), (plan.envs,))
            outputs[1].write(values, t, envs)
            return [values[lane] for lane in plan.successor]

        state = [
            start[lane] if lane in reads else jnp.zeros(plan.envs, successor.dtype)
            for lane, successor in zip(plan.state, plan.successor, strict=True)
        ]
        state = lax.fori_loop(0, plan.steps, step, state)
        outputs[0].write(dict(zip(plan.successor, state, strict=True)), envs)

    return rollout


def _policy(plan: _Plan, tower: mlp.LoadedTower, state: lanes.Values) -> lanes.Values:
    observed = plan.observe.run(state, (plan.envs,))
    x = _by_env(mlp.from_columns([observed[lane] for lane in plan.features.lanes]))
    return mlp.outputs(tower, mlp.forward(tower, plan.activation, x, _by_env)[-1], plan.heads)


def _by_env(x: Array) -> Operand:
    return narrow_rows([x])[0]
