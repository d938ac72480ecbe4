"""An agent's updates, with their optimisers and losses looked up and tried on example shapes."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.config.definitions import BUILT_IN
from jaxrl.config.names import resolve
from jaxrl.config.objects import usable
from jaxrl.config.schema import Config
from jaxrl.config.values import in_words, shown, suggestion
from jaxrl.core.calling import Arguments, blame
from jaxrl.core.counters import Counts
from jaxrl.core.reductions import Shards
from jaxrl.core.types import Learner, Minibatch, Rollout, Settings, Weights, rollout_shapes
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.learn.agent import Update
from jaxrl.learn.batch import CallScope, Sample
from jaxrl.learn.contract import EXAMPLE_BATCH, calling, check_acting, checked_networks, refuse
from jaxrl.learn.losses import Loss, checked, function_name
from jaxrl.learn.optimizers import Optimizer
from jaxrl.learn.registry import planner_for
from jaxrl.learn.updates import BoundUpdate, GradientStep

# What jaxrl itself logs beside an agent's values and its settings.
_COLUMNS = {"member", "iteration", "seconds", "stopped", "parent", "epochs_run", *Counts._fields}
_COLUMNS |= {"train_return", "eval_return", "episode_length", "reward_size", "observation_size"}

_OTHER_WEIGHTS = (
    "trains at other weights than those it means to be used, and jaxrl acts, evaluates and exports "
    "with the weights that it trains"
)
# Optimisers that would run, but not as they are meant to, by a part of their state.
_UNSUITED = {
    optax.contrib.ScheduleFreeState: _OTHER_WEIGHTS,
    optax.contrib.SAMState: _OTHER_WEIGHTS,
    optax.LookaheadState: _OTHER_WEIGHTS,
    optax.contrib.DifferentiallyPrivateAggregateState: "needs each sample's own gradient",
}
_NEEDS_LOSS = re.compile(r"required.*'value'|\bobj_fn\b|\bvalue\b.*(pass|provide)", re.I)
_SUITED = "Use another, such as adamw, with a schedule in agent.learning_rate."


def make_gradient_step(config: Config, actor: Actor) -> tuple[GradientStep, Sequence[str]]:
    """The agent's gradient step, and the names of its diagnostics.

    The agent's functions are traced once here, on shapes alone. That finds the names which they
    log, and refuses a wrong signature or shape before anything is compiled.
    """
    planner = planner_for(config)
    step, found = GradientStep(actor, _bound_updates(config, actor), Shards()), []

    def rehearse(weights: Weights, rollout: Rollout, values: Settings) -> None:
        found.append(_rehearsed(config, step, weights, rollout, _ExampleSettings(config, values)))

    streams = EXAMPLE_BATCH * (actor.agent.team_size if config.agent.learns_from_teams else 1)
    rollout = rollout_shapes(actor.spec, planner.example_steps, streams, actor.carry_size)
    scalars = dict.fromkeys(config.settings, jax.ShapeDtypeStruct((), jnp.float32))
    try:
        jax.eval_shape(rehearse, actor.weight_shapes, rollout, scalars)
    except ConfigError as error:
        if not isinstance(error.__cause__, KeyError):
            raise
        networks = checked_networks(actor.agent).items()
        heads = "; ".join(f"{name}: {in_words([*x.heads, *x.vectors])}" for name, x in networks)
        raise ConfigError(
            f"{error}\nThe networks' outputs are these. {heads}."
        ) from error.__cause__
    tried, diagnostics = found[0]
    planner.check_terms(tried)
    _check_names(config, tried, diagnostics)
    return dataclasses.replace(tried, shards=Shards(config.runtime.env_shards)), diagnostics


def _bound_updates(config: Config, actor: Actor) -> tuple[BoundUpdate, ...]:
    agent, keys = actor.agent, config.agent
    with calling(agent, "updates()"):
        updates = agent.updates()
    if not (isinstance(updates, Sequence) and {type(x) for x in updates} == {Update}):
        refuse(agent, f"updates must return a list of jaxrl.extend.Update; got {shown(updates)}.")
    chosen = keys.optimizer and _optimizer_factory(keys.optimizer.id, keys.optimizer.kwargs)
    adam = functools.partial(optax.adam, eps=keys.adam_epsilon)
    extra, bound = _extra_loss(keys.extra_loss), list[BoundUpdate]()
    for update in updates:
        trained = _trained(config, actor, update)
        name = (update.name or "_".join(trained)) if len(updates) > 1 else ""
        name += f"_{len(bound)}" * any(other.name == name for other in bound)
        acts = actor.acting in trained
        loss = Loss(actor, trained, update.loss, extra if acts else None, name and f"{name}_")
        extra = None if acts else extra
        by_network = actor.by_network(actor.shapes)
        shapes = {each: by_network[each] for each in trained} if actor.is_plural else actor.shapes
        optimizer = Optimizer(chosen or update.optimizer or adam, shapes)
        bound.append(BoundUpdate(name, loss, optimizer, update.learning_rate, update.every))
    if extra is not None:
        raise ConfigError.at(
            "agent.extra_loss",
            f"this is a loss on the acting network, which "
            f"{type(agent).__name__} does not train. Remove it.",
        )
    return tuple(bound)


def _trained(config: Config, actor: Actor, update: Update) -> tuple[str, ...]:
    """The networks that an update names, once its fields are found sound."""
    names = actor.models if update.params is None else update.params
    names = (names,) if isinstance(names, str) or callable(names) else tuple(names)
    if not names or len(set(names)) < len(names) or not set(names) <= actor.models.keys():
        problem = f"trains {shown(update.params)}. Name some of {', '.join(actor.models)}"
    elif update.learning_rate not in config.settings:
        hint = suggestion(str(update.learning_rate), config.settings).rstrip("?")
        problem = f"has learning_rate={shown(update.learning_rate)}. Name a traced key.{hint}"
    elif not (isinstance(update.every, int) and update.every > 0):
        problem = f"has every={shown(update.every)}. Give a whole number above 0"
    elif not callable(update.optimizer or optax.adam):
        problem = "has a built optimiser. Give a function of learning_rate, such as optax.adamw"
    else:
        return names
    refuse(actor.agent, f"updates: one of them {problem.rstrip('.')}.")


def _optimizer_factory(name: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    if isinstance(name, str) and ":" not in name and not name.startswith("<"):
        name = f"optax:{name.lower().removeprefix('optax.')}"
    factory = resolve(name, "agent.optimizer")
    if not callable(factory):
        raise ConfigError.at(
            "agent.optimizer",
            "expected a function that takes learning_rate, such as optax.adamw "
            f"itself, with its other arguments in kwargs; got {type(factory).__name__}.",
        )
    kwargs, arguments = usable(kwargs, "agent.optimizer.kwargs"), Arguments.of(factory)
    if not (arguments.takes_any or "learning_rate" in arguments.named):
        raise ConfigError.at(
            "agent.optimizer",
            f"{arguments.name} has no argument learning_rate. Name a whole "
            "optimiser such as adamw, or your own function of learning_rate.",
        )
    arguments.check("agent.optimizer.kwargs", kwargs, supplied=None)
    return functools.partial(factory, **kwargs)


def _extra_loss(name: Any) -> Callable[..., Any] | None:
    function = name if name is None else resolve(name, "agent.extra_loss")
    if function is not None and not callable(function):
        raise ConfigError.at(
            "agent.extra_loss",
            f"expected a function (outputs, sample, settings); got {type(function).__name__}.",
        )
    return function


class _ExampleSettings(dict[str, Any]):
    """Settings that say what to do about a key which is not among them."""

    def __init__(self, config: Config, values: Settings) -> None:
        super().__init__(values)
        self._keys = type(config.agent).model_fields

    def __missing__(self, name: str) -> Any:
        if name in self._keys:
            raise LookupError(
                f"agent.{name} is static. An agent reads it as self.config.{name}. To trace "
                "a number, write its default as a float, like 1.0."
            )
        raise LookupError(f"There is no setting {name!r}. There are {', '.join(self)}.")


def _rehearsed(
    config: Config, step: GradientStep, weights: Weights, rollout: Rollout, settings: Settings
) -> tuple[GradientStep, Sequence[str]]:
    """`step` with the terms that its losses log, and the names of the agent's diagnostics."""
    actor, key, learner = (
        step.actor,
        jax.random.key(0),
        Learner(weights, None, None, step.first_state()),
    )
    targets, diagnostics = planner_for(config).example_targets(step, learner, rollout, settings)
    window, targets = jax.tree.map(lambda x: x[: config.window_length], (rollout, targets))
    batch = Minibatch(window.obs, window.first, window.carry[0], *[window.valid] * 3)
    if config.agent.name not in BUILT_IN or config.agent.extra_loss is not None:
        outputs, _ = actor.unroll(weights, batch.obs, batch.first, batch.carry)
        check_acting(actor, outputs, batch.obs, settings)
    for extra in filter(None, (update.loss.extra for update in step.updates)):
        heads, one = jax.tree.map(lambda x: x[0, 0], (outputs, {"obs": batch.obs, **targets}))
        step = dataclasses.replace(step, keeps_obs=_reads_obs(extra, heads, one, settings))
    params, samples = actor.by_network(actor.params(weights.flat)), step.samples(targets, batch.obs)
    updates = []
    for update in step.updates:
        call = "loss(outputs, sample, settings)"
        if update.loss.function is not None:
            name = function_name(update.loss.function).rpartition(".")[2]
            call = f"{name}(networks, obs, sample, key, settings)"
        with calling(actor.agent, call):
            scope = CallScope(key, state=learner.state)
            _, terms, _ = update.loss(params, weights, batch, samples, scope, settings)
        if not update.optimizer.elementwise or config.agent.optimizer:
            _try_optimizer(config, update, weights.flat)
        updates.append(dataclasses.replace(update, terms=tuple(terms)))
    return dataclasses.replace(step, updates=tuple(updates)), diagnostics


