"""A Flax NNX torso or cell as a linen module, which is what the network is made of."""

from __future__ import annotations

import dataclasses
import functools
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
from jaxrl.networks.custom import offered
from jaxrl.networks.state import DROPOUT, Path, batch_norm

_STATISTICS = "batch_stats"


@dataclasses.dataclass(frozen=True, eq=False)
class NNXSource:
    """Makes the user's NNX module, once the shape of its input is known."""

    key: str  # of the config
    name: str  # of the user's class or factory
    build: Callable[[Any, nnx.Rngs], nnx.Module]  # from the shape of one input, or a tree of them
    _templates: dict[str, Any] = dataclasses.field(default_factory=dict)

    def template(self, shape: Any) -> tuple[Any, Any, Any, Any]:
        """A module's graph, parameters and statistics, and the arrays that all members share."""
        if repr(shape) not in self._templates:
            with jax.ensure_compile_time_eval():
                module = self.build(shape, nnx.Rngs(0))
                self._templates[repr(shape)] = nnx.split(module, nnx.Param, nnx.BatchStat, ...)
        return self._templates[repr(shape)]


class FromNNX(nn.Module):
    """A linen module whose `params` are an NNX module's `Param`s, under their own names."""

    source: NNXSource

    @property
    def nnx_name(self) -> str:
        return self.source.name

    @nn.nowrap
    def takes_action(self, shape: Any) -> bool:
        return bool(offered(nnx.merge(*self.source.template(shape)), action=None))

    def __call__(self, *args: Any, action: Array | None = None, train: bool = False) -> Any:
        """Call the module. The last argument is its input, `[B, ...]`."""
        shape = jax.tree.map(lambda x: x.shape[1:], args[-1])
        if self.is_initializing() and not self.variables.get(_STATISTICS):
            self._keep_statistics(self.module(shape, train=True), args, action)
        module = self.module(shape, train)
        for _, stream in nnx.iter_graph(module) if train else ():
            if isinstance(stream, nnx.RngStream):
                stream.key[...] = self.make_rng(DROPOUT)
        kept, options = _other_arrays(module), offered(module, action=action, train=train)
        result, *sown = nnx.capture(module, *dict.fromkeys(_sown_types()))(*args, **options)
        for state in sown:
            for path, variable in nnx.to_flat_state(state):
                if LOSSES in (path[-1], type(variable).__name__.lower()):
                    for loss in jax.tree.leaves(variable):
                        self.sow(LOSSES, "/".join(map(str, path)), loss)
        if train:
            now = _flat(nnx.state(module, nnx.BatchStat))
            self._put(_STATISTICS, {path: now[path] for path in self._own(_STATISTICS)})
        for name, array in _other_arrays(module, fixed=not train).items():
            if array is not kept.get(name):
                raise ConfigError.at(
                    self.source.key,
                    f"{self.nnx_name} changes {name} when it is called. Only BatchNorm's "
                    "statistics and dropout's keys may change, and not while the policy acts. Call "
                    "those layers without use_running_average=False or deterministic=False.",
                )
        return result

    @nn.nowrap
    def _keep_statistics(self, module: Any, args: tuple[Any, ...], action: Array | None) -> None:
        """Give each member the statistics that training moves. Frozen ones stay constants."""
        if before := _flat(nnx.state(module, nnx.BatchStat)):
            module(*args, **offered(module, action=action, train=True))
            after = _flat(nnx.state(module, nnx.BatchStat))
            self._put(_STATISTICS, {path: x for path, x in before.items() if x is not after[path]})

    def initialize_carry(self, key: Array, input_shape: tuple[int, ...]) -> Any:
        initialize = self.module(input_shape[1:]).initialize_carry
        takes_rngs = "rngs" in inspect.signature(initialize).parameters
        return initialize(input_shape, **({"rngs": nnx.Rngs(key)} if takes_rngs else {}))

    @nn.nowrap
    def module(self, shape: Any, train: bool = False) -> Any:
        """The NNX module with this one's `params`, which are drawn if there are none yet.

        For training, a layer that was built frozen stays so, which `module.train()` would undo.
        """
        graph, params, statistics, others = self.source.template(shape)
        if self.is_initializing() and not self.variables.get("params"):
            new = self.source.build(shape, nnx.Rngs(self.make_rng("params")))
            self._put("params", _flat(nnx.state(new, nnx.Param)))
        own = self._read("params", params), self._read(_STATISTICS, statistics)
        module = nnx.merge(graph, *own, others, copy=True)
        for _, layer in nnx.iter_modules(module):
            if getattr(layer, "conv_general_dilated", None) is jax.lax.conv_general_dilated:
                layer.conv_general_dilated = convolution  # type: ignore[attr-defined]
            if isinstance(layer, nnx.BatchNorm):
                object.__setattr__(layer, "__class__", _without_padding(type(layer)))
            for flag in ("deterministic", "use_running_average"):
                if getattr(layer, flag, False) is None:
                    setattr(layer, flag, False)
        if not train:
            module.eval()
        return module

    @nn.nowrap
    def _own(self, collection: str) -> dict[Path, Array]:
        return traverse_util.flatten_dict(self.variables.get(collection, {}))

    @nn.nowrap
    def _put(self, collection: str, flat: dict[Path, Array]) -> None:
        for name, value in traverse_util.unflatten_dict(flat).items():
            self.put_variable(collection, name, value)

    @nn.nowrap
    def _read(self, collection: str, like: Any) -> Any:
        own = self._own(collection)
        return jax.tree.map_with_path(lambda path, x: own.get(_names(path), x), like)


@functools.cache
def _without_padding(kind: type) -> type:
    """Return a subclass of NNX's BatchNorm that follows `state.statistics_over`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Array:
        return batch_norm(self, functools.partial(kind.__call__, self), *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})  # type: ignore[misc]


def _names(path: tuple[Any, ...]) -> Path:
    return tuple(str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey))


def _flat(state: Any) -> dict[Path, Array]:
    return {_names(path): x for path, x in jax.tree.leaves_with_path(state)}


def _other_arrays(module: nnx.Module, fixed: bool = True) -> dict[str, Any]:
    """Return the arrays that must not change. Unless `fixed`, statistics and random keys may."""
    free = nnx.Param if fixed else nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngState)
    return {".".join(path): x for path, x in _flat(nnx.state(module, nnx.Not(free))).items()}


def _sown_types(base: Any = nnx.Variable) -> Iterator[type[nnx.Variable[Any]]]:
    """The types that a module may sow a loss as. NNX drops what is sown as any other."""
    yield from (nnx.variable_type_from_name(LOSSES, allow_register=True), nnx.Intermediate)
    for each in base.__subclasses__():
        if not each.__module__.startswith("flax."):
            yield each
        yield from _sown_types(each)
