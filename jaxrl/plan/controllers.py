"""Loading a teacher, a baseline or an opponent, and trying it on the env before anything trains."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.guidance import RANDOM, RunPolicy
from jaxrl.config.identity import key_of, without
from jaxrl.config.names import resolve
from jaxrl.config.players import WORLD_STATE
from jaxrl.config.schema import Config
from jaxrl.config.sweeps import Member
from jaxrl.config.values import in_words, shown, values_of
from jaxrl.core import games
from jaxrl.core.actions import plain_space
from jaxrl.core.calling import FAILURES, blame, label
from jaxrl.core.spaces import (
    ACTION_MASK,
    Box,
    Discrete,
    EnvSpec,
    Space,
    choice_sizes,
    conform,
    misfit,
    named_leaves,
    parts_of,
)
from jaxrl.display import Display
from jaxrl.envs.games import trial
from jaxrl.envs.protocol import Env, HostEnv, JaxEnv
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor, WeightLayout
from jaxrl.learn.controllers import (
    ACTION,
    Controller,
    PolicyNumbers,
    Rule,
    Rules,
    Sampled,
    Trained,
    Uniform,
)
from jaxrl.learn.teams.lineup import Lineup
from jaxrl.storage.folder import RunFolder
from jaxrl.storage.stored import open_policies

_STARTS = 12  # first observations on which a function is tried
_STEPS, _MOST_TRIALS = 64, 96  # of random play, and observations from that


class Loaded(NamedTuple):
    """A controller, with its numbers `[P, ...]` for any members of the run that it serves."""

    controller: Controller
    numbers: Callable[[Sequence[Member]], Any] = lambda _: None


def load(
    policy: Any,
    key: str,
    env: Env,
    member: Member,
    repeatable: bool = False,
    greedy: bool | None = True,
) -> Loaded:
    """Load what the config's `key` names, for members like `member` on this env.

    A function that must be `repeatable` is refused if it draws at random or keeps a state. A run
    is `greedy` or draws its actions; None follows its own `evaluate.greedy`.
    """
    if isinstance(policy, RunPolicy):
        with _about(key):
            return _trained(policy, key, env.spec, member, greedy)
    if isinstance(policy, str) and policy == RANDOM:
        return Loaded(Uniform(env.spec))
    if not callable(function := resolve(policy, key)) or isinstance(function, type):
        raise ConfigError.at(
            key, f"{label(function)} is not a function. Name one from an observation to an action."
        )
    obs = _observations(env, member.config)
    if env.spec.game is None:
        return Loaded(_rule(function, key, env.spec, obs, repeatable))
    seats, rules = games.seats(env.spec), dict[str, Rule]()
    for seat in seats:
        # Only a player who is to act has an observation, and all with its spaces share one rule.
        alike = [other for other in seats if other.spec == seat.spec]
        acting = np.concatenate([games.is_acting(obs)[:, other.number] for other in alike])
        rows = np.flatnonzero(acting) if acting.any() else [0]
        views = (obs[games.PLAYERS][other.name] for other in alike)
        own = jax.tree.map(lambda *xs, rows=rows: np.concatenate(xs)[rows], *views)
        rules[seat.name] = rules.get(alike[0].name) or _rule(
            function, key, seat.spec, own, repeatable
        )
    return Loaded(Rules(env.spec, tuple(rules.values())))


@contextlib.contextmanager
def _about(key: str) -> Iterator[None]:
    """Put the key in front of an error, which would otherwise pass for one about this run."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError.at(key, str(error)) from error.__cause__


def _trained(
    choice: RunPolicy, key: str, spec: EnvSpec, member: Member, greedy: bool | None
) -> Loaded:
    from jaxrl.learn.build import make_players  # it imports Flax

    policies = open_policies(RunFolder.existing(choice.run), Display().warn)
    first = choice.member_for(member.number)
    theirs = policies.get(first, choice.best).spec
    actor = make_players(policies.members[first].config, theirs)
    greedy = policies.members[first].config.evaluate.greedy if greedy is None else greedy
    offered = dict(named_leaves(spec.observation))
    if spec.game or theirs.game:
        _check_same_game(actor, spec)
    for name, space in () if spec.game else named_leaves(actor.acting_space):
        if not _covers(offered.get(name), space):
            has = str(jax.tree.map(str, spec.observation)).replace("'", "")
            raise ConfigError(
                f"that policy reads {f'the entry {name}, a ' * bool(name)}{space}, and this env's "
                f"observation is {has}. Let the env give that too; network.actor_inputs keeps an "
                "entry from the agent."
            )
    if plain_space(theirs.action) != plain_space(spec.action):
        raise ConfigError(
            f"that policy's actions are {plain_space(theirs.action)}, and this env's are "
            f"{plain_space(spec.action)}. Use an env with the same."
        )

    def structure(number: int) -> str:
        config, saved = policies.members[number].config, policies.get(number, choice.best)
        return key_of(
            [
                without(config.agent, config.settings),
                config.network,
                [*saved.settings],
                repr(saved.spec),
            ]
        )

    @functools.cache
    def own(number: int) -> PolicyNumbers:
        saved = policies.get(number, choice.best)
        if structure(number) != structure(first):
            raise ConfigError(
                f"members {first} and {number} of {choice.run} differ in their networks, so one "
                "program cannot play both. Name one member, in place of same."
            )
        return PolicyNumbers(saved.weights(WeightLayout.of(actor)), saved.settings, saved.bounds)

    def numbers(members: Sequence[Member]) -> PolicyNumbers:
        with _about(key):
            rows = [own(choice.member_for(each.number)) for each in members]
        return jax.tree.map(lambda *xs: np.stack(xs), *rows)

    return Loaded((Trained if greedy else Sampled)(spec, actor), numbers)


