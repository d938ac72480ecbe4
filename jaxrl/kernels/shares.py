"""Differentiate a loss of one sample, and divide the work among a network's towers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.kernels import lanes, mlp
from jaxrl.kernels.mlp import Tower

Loss = Callable[[dict[str, Array], Any, dict[str, Array]], tuple[Array, dict[str, Array]]]


class Share(NamedTuple):
    """The part of the differentiated loss that one tower's blocks compute."""

    cotangents: dict[str, lanes.Words]  # of its heads
    free: dict[str, lanes.Words]  # cotangents too
    aux: dict[str, lanes.Words]
    schedule: lanes.Schedule
    towers: list[int]  # those that must run forward: its own, and any other that it reads


def differentiate(
    loss: Loss, towers: Sequence[Tower], free: dict[str, Array], samples: Any, settings: Any
) -> lanes.Program:
    """From `(heads, free, sample, settings, weight)` to the first two's cotangents and the aux."""

    def weighted(heads: dict, free: dict, sample: Any, settings: Any, weight: Array) -> Any:
        value, aux = loss(heads | free, sample, settings)
        return weight * value, aux

    def differentiated(*arguments: Any) -> Any:
        gradients, aux = jax.grad(weighted, (0, 1), has_aux=True)(*arguments)
        return *gradients, aux

    examples = lanes.one_of(free), lanes.one_of(samples, 1), lanes.one_of(settings)
    weight = jax.ShapeDtypeStruct((), jnp.float32)
    return lanes.trace(differentiated, mlp.output_shapes(towers), *examples, weight)


def divide(program: lanes.Program, towers: Sequence[Tower]) -> list[Share]:
    """Each free cotangent and aux value goes to the last tower that it reads."""
    cotangents, free, aux = program.results
    heads = [lanes.lanes_of([program.arguments[0][name] for name in t.heads]) for t in towers]

    def read_by(schedule: lanes.Schedule) -> list[int]:
        return [i for i, own in enumerate(heads) if not schedule.reads.isdisjoint(own)]

    def owner(result: Any) -> int:
        return max(read_by(lanes.Schedule(result, "the loss")), default=0)

    def share(own: int) -> Share:
        results = (
            {name: cotangents[name] for name in towers[own].heads},
            {name: result for name, result in free.items() if owner(result) == own},
            {name: result for name, result in aux.items() if owner(result) == own},
        )
        schedule = lanes.Schedule(results, "the loss")
        return Share(*results, schedule, sorted({own, *read_by(schedule)}))

    return [share(own) for own in range(len(towers))]
