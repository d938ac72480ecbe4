"""Building the user's own torso and recurrent cell, and trying them before training."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.config.names import resolve
from jaxrl.config.objects import usable
from jaxrl.config.sections import NetworkConfig, ResidualConfig
from jaxrl.core.calling import Arguments, blame, label, own_copy
from jaxrl.errors import ConfigError
from jaxrl.networks.custom import CustomCore, CustomModules, name_of_module, offered
from jaxrl.networks.network import Model, inputs_of
from jaxrl.networks.residual import Residual
from jaxrl.networks.state import DROPOUT, Kept

_STEPS, _BATCH = 2, 7  # of the trial, in which no other axis is likely to have the batch's size
_SIZE_NAMES = ("features", "hidden_features", "hidden_size", "size", "units")
_INPUT_NAMES = ("in_features", "input_shape", "action_size")  # what an NNX module may ask for
_TAKE_TRAIN = "Its __call__ must take an argument train, and pass"
_DEFAULT_SIZE = NetworkConfig().core_size


def with_custom_modules(network: Model, features: Any) -> Model:
    """Give a network the torso and the cell that its config names, if they are modules apart.

    Args:
        network: A network that has neither yet.
        features: The shapes and dtypes of one observation as the network sees it.

    Raises:
        ConfigError: A module cannot be built, or fails on a batch of such observations.
    """
    config, modules = network.config, CustomModules()
    if not network.towers:
        return network
    inputs = network.inputs * (config.core == "none")  # a carry must not depend on them
    if config.torso == "residual":
        modules = CustomModules(
            Residual(config, ResidualConfig(**config.kwargs)), sees_action=bool(inputs)
        )
    if config.has_custom_torso:
        torso = _build(
            config.torso, config.kwargs, "network.torso", "network.kwargs", inputs=inputs
        )
        seen = [inputs_of(network.config_of(tower), features) for tower in network.towers]
        modules = CustomModules(torso, sees_action=bool(inputs) and _takes_action(torso, seen[0]))
        for own in seen:
            _try_torso(torso, own, inputs * modules.sees_action)
    if config.has_custom_core:
        cell = _build(
            config.core, config.core_kwargs, "network.core", "network.core_kwargs", config.core_size
        )
        modules = dataclasses.replace(modules, cell=cell)
        size = _try_cell(network.clone(custom=modules), features)
        modules = dataclasses.replace(modules, carry_size=size)
    network = network.clone(custom=modules)
    if modules.torso is None:
        return network
    example = _zeros(features, 1, 1), jnp.ones((1, 1), bool), jnp.zeros((1, network.carry_size))
    return network.clone(kept=Kept.of(jax.eval_shape(network.init, jax.random.key(0), *example)))


def _takes_action(torso: Any, features: Any) -> bool:
    if hasattr(torso, "nnx_name"):
        return torso.takes_action(jax.tree.map(lambda x: x.shape, features))
    return bool(offered(torso, action=None))


def _build(
    name: Any, kwargs: Any, key: str, kwargs_key: str, size: int | None = None, inputs: int = 0
) -> nn.Module:
    """Make a linen module of a linen or NNX class, factory or instance.

    `size` is a cell's, and `inputs` the size of the action that a torso can be given.
    """
    target = resolve(name, key)
    kwargs = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in usable(kwargs, kwargs_key).items()
    }
    if isinstance(target, nn.Module):
        _arguments(type(target)).check(kwargs_key, kwargs, supplied=None)
        return target.clone(**own_copy(kwargs))
    if _is_nnx(type(target)):
        if kwargs:
            raise ConfigError.at(
                kwargs_key,
                f"{key} is a module that is built already. Name its class, or remove these.",
            )
        return _from_nnx(lambda: target, {}, key, label(target))
    if not callable(target):
        raise _not_a_module(target, key)
    if size is not None and (argument := _size_argument(target, kwargs)):
        if argument in kwargs:
            raise ConfigError.at(f"{kwargs_key}.{argument}", "set the size with network.core_size.")
        kwargs[argument] = size
    if _is_nnx(_unwrapped(target)) or "rngs" in _parameters(target):
        _arguments(target).check(kwargs_key, kwargs, supplied=(*_INPUT_NAMES, "rngs"))
        return _from_nnx(target, kwargs, key, label(target), inputs)
    _arguments(target).check(kwargs_key, kwargs)
    with blame(key, f"building {label(target)}"):
        module = target(**own_copy(kwargs))
    if not (isinstance(module, nn.Module) or _is_nnx(type(module))):
        raise _not_a_module(module, key)
    return _build(module, {}, key, kwargs_key)


def _not_a_module(found: Any, key: str) -> ConfigError:
    return ConfigError.at(
        key, f"expected a flax.linen.Module or a flax.nnx.Module, got {type(found).__name__}."
    )


def _is_nnx(kind: Any) -> bool:
    """Recognise an NNX class by name, since only its users should wait for NNX's import."""
    bases = [f"{base.__module__}.{base.__name__}" for base in getattr(kind, "__mro__", ())]
    return "flax.nnx.module.Module" in bases


