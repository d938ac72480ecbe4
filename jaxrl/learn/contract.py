"""Checks that an agent's methods return what they must, with messages that name the method."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.values import shown
from jaxrl.core.calling import blame
from jaxrl.core.rows import RowFormat
from jaxrl.core.spaces import flat_action
from jaxrl.core.types import Settings
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor
from jaxrl.learn.agent import Agent, Network

EXAMPLE_BATCH = 13  # a size that no other axis is likely to have


def calling(agent: Agent, method: str) -> contextlib.AbstractContextManager[None]:
    """Report an exception in one of an agent's methods as bad input, with its traceback."""
    return blame("agent.name", f"the call {type(agent).__name__}.{method}")


def refuse(agent: Agent, message: str) -> NoReturn:
    """`message` starts with the name of a method or an attribute."""
    raise ConfigError.at("agent.name", f"{type(agent).__name__}.{message}")


def checked_networks(agent: Agent) -> dict[str, Network]:
    """The agent's networks by name. A lone one is called "network"."""
    with calling(agent, "networks()"):
        found = agent.networks()
    networks = {"network": found} if isinstance(found, Network) else found
    if not (
        isinstance(networks, Mapping)
        and networks
        and all(isinstance(k, str) and isinstance(x, Network) for k, x in networks.items())
    ):
        refuse(
            agent,
            "networks must return a jaxrl.extend.Network, or a dict of them by name; got "
            f"{shown(found)}.",
        )
    for index, (name, network) in enumerate(networks.items()):
        if problem := _network_problem(network, acts=index == 0):
            refuse(agent, f"networks: {name!r} {problem}.")
    return dict(networks)


def _network_problem(network: Network, acts: bool) -> str | None:
    def is_size(size: Any, least: int) -> bool:
        return isinstance(size, int | np.integer) and int(size) >= least

    heads, vectors = network.heads, network.vectors
    if not (isinstance(heads, Mapping) and all(is_size(size, 1) for size in heads.values())):
        return f'has the heads {shown(heads)}. Give each a size, like {{"value": 1}}'
    if not is_size(network.inputs, 0):
        return f"has inputs={shown(network.inputs)}. Give the number of its further inputs"
    if not (isinstance(vectors, Mapping) and all(np.ndim(x) == 1 for x in vectors.values())):
        return f'has the vectors {shown(vectors)}. Give each its values, like {{"log_std": [0.0]}}'
    if acts and (network.inputs or not heads):
        return "is the first, so it acts, and needs heads and no inputs. Put the policy first"
    if not (heads or vectors):
        return "has neither heads nor vectors. Give it an output"
    if both := heads.keys() & vectors.keys():
        return f"has {min(both)} as a head and as a vector. Remove one"
    if unknown := set(network.gains or ()) - heads.keys():
        return f"has a gain for {min(unknown)}, which is none of its heads"
    in_towers = sorted(name for names in network.towers.values() for name in names)
    if network.towers and in_towers != sorted(heads):
        return f"has the towers {shown(network.towers)}. Put each head in exactly one"
    return None


def check_targets(agent: Agent, targets: Any, shape: tuple[int, ...]) -> None:
    if not (isinstance(targets, dict) and all(isinstance(name, str) for name in targets)):
        refuse(
            agent,
            'targets must return a dict of arrays by name, like {"target": ...}; got '
            f"{type(targets).__name__}.",
        )
    for name, entry in targets.items():
        for leaf in jax.tree.leaves(entry):
            if not hasattr(leaf, "dtype"):
                raw = " Return observations as their `raw`." * hasattr(leaf, "raw")
                refuse(agent, f"targets returned {name!r} as {type(leaf).__name__}, no array.{raw}")
            if leaf.shape[:2] != shape:
                refuse(
                    agent,
                    f"targets returned {name!r} with the shape {leaf.shape} for a batch of the "
                    f"shape {shape}. Return one entry for each step. A head is [..., K], so index "
                    "it with [..., 0].",
                )
            if not RowFormat.takes(leaf):
                refuse(agent, f"targets returned {name!r} as {leaf.dtype}. Use float32 or int32.")


def check_acting(actor: Actor, outputs: Any, obs: Any, settings: Settings) -> None:
    """Call `noise` and `act` as collection and evaluation will, on outputs of `[L, B, K]`."""
    agent, space = actor.agent, actor.spec.action
    lead = next(iter(outputs.values())).shape[:-1]
    size, kind = flat_action(space).size, jnp.dtype(flat_action(space).dtype)
    with calling(agent, "noise(key, shape)"):
        noise = agent.noise(jax.random.key(0), lead)
    if not hasattr(noise, "dtype") or noise.shape[:-1] != lead:
        refuse(
            agent,
            f"noise must return one array of the shape (*shape, K); for the shape {lead} it "
            f"returned {getattr(noise, 'shape', shown(noise))}.",
        )
    for index in ((), (0, 0)):
        heads, seen, drawn = jax.tree.map(lambda x, index=index: x[index], (outputs, obs, noise))
        for given in (drawn, None):
            greedy = " with noise=None, for the greedy action," * (given is None)
            single = " on one observation, with no leading axes," * bool(index)
            with calling(agent, f"act(outputs, mask, noise, settings){greedy}{single}"):
                action = agent.act(heads, actor.mask(seen), given, settings)
            wanted = (*lead[len(index) :], size)
            if (getattr(action, "shape", None), getattr(action, "dtype", None)) != (wanted, kind):
                found = jax.typeof(action) if hasattr(action, "dtype") else shown(action)
                refuse(
                    agent,
                    f"act returned {found} for outputs with the leading axes {wanted[:-1]}. The "
                    f"env's actions are {space}, so return {kind}{list(wanted)}.",
                )