def _check_same_game(theirs: Actor | Lineup, spec: EnvSpec) -> None:
    """Refuse a policy whose players are not those of this env, or see other things."""

    def players(spec: EnvSpec) -> str:
        if spec.game is None:
            return "only one player"
        plain = dataclasses.replace(spec, action=plain_space(spec.action))
        return in_words([f"{x.name} ({games.described(x.spec)})" for x in games.seats(plain)])

    if players(theirs.spec) != players(spec):
        raise ConfigError(
            f"that policy's env has {players(theirs.spec)}, and this one {players(spec)}. Use a "
            "run on the same game."
        )
    assert isinstance(theirs, Lineup)
    read = any(WORLD_STATE in (actor.network.config.actor_inputs or ()) for actor in theirs.actors)
    if read and theirs.spec.observation.get(WORLD_STATE) != spec.observation.get(WORLD_STATE):
        raise ConfigError(
            f"that policy reads {WORLD_STATE}, and this run does not ask the env for it. Name it "
            "in network.critic_inputs."
        )


def _covers(offered: Space | None, wanted: Space) -> bool:
    """Return whether an input is as a policy knows it, but for elements added at its end."""
    if isinstance(offered, Box) and isinstance(wanted, Box) and wanted.shape and not wanted.pixels:
        grown = offered.shape[:-1] == wanted.shape[:-1] and offered.size > wanted.size
        offered = dataclasses.replace(offered, shape=wanted.shape) if grown else offered
    return offered == wanted


def _observations(env: Env, config: Config) -> Any:
    """Return observations `[B, ...]` with which episodes start.

    Where the turn or the mask matters, they come from all through some random play.
    """
    params = {
        name: np.float32(values_of(x)[0])
        for name, x in config.env.params.items()
        if name in env.traced_params
    }
    plays = env.spec.masked or env.spec.game is not None
    if isinstance(env, JaxEnv) and not plays:
        keys = jax.random.split(jax.random.key(0), _STARTS)
        return jax.device_get(jax.jit(jax.vmap(lambda key: env.reset(key, params)[0]))(keys))
    if isinstance(env, JaxEnv):
        return jax.tree.map(np.concatenate, trial.play_jax(env, params, _STEPS)[0])
    assert isinstance(env, HostEnv)
    with contextlib.closing(env.open(1)) as pool:
        pool.configure({name: np.array([x]) for name, x in params.items()})
        if plays:
            return jax.tree.map(np.concatenate, trial.play_python(env, pool, _STEPS)[0])
        starts = [pool.reset([seed]) for seed in range(3)] * (_STARTS // 3)
    return jax.tree.map(lambda *xs: np.concatenate(xs), *starts)


def _rule(
    function: Callable[[Any], Any], key: str, spec: EnvSpec, obs: Any, repeatable: bool
) -> Rule:
    """Return the function as a part of the compiled program or else on the host."""
    rule, name = Rule(spec, function, traced=True), label(function)
    obs = jax.tree.map(lambda x: x[:_MOST_TRIALS], obs)
    trials = len(jax.tree.leaves(obs)[0])
    try:
        forward = jax.jit(rule.bind(None))
        traced = forward(obs, jnp.ones(trials, bool), jnp.zeros((trials, 0)))[0][ACTION]
    except FAILURES:  # plain Python branches on values; a real fault comes up again below
        traced = None
    xp, seen = (
        np if traced is None else jnp,
        str(jax.tree.map(str, spec.observation)).replace("'", ""),
    )

    def check(space: Space, given: Any) -> None:
        if given is None or (isinstance(given, tuple) and not space.shape):
            raise ConfigError.at(key, f"{name} returned {shown(given)}. Return the action alone.")
        x = np.asarray(given)
        x = x.reshape(space.shape) if x.size == np.prod(space.shape) else x
        wrong = misfit(space, x) if isinstance(space, Discrete) or x.shape != space.shape else None
        if wrong or not np.isfinite(x).all():
            problem, wanted = wrong or ("that is not finite", "finite numbers")
            raise ConfigError.at(
                key,
                f"{name} returned an action {problem}, and the env's {space} calls for {wanted}.",
            )

    def actions() -> np.ndarray:
        rows = [jax.tree.map(lambda x, i=i: xp.array(x[i]), obs) for i in range(trials)]
        with blame(
            key,
            f"calling {name} on one observation of {seen}, for an action of "
            f"{plain_space(spec.action)},",
        ):
            for row in rows:
                conform(parts_of(spec.action), function(row), check)
            return np.stack([rule.action(row, xp) for row in rows])

    direct = actions()
    if spec.masked:
        sizes = choice_sizes(spec.action)
        places = direct[:, : len(sizes)].astype(int) + np.cumsum(sizes) - sizes
        if not np.take_along_axis(obs[ACTION_MASK], places, -1).all():
            raise ConfigError.at(
                key,
                f"in random play, {name} chose an action that the mask forbids. Let it choose "
                f"among those for which the observation's {ACTION_MASK} is true.",
            )
    if traced is not None and np.allclose(traced, direct, rtol=1e-3, atol=1e-4):
        return rule
    if repeatable and not np.array_equal(direct, actions()):
        raise ConfigError.at(
            key, f"{name} gave two actions for one observation. Let it depend on that alone."
        )
    return Rule(spec, function, traced=False)
