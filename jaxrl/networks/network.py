"""The Flax module behind each of an agent's networks: torso, dense layers, core and heads."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cpu import product
from jaxrl.config.sections import NetworkConfig
from jaxrl.core.reductions import Shards
from jaxrl.core.rows import merge_axes
from jaxrl.core.types import LOSSES, Outputs
from jaxrl.networks import torsos
from jaxrl.networks.cores import KINDS, Core, TimeLoops
from jaxrl.networks.custom import CustomCore, CustomModules, offered, with_fast_convolutions
from jaxrl.networks.images import layouts
from jaxrl.networks.state import DROPOUT, Kept, Training, statistics_over


def _initializers(orthogonal: bool, gain: float, inputs: int) -> dict[str, Any]:
    """Orthogonal with zero biases, or PyTorch's default: the two that CleanRL uses."""
    if orthogonal:
        return {"kernel_init": nn.initializers.orthogonal(gain)}

    def uniform(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        bound = (shape[0] if len(shape) > 1 else inputs) ** -0.5
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return {"kernel_init": uniform, "bias_init": uniform}


def inputs_of(config: NetworkConfig, features: Any) -> Any:
    """The entries of an observation that a tower with this config reads."""
    names = config.actor_inputs
    return features if names is None else {name: features[name] for name in sorted(names)}


def feature_widths(
    config: NetworkConfig, shapes: Sequence[tuple[int, ...]], frame_stack: int
) -> list[tuple[int, bool]]:
    """Count the features that a built-in torso makes of each input, and say if that is an image."""
    if not config.has_image_torso:
        return [(math.prod(shape), False) for shape in shapes]
    torso = torsos.ImageTorso(config, nn.initializers.zeros, frame_stack)

    def width(chosen: Sequence[tuple[int, ...]]) -> int:
        inputs = [jnp.zeros((1, *shape)) for shape in chosen]
        return jax.eval_shape(lambda: torso.init_with_output(jax.random.key(0), inputs)[0]).size

    found = layouts(config.image_layout, list(shapes), frame_stack)
    pairs = zip(shapes, found, strict=True)
    return [(width([shape]), True) if how else (math.prod(shape), False) for shape, how in pairs]


def first_layers(config: NetworkConfig, layers: Sequence[str]) -> list[str]:
    """List the kernels that read a tower's features, given the names of its layers."""
    if config.hidden or config.core != "none":
        return ["hidden_0/kernel" if config.hidden else "core/input/kernel"]
    heads = [name for name in dict.fromkeys(layers) if name != "torso"]
    return [f"{name}/kernel" for name in heads if name.endswith("_0") or not config.head_hidden]


class Tower(nn.Module):
    """The layers from the observation to some of a network's heads."""

    config: NetworkConfig
    heads: Mapping[str, int]
    gains: Mapping[str, float] | None
    custom: CustomModules
    loops: TimeLoops
    frame_stack: int

    @nn.compact
    def __call__(
        self,
        features: Any,
        first: Array,
        carry: Array,
        inputs: Array | None,
        training: Training | None,
    ) -> tuple[Outputs, Array]:
        config, steps = self.config, first.size

        def joined(x: Array) -> Array:
            return x if inputs is None else jnp.concatenate([x, inputs.reshape(steps, -1)], -1)

        x = merge_axes(inputs_of(config, features))
        if self.custom.torso is not None:
            x = self.own_torso(x, inputs, training)
            inputs = None if self.custom.sees_action else inputs
        elif config.has_image_torso:
            init = _initializers(self.gains is not None, math.sqrt(2), 1)["kernel_init"]
            x = torsos.ImageTorso(config, init, self.frame_stack, name="torso")(x)
        if config.core == "none":
            x = self.layers(joined(torsos.flatten(x)), config.hidden, "hidden")
            carries = jnp.zeros((*first.shape, 0))
        else:
            x = self.layers(torsos.flatten(x), config.hidden, "hidden")
            core: Any = (
                Core(config.core, config.core_size, self.loops, name="core")
                if self.custom.cell is None
                else functools.partial(CustomCore(self.custom, name="core"), train=bool(training))
            )
            x, carries = core(jnp.float32(x).reshape(*first.shape, -1), first, carry)
            x = joined(x.reshape(steps, -1))
            if inputs is not None and not config.head_hidden:  # or it would be linear in them
                x = self.layers(x, config.hidden or (config.core_size,), "joined")
        gains = self.gains or {}
        outputs = {
            name: self.dense(
                self.layers(x, config.head_hidden, name), size, gains.get(name, 1.0), name
            )
            for name, size in self.heads.items()
        }
        return {name: y.reshape(*first.shape, -1) for name, y in outputs.items()}, carries

    @nn.nowrap
    def own_torso(self, x: Any, inputs: Array | None, training: Training | None) -> Any:
        """Call a torso that is a module apart, on `[L * B, ...]`."""
        torso, rows = self.custom.torso_in(self), len(jax.tree.leaves(x)[0])
        given = x, merge_axes(inputs) if self.custom.sees_action else None
        with nn.intercept_methods(with_fast_convolutions), contextlib.ExitStack() as stack:
            if training:
                valid = training.valid.ravel()
                if training.beside:
                    other, action = merge_axes(training.beside)
                    more = inputs_of(self.config, other), None if given[1] is None else action
                    pairs = (given, valid), (more, valid)
                    given, valid = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), *pairs)
                stack.enter_context(statistics_over(valid, training.shards))
            y = torso(given[0], **offered(torso, action=given[1], train=bool(training)))
        return jax.tree.map(lambda part: part[:rows], y)

    @nn.nowrap
    def dense(self, x: Array, size: int, gain: float, name: str, dtype: Any = None) -> Array:
        """A linear layer. Without a `dtype`, as in a head, its product is in float32."""
        # Flax traces an initialiser at every call, only to check a shape. Zeros are quick to trace.
        first: dict[str, Any] = {"kernel_init": nn.initializers.zeros}
        if self.is_initializing():
            first = _initializers(self.gains is not None, gain, x.shape[-1])
        return nn.Dense(size, dtype=dtype, name=name, dot_general=product, **first)(x)

    @nn.nowrap
    def layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        dtype = jnp.dtype(self.config.dtype)
        for i, width in enumerate(widths):
            x = self.dense(x, width, math.sqrt(2), f"{name}_{i}", dtype)
            if self.config.layer_norm:
                x = nn.LayerNorm(dtype=dtype, name=f"{name}_{i}_norm")(x)
            x = torsos.activation(self.config)(x)
        return x