def _from_nnx(
    target: Any, kwargs: dict[str, Any], key: str, name: str, inputs: int = 0
) -> nn.Module:
    from jaxrl.networks.from_nnx import FromNNX, NNXSource

    def build(shape: Any, rngs: Any) -> Any:
        asked = _parameters(target) - kwargs.keys()
        known = {"input_shape": shape, "rngs": rngs, "action_size": inputs}
        if "in_features" in asked:
            if not (isinstance(shape, tuple) and shape and isinstance(shape[-1], int)):
                raise ConfigError.at(
                    key,
                    f"{name} takes in_features, but its input has the shape {shape}, with "
                    "no one last axis. Take input_shape instead.",
                )
            known["in_features"] = shape[-1]
        with blame(key, f"building {name}"):
            module = target(**own_copy(kwargs), **{k: known[k] for k in asked & known.keys()})
        if not _is_nnx(type(module)):
            raise ConfigError.at(
                key,
                f"{name} takes rngs, so it must give a flax.nnx.Module; got "
                f"{type(module).__name__}.",
            )
        return module

    return FromNNX(NNXSource(key, name, build))


def _unwrapped(target: Any) -> Any:
    return target.func if isinstance(target, functools.partial) else target


def _arguments(target: Any) -> Arguments:
    """Read the arguments of a module's class or factory, but for Flax's own."""
    inner, given = (
        _unwrapped(target),
        (getattr(target, "args", ()), getattr(target, "keywords", {})),
    )
    # An NNX class hides its signature behind that of its metaclass.
    function = functools.partial(inner.__init__, None) if inspect.isclass(inner) else inner
    found = Arguments.of(functools.partial(function, *given[0], **given[1]))
    found.named.pop("parent", None)
    return found._replace(name=label(target))


def _parameters(target: Any) -> set[str]:
    """Return the arguments that jaxrl may fill in, which leaves out those that a partial sets."""
    return _arguments(target).named.keys() - getattr(target, "keywords", ())


def _size_argument(target: Any, kwargs: dict[str, Any]) -> str | None:
    """The argument that `core_size` goes to: one of the usual names, or the first without value."""
    usual = [name for name in _SIZE_NAMES if name in _parameters(target)]
    return next(iter(usual or _arguments(target).missing((*kwargs, *_INPUT_NAMES, "rngs"))), None)


@contextlib.contextmanager
def _trying(key: str, module: nn.Module, call: str) -> Iterator[None]:
    name = name_of_module(module)
    with blame(key, f"calling {name} {call}"):
        try:
            yield
        except flax.errors.InvalidRngError:
            raise ConfigError.at(
                key,
                f"{name} draws random numbers outside training, or from another stream than "
                f"dropout. {_TAKE_TRAIN} deterministic=not train.",
            ) from None
        except flax.errors.ModifyScopeVariableError:
            raise ConfigError.at(
                key,
                f"{name} changes its batch_stats or other state outside training. {_TAKE_TRAIN} "
                "use_running_average=not train.",
            ) from None
        except ValueError as error:
            unset = re.match('Parameter "(use_running_average|deterministic)"', str(error))
            if not unset:
                raise
            raise ConfigError.at(
                key, f"{name} has a layer with no mode. {_TAKE_TRAIN} {unset[1]}=not train."
            ) from None


def _zeros(features: Any, *leading: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), features)


def _try_torso(torso: nn.Module, features: Any, inputs: int) -> None:
    def options(rows: int, train: bool) -> dict[str, Any]:
        return offered(torso, action=jnp.zeros((rows, inputs)) if inputs else None, train=train)

    def run() -> Any:
        key, batch = jax.random.key(0), _zeros(features, _BATCH)
        variables = torso.init(key, _zeros(features, 1), **options(1, False))
        torso.apply(variables, batch, rngs={DROPOUT: key}, mutable=True, **options(_BATCH, True))
        output = torso.apply(variables, batch, **options(_BATCH, False))
        if "batch_stats" in variables and not offered(torso, train=True):
            raise ConfigError.at(
                "network.torso",
                f"{name_of_module(torso)} has a BatchNorm that would never learn its statistics. "
                f"{_TAKE_TRAIN} use_running_average=not train.",
            )
        return output

    given = "a dict with " + ", ".join(features) + ", each " if isinstance(features, dict) else ""
    with _trying("network.torso", torso, f"on {given}a batch of observations [B, ...]"):
        output = jax.eval_shape(run)
    if {part.shape[:1] for part in jax.tree.leaves(output)} != {(_BATCH,)}:
        raise ConfigError.at(
            "network.torso",
            f"{name_of_module(torso)} returned {jax.tree.map(jnp.shape, output)} "
            f"for a batch of {_BATCH}. Keep the batch as the first axis.",
        )


def _try_cell(network: Model, features: Any) -> int:
    """Run the network on sequences, and return the size of one tower's carry."""
    cell, size = network.custom.cell, network.config.core_size
    assert cell is not None

    def run() -> Any:
        inputs = _zeros(features, _STEPS, _BATCH), jnp.ones((_STEPS, _BATCH), bool)
        _, variables = network.init_with_output(
            jax.random.key(0),
            *inputs,
            jnp.zeros((_BATCH, 0)),
            mutable=True,
            capture_intermediates=lambda module, _: isinstance(module, CustomCore),
        )
        return next(iter(variables["intermediates"].values()))["core"]["__call__"][0]

    call = "as a recurrent cell, with initialize_carry and then with (carry, inputs [B, I]),"
    with _trying("network.core", cell, call):
        output, carry = jax.eval_shape(run)
    if size not in (_DEFAULT_SIZE, output.shape[-1]) and not _takes_size(network.config):
        raise ConfigError.at(
            "network.core_size",
            f"{name_of_module(cell)} has {output.shape[-1]} units of its own, "
            f"not {size}. Remove this key, or name a class that has the argument features.",
        )
    return carry.shape[-1]


def _takes_size(config: NetworkConfig) -> bool:
    target = resolve(config.core, "network.core")
    built = isinstance(target, nn.Module) or _is_nnx(type(target))
    return not built and _size_argument(target, config.core_kwargs) is not None