def _reads_obs(extra: Any, outputs: Any, entries: dict[str, Any], settings: Settings) -> bool:
    """Try the extra loss on one sample. Only if it reads `obs` do the samples need to carry it."""
    read = set()

    class Watched(Sample):
        def __getattr__(self, name: str) -> Any:
            read.add(name)
            return super().__getattr__(name)

    name = function_name(extra)
    with blame("agent.extra_loss", f"the call {name}(outputs, sample, settings) on one sample"):
        checked(extra(outputs, Watched(entries), settings), (), f"agent.extra_loss: {name}")
    return "obs" in read


def _try_optimizer(config: Config, update: BoundUpdate, flat: jax.Array) -> None:
    optimizer, flat = update.optimizer, update.own_weights(flat)
    unsuited = {} if update.loss.actor.spec.lenient else _UNSUITED
    key, rate = "agent.optimizer" if config.agent.optimizer else "agent.name", flat[0]
    with blame(key, f"a step of the optimiser {optimizer.name}, with a traced learning_rate,"):
        if not hasattr(built := optimizer.factory(learning_rate=rate), "update"):
            raise ConfigError.at(
                key,
                f"{optimizer.name} returned {type(built).__name__}. Return an optax "
                "GradientTransformation.",
            )
        state = optimizer.init(flat, rate)
        for part in jax.tree.leaves(state, is_leaf=lambda x: type(x) in unsuited):
            if reason := unsuited.get(type(part)):
                raise ConfigError.at(key, f"{optimizer.name} {reason}. {_SUITED}")
        try:
            optimizer.step(flat, state, flat, rate)
        except (TypeError, ValueError) as error:
            if not _NEEDS_LOSS.search(str(error)):
                raise
            raise ConfigError.at(
                key,
                f"{optimizer.name} needs the loss's value or function at each step, as a "
                f"line search does, and jaxrl gives an optimiser only the gradient. {_SUITED}",
            ) from None


def _check_names(config: Config, step: GradientStep, diagnostics: Sequence[str]) -> None:
    taken = {*_COLUMNS, *config.settings}
    for name in (*step.metric_names, *diagnostics):
        if name in taken:
            key = "agent.name" if config.agent.extra_loss is None else "agent.extra_loss"
            raise ConfigError.at(
                key,
                f"two values would be logged as {name}, counting jaxrl's own and the "
                "traced keys. Log yours under another name.",
            )
        taken.add(name)
