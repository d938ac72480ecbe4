"""The rollout kernel: a policy and an environment's own step in one loop, on chip.

A block takes 16 envs through every step, and reads the weights once.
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

ENVS = backend.SMALLEST_PRODUCT  # in a block
MOST_FEATURES = 128
MOST_WORDS = 256  # of one env's state
_WEIGHTS_PER_WARP = 6144  # they stay in registers, two to each
_SUBJECT = "the environment's step"


class _Plan(NamedTuple):
    activation: str
    steps: int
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
    plan = _plan(program, activation, steps)
    mlp.check_input(tower, len(plan.features.lanes))
    reads = plan.observe.reads | plan.advance.reads
    inputs = _Inputs(
        tower,
        lanes.source(state, state_words, reads),
        lanes.source(xs, x_words, reads),
        lanes.source(
            (free, constants, program.captured), (shared_words, program.captured_words), reads
        ),
    )
    shapes = lanes.sink(successor, (envs,)), lanes.sink(record, (steps, envs))
    warps = 1 if (weights := mlp.padded_weights(tower)) <= _WEIGHTS_PER_WARP else 4
    warps = 8 if weights > 4 * _WEIGHTS_PER_WARP else warps
    last, records = backend.launch(_kernel(plan), inputs, shapes, (-(-envs // ENVS),), warps)
    return lanes.assemble(successor, (envs,), last), lanes.assemble(record, (steps, envs), records)


def _plan(program: lanes.Program, activation: str, steps: int) -> _Plan:
    state, heads, *_ = program.arguments
    features, successor, record = program.results
    if len(features.lanes) > MOST_FEATURES:
        raise Unsupported(
            f"the rollout kernel takes observations of up to {MOST_FEATURES} numbers, "
            f"not {len(features.lanes)}"
        )
    if (words := len(lanes.lanes_of(state))) > MOST_WORDS:
        raise Unsupported(
            f"the rollout kernel takes states of up to {MOST_WORDS} numbers, not {words}"
        )
    before, after = (jax.tree.map(lambda w: f"{w.dtype}{w.shape}", s) for s in (state, successor))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise Unsupported(f"{_SUBJECT} changes the type of its state from {before} to {after}")
    return _Plan(
        activation,
        steps,
        lanes.lanes_of(state),
        heads,
        features,
        lanes.lanes_of(successor),
        lanes.Schedule(features, "the observation"),
        lanes.Schedule((successor, record), _SUBJECT),
    )


def _kernel(plan: _Plan) -> Callable:
    def rollout(block: tuple[Array], inputs: _Inputs, outputs: tuple[lanes.Port, ...]) -> None:
        envs, reads = Span(block[0] * ENVS, ENVS), plan.observe.reads | plan.advance.reads
        policy = _policy(plan, inputs.tower)
        shared, start = inputs.shared.read(reads), inputs.state.read(reads, envs)

        def step(t: Array, state: list[Array]) -> list[Array]:
            values = shared | dict(zip(plan.state, state, strict=True))
            values |= inputs.xs.read(reads, t, envs)
            values = plan.advance.run(values | policy(values), (ENVS,))
            outputs[1].write(values, t, envs)
            return [values[lane] for lane in plan.successor]

        state = [
            start[lane] if lane in reads else jnp.zeros(ENVS, successor.dtype)
            for lane, successor in zip(plan.state, plan.successor, strict=True)
        ]
        state = lax.fori_loop(0, plan.steps, step, state)
        outputs[0].write(dict(zip(plan.successor, state, strict=True)), envs)

    return rollout


def _policy(plan: _Plan, refs: Tower) -> Callable[[lanes.Values], lanes.Values]:
    """Load the tower, and return the function from the state's lanes to those of the heads."""
    hidden = [mlp.load_layer(layer) for layer in refs.hidden]
    heads = {name: mlp.load_layer(head) for name, head in refs.heads.items()}

    def to_operand(x: Array) -> Operand:
        return narrow_rows([x])[0]

    def policy(state: lanes.Values) -> lanes.Values:
        observed = plan.observe.run(state, (ENVS,))
        x = to_operand(mlp.from_columns([observed[lane] for lane in plan.features.lanes]))
        last = mlp.forward(hidden, plan.activation, x, to_operand)[-1].output
        values: lanes.Values = {}
        for name, head in heads.items():
            results = mlp.columns(mlp.linear(head, last), head.width)
            values.update(zip(plan.heads[name].lanes, results, strict=True))
        return values

    return policy