class Model(nn.Module):
    """One network on sequences. `learn.agent.Network` describes most of its fields."""

    config: NetworkConfig
    heads: Mapping[str, int]
    inputs: int
    vectors: Mapping[str, Sequence[float]]
    gains: Mapping[str, float] | None
    separable: Mapping[str, Sequence[str]]  # the heads of each tower, if they are not shared
    loops: TimeLoops = TimeLoops()
    custom: CustomModules = CustomModules()  # see `lookup.with_custom_modules`
    critic: bool = False
    frame_stack: int = 1  # of the observation
    kept: Kept = Kept()  # its state, which is stored among its parameters

    @nn.nowrap
    def first_params(self, key: Array, features: Any) -> Any:
        """Draw the parameters, with any state among them. `features` are `[1, 1, ...]`."""
        found = self.init(key, features, jnp.ones((1, 1), bool), jnp.zeros((1, self.carry_size)))
        return self.kept.merged(found["params"], found)

    @nn.nowrap
    def settled(self, params: Any, moved: Any) -> Any:
        """Return parameters as they are kept after a gradient step, with the state in `moved`."""
        return self.kept.merged(params, self.kept.variables(moved))

    @nn.nowrap
    def trained_on(
        self, params: Any, key: Array, valid: Array, shards: Shards, beside: Any, *arguments: Any
    ) -> tuple[tuple[Outputs, Array], Any, Any]:
        """Call it as in training. Also return the sown losses, and `params` with the new state."""
        training = Training(valid, shards, beside if self.kept.places else None)
        result, changed = self.apply(
            self.kept.variables(params),
            *arguments,
            training,
            rngs={DROPOUT: key},
            mutable=[LOSSES, *self.kept.collections],
        )
        return result, changed.get(LOSSES, {}), self.kept.merged(params, changed)

    @nn.nowrap
    def config_of(self, tower: str) -> NetworkConfig:
        """The config that builds a tower: for a critic, with its keys in place of the actor's."""
        config = self.config
        if not (self.critic or tower == "critic"):
            return config
        hidden = config.hidden if config.critic_hidden is None else config.critic_hidden
        return config.model_copy(update={"hidden": hidden, "actor_inputs": config.critic_inputs})

    @property
    def towers(self) -> dict[str, Mapping[str, int]]:
        """The heads of each tower. Towers share nothing."""
        config = self.config
        by_default = (config.core != "none" or config.has_image_torso) and not config.is_asymmetric
        if not self.separable or (by_default if config.shared is None else config.shared):
            return {"shared": self.heads} if self.heads else {}
        return {
            tower: {name: self.heads[name] for name in names}
            for tower, names in self.separable.items()
        }

    @property
    def has_modes(self) -> bool:
        """Whether it may act otherwise in training."""
        return self.custom.torso is not None or self.custom.cell is not None

    @property
    def carry_size(self) -> int:
        if self.custom.cell is not None:
            return len(self.towers) * self.custom.carry_size
        states = KINDS[self.config.core].states if self.config.core in KINDS else 0
        return len(self.towers) * states * self.config.core_size

    @nn.compact
    def __call__(
        self,
        features: Any,
        first: Array,
        carry: Array,
        inputs: Array | None = None,
        training: Training | None = None,
    ) -> tuple[Outputs, Array]:
        """`features`, `first` and `inputs` are `[L, B, ...]`, and `carry` is `[B, C]`.

        Returns the outputs `[L, B, K]` and the carry after each step `[L, B, C]`. The carry does
        not depend on `inputs`, so a caller that wants only the carry can leave them out.
        """
        if self.inputs and inputs is None:
            inputs = jnp.zeros((*first.shape, self.inputs))
        outputs: Outputs = {}
        carries = []
        parts = jnp.split(carry, len(self.towers), -1) if self.towers else []
        for (name, heads), part in zip(self.towers.items(), parts, strict=True):
            tower = Tower(
                self.config_of(name),
                heads,
                self.gains,
                self.custom,
                self.loops,
                self.frame_stack,
                name=name,
            )
            more, after = tower(features, first, part, inputs, training)
            outputs |= more
            carries.append(after)
        for name, start in self.vectors.items():
            vector = self.param(name, lambda _, start=start: jnp.asarray(start, jnp.float32))
            outputs[name] = jnp.broadcast_to(vector, (*first.shape, len(start)))
        return outputs, jnp.concatenate(carries or [jnp.zeros((*first.shape, 0))], -1)
