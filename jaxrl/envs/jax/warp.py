"""MuJoCo Warp as the physics of an env that jaxrl batches and resets itself.

Warp keeps the buffers that all its worlds share in `data._impl`, and a step computes them anew. So
a state is carried without them, which leaves plain arrays for each env, and each call gets blank
ones. Their room for contacts is a total, and follows the number of worlds under all `vmap`s.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx.third_party.mujoco_warp import OverflowType

from jaxrl.config.layers import flatten
from jaxrl.config.sections import EnvConfig
from jaxrl.core.control import for_any_member
from jaxrl.errors import ConfigError

_MOST_WORLDS = 8192  # for which Playground's tasks state their room
# The argument of `make_data` that gives each kind of overflow its room. Others are no overflows,
# or have no such argument.
_ROOMS = {
    "njmax": ("constraints", OverflowType.NEFC | OverflowType.NJMAX_NNZ),
    "naconmax": ("contacts", OverflowType.BROADPHASE | OverflowType.NARROWPHASE),
    "naccdmax": ("convex contacts", OverflowType.CCD),
}


def prepared(model: Any) -> Any:
    """Return a model that prints nothing for each world at each limit, and that JAX can pass on.

    MuJoCo 4.2 keeps the kinds of a model's sensors as the bits of a Python integer, which JAX
    refuses above 32 bits. Warp reads such a number while it is traced, and so exactly.
    """
    wide = {k: x for k, x in vars(model._impl).items() if type(x) is int and x >= 2**31}
    changes = {f"_impl.{name}": np.int64(x) for name, x in wide.items()}
    return model.tree_replace({**changes, "opt._impl.warn_overflow": 0})


class Warp:
    """Calls the `reset` and `step` of an env on Warp.

    Attributes:
        failure: The error for an overflow, once the compiled program has met one.
    """

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self._env, self.failure = env, list[ConfigError]()
        self._keys = {key.rpartition(".")[2]: f"env.kwargs.{key}" for key in flatten(config.kwargs)}
        self._asked: dict[str, Any] = {}  # the sizes that the env gives `make_data`
        self._contexts: dict[int, Any] = {}

    def sized(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt `call(params, key)` or `call(params, state, action)`, which give a state."""

        def for_worlds(worlds: int, params: Any, *arguments: Any) -> Any:
            with self._room_for(worlds):
                if len(arguments) > 1:
                    with jax.ensure_compile_time_eval():
                        blank = mjx.make_data(self._env.mj_model, impl="warp", **self._asked)._impl
                    arguments = _with_buffers(arguments[0], blank), arguments[1]
                state = call(params, *arguments)
            flags = state.data._impl.overflow.reshape(())
            for name, (_, bits) in _ROOMS.items():
                report = functools.partial(
                    self._report, name, getattr(state.data._impl, name), worlds
                )
                full = flags & int(bits) > 0
                jax.lax.cond(
                    for_any_member(full), lambda f=report: jax.debug.callback(f), lambda: None
                )
                # This stops the member before it learns from physics that has gone wrong.
                state = state.replace(reward=jnp.where(full, jnp.nan, state.reward))
            return _with_buffers(state, None)

        return _as_one_batch(for_worlds)

    @contextlib.contextmanager
    def _room_for(self, worlds: int) -> Iterator[None]:
        """Let the env's own calls of `make_data`, and any renderer, serve that many worlds."""
        original = mjx.make_data

        def make_data(model: Any, **options: Any) -> Any:
            self._asked = {name: options.get(name) for name in _ROOMS}
            for name in ("naconmax", "naccdmax"):
                if options.get(name) != 0 and name not in self._keys:
                    stated = math.ceil((options.get(name) or 0) / _MOST_WORLDS)
                    options[name] = worlds * max(stated, self._usual_contacts(original))
            if options["naccdmax"] is None or options["naccdmax"] > options["naconmax"]:
                options["naccdmax"] = options["naconmax"]
            return original(model, **options)

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, mjx, "make_data", original)
            mjx.make_data = make_data
            if hasattr(self._env, "_rc_pytree"):
                self._env._rc_pytree = self._renderer(worlds).pytree()
            yield

    @functools.cache  # noqa: B019 (it lasts as long as the env)
    def _usual_contacts(self, make_data: Any) -> int:
        """Return the room that Warp itself would give one world of this model."""
        with jax.ensure_compile_time_eval():
            return make_data(self._env.mj_model, impl="warp")._impl.naconmax

    def _renderer(self, worlds: int) -> Any:
        if worlds not in self._contexts:
            options = self._env._config.vision_config.to_dict() | {"nworld": worlds}
            self._contexts[worlds] = mjx.create_render_context(mjm=self._env.mj_model, **options)
        return self._contexts[worlds]

    def _report(self, name: str, room: int, worlds: int) -> None:
        whose = "each env" if name == "njmax" else f"all {worlds:,} envs that step together"
        self.failure[:] = [
            ConfigError.at(
                self._keys.get(name, f"env.kwargs.{name}"),
                f"the physics had room for {room:,} {_ROOMS[name][0]} in {whose}, and needed more, "
                f"so bodies would pass through one another. Set this to {max(4 * room, 64):,} or "
                "more in a new run.",
            )
        ]


def _with_buffers(state: Any, buffers: Any) -> Any:
    return state.replace(data=state.data.replace(_impl=buffers))


def _as_one_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function(worlds, *args)` under exactly one `vmap`, whatever `vmap`s lie around the call.

    Warp needs the number of all worlds, and its renderer gives other shapes without a `vmap`.
    """

    @jax.custom_batching.custom_vmap
    def batch(*args: Any) -> Any:
        worlds = len(jax.tree.leaves(args)[0])
        return jax.vmap(functools.partial(function, worlds))(*args)

    @batch.def_vmap
    def merged(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        def merge(x: Any, has_axis: bool) -> Any:
            return jax.lax.collapse(x if has_axis else jax.lax.broadcast(x, [size]), 0, 2)

        result = batch(*jax.tree.map(merge, args, tuple(batched)))
        result = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: jax.tree.map(lambda x: x[0], batch(*jax.tree.map(lambda x: x[None], args)))
