"""What a group's agent looks like once it is built, as plain data.

Planning, the driver and the run folder read this, and never the live setup.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxrl.config.schema import Config
from jaxrl.config.secrets import masked
from jaxrl.config.sweeps import to_data
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.status import Names
from jaxrl.learn.actor import Actor, WeightLayout
from jaxrl.learn.losses import function_name
from jaxrl.learn.registry import planner_for
from jaxrl.learn.updates import BoundUpdate
from jaxrl.plan.idle_keys import Need, needs_of
from jaxrl.plan.memory import Footprint, footprint


class Outline(NamedTuple):
    """The facts about one member that take tracing to find out."""

    names: Names
    layout: WeightLayout
    updates: list[dict[str, Any]]  # as the plan describes them
    untrained: list[str]  # the networks that no update trains
    needs: list[Need]
    notes: list[str]
    warnings: list[str]
    footprint: Footprint  # on the XLA path, which needs more memory than a kernel does

    @classmethod
    def of(cls, setup: TrainingSetup, config: Config) -> Outline:
        parts = setup.regime.parts  # the teams of a game have the same updates
        actor, updates = parts[0].actor, parts[0].step.updates
        return cls(
            setup.names,
            WeightLayout.of(setup.collector.actor),
            [_update(update) for update in updates],
            [name for name in actor.models if not any(name in x.loss.trained for x in updates)],
            [need for part in parts for need in needs_of(config, part.actor)],
            list(planner_for(config).memory_notes(parts[0])),
            list(_network_warnings(actor)),
            footprint(setup, config),
        )


def _update(update: BoundUpdate) -> dict[str, Any]:
    return {
        "networks": list(update.loss.trained),
        "optimizer": update.optimizer.name,
        "kwargs": masked(to_data(getattr(update.optimizer.factory, "keywords", {}))),
        "learning_rate": update.learning_rate,
        "every": update.every,
        "extra_loss": update.loss.extra and function_name(update.loss.extra),
    }


def _network_warnings(actor: Actor) -> Iterator[str]:
    for name, model in actor.models.items():
        section = model.config_of("shared")
        if model.inputs and not (
            section.hidden or section.head_hidden or model.carry_size or model.custom.sees_action
        ):
            yield (
                f"The {name} is linear in its inputs, since no hidden layer follows them. Set "
                "network.hidden."
            )
