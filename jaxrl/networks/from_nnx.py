"""A Flax NNX torso or cell as a linen module, which is what the network is made of."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax import nnx, traverse_util
from jax import Array

from jaxrl.accel.cpu import convolution
from jaxrl.core.types import LOSSES
from jaxrl.errors import ConfigError


@dataclasses.dataclass(frozen=True, eq=False)
class NNXSource:
    """Makes the user's NNX module, once the shape of its input is known."""

    key: str  # of the config
    name: str  # of the user's class or factory
    build: Callable[[Any, nnx.Rngs], nnx.Module]  # from the shape of one input, or a tree of them
    _templates: dict[str, Any] = dataclasses.field(default_factory=dict)

    def template(self, shape: Any) -> tuple[Any, Any, Any]:
        """A module's graph, its parameters, and its other arrays, which all members share."""
        if repr(shape) not in self._templates:
            with jax.ensure_compile_time_eval():
                module = self.build(shape, nnx.Rngs(0))
                self._templates[repr(shape)] = nnx.split(module, nnx.Param, ...)
        return self._templates[repr(shape)]


class FromNNX(nn.Module):
    """A linen module whose `params` are an NNX module's `Param`s, under their own names."""

    source: NNXSource

    @property
    def nnx_name(self) -> str:
        return self.source.name

    def __call__(self, *args: Any) -> Any:
        """Call the module. The last argument is its input, `[B, ...]`."""
        module = self.module(jax.tree.map(lambda x: x.shape[1:], args[-1]))
        kept = _other_arrays(module)
        result, *sown = nnx.capture(module, *dict.fromkeys(_sown_types()))(*args)
        for state in sown:
            for path, variable in nnx.to_flat_state(state):
                if LOSSES in (path[-1], type(variable).__name__.lower()):
                    for loss in jax.tree.leaves(variable):
                        self.sow(LOSSES, "/".join(map(str, path)), loss)
        for name, array in _other_arrays(module).items():
            if array is not kept.get(name):
                raise ConfigError.at(
                    self.source.key,
                    f"{self.nnx_name} changes {name} when it is called, but "
                    "only params are trained. Remove its dropout, and use LayerNorm in place of "
                    "BatchNorm.",
                )
        return result

    def initialize_carry(self, key: Array, input_shape: tuple[int, ...]) -> Any:
        initialize = self.module(input_shape[1:]).initialize_carry
        takes_rngs = "rngs" in inspect.signature(initialize).parameters
        return initialize(input_shape, **({"rngs": nnx.Rngs(key)} if takes_rngs else {}))

    @nn.nowrap
    def module(self, shape: Any) -> Any:
        """The NNX module with this one's `params`, which are drawn if there are none yet."""
        graph, params, others = self.source.template(shape)
        if self.is_initializing() and not self.variables.get("params"):
            new = nnx.state(self.source.build(shape, nnx.Rngs(self.make_rng("params"))), nnx.Param)
            flat = {_names(path): x for path, x in jax.tree.leaves_with_path(new)}
            for name, value in traverse_util.unflatten_dict(flat).items():
                self.put_variable("params", name, value)
        own = traverse_util.flatten_dict(self.variables.get("params", {}))
        params = jax.tree.map_with_path(lambda path, _: own[_names(path)], params)
        module = nnx.merge(graph, params, others, copy=True)
        for _, layer in nnx.iter_modules(module):
            if getattr(layer, "conv_general_dilated", None) is jax.lax.conv_general_dilated:
                layer.conv_general_dilated = convolution  # type: ignore[attr-defined]
        return module


def _names(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey))


def _other_arrays(module: nnx.Module) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.state(module, nnx.Not(nnx.Param)))
    return {".".join(_names(path)): array for path, array in leaves}


def _sown_types(base: Any = nnx.Variable) -> Iterator[type[nnx.Variable[Any]]]:
    """The types that a module may sow a loss as. NNX drops what is sown as any other."""
    yield from (nnx.variable_type_from_name(LOSSES, allow_register=True), nnx.Intermediate)
    for each in base.__subclasses__():
        if not each.__module__.startswith("flax."):
            yield each
        yield from _sown_types(each)
