"""What comes before the dense layers: flattening, convolutions, or the user's module."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.sections import NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.networks.images import layouts

_LARGE_IMAGE = 36  # the smallest that the network of Mnih et al. 2015 fits


def flatten(features: Any) -> Array:
    """A tree of `[B, ...]` arrays as one `[B, F]`."""
    leaves = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(features)]
    return jnp.concatenate(leaves, -1)


def activation(config: NetworkConfig) -> Callable[[Array], Array]:
    return getattr(nn, config.activation)


def _filters(config: NetworkConfig, side: int) -> list[tuple[int, int, int]]:
    if config.channels is None and side >= _LARGE_IMAGE:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    channels = config.channels or (16,)
    sizes, strides = (
        config.kernel_sizes or [3] * len(channels),
        config.strides or [1] * len(channels),
    )
    return list(zip(channels, sizes, strides, strict=True))


def _patches(image: Array, size: int, stride: int) -> Array:
    """Each position's `size` x `size` patch, in the order of a convolution's kernel."""
    rows, columns = (n - size + 1 for n in image.shape[1:3])
    shifts = [(i, j) for i in range(size) for j in range(size)]
    return jnp.concatenate(
        [image[:, i : i + rows : stride, j : j + columns : stride] for i, j in shifts]
    )


class Convolution(nn.Module):
    channels: int
    size: int
    stride: int
    kernel_init: Any

    @nn.compact
    def __call__(self, image: Array) -> Array:
        inputs = len(image)
        kernel = self.param("kernel", self.kernel_init, (self.size**2 * inputs, self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))[:, None, None, None]
        if self.size <= 3:
            # As a matrix product, which unlike a convolution stays fast when vmapped over members.
            return jnp.tensordot(kernel.T, _patches(image, self.size, self.stride), 1) + bias
        kernel = kernel.reshape(self.size, self.size, inputs, self.channels)
        layout = ("CHWN", "HWIO", "CHWN")
        strides = (self.stride, self.stride)
        return (
            jax.lax.conv_general_dilated(image, kernel, strides, "VALID", None, None, layout) + bias
        )


class CNN(nn.Module):
    """Convolves every observation entry that is an image, and flattens the others."""

    config: NetworkConfig
    kernel_init: Any

    @nn.compact
    def __call__(self, features: Any) -> Array:
        leaves = jax.tree.leaves(features)
        found = layouts(self.config.image_layout, [x.shape[1:] for x in leaves])
        if not any(found):
            shapes = ", ".join(str(list(x.shape[1:])) for x in leaves)
            raise ConfigError(
                f"network.torso: cnn needs an image, but the observation is {shapes}. Use mlp."
            )
        entries = enumerate(zip(leaves, found, strict=True))
        return flatten(
            [self.convolve(how.batch_last(x), i) if how else x for i, (x, how) in entries]
        )

    @nn.nowrap
    def convolve(self, x: Array, entry: int) -> Array:
        """`[C, H, W, B]` to `[B, F]`."""
        for i, (channels, size, stride) in enumerate(_filters(self.config, min(x.shape[1:3]))):
            if size > min(x.shape[1:3]):
                raise ConfigError(
                    f"network.kernel_sizes: layer {i + 1} has {size} x {size} filters for an "
                    "image of "
                    f"{x.shape[1]} x {x.shape[2]}. Use smaller filters or strides, another "
                    "network.image_layout, or torso mlp."
                )
            x = Convolution(channels, size, stride, self.kernel_init, name=f"conv_{entry}_{i}")(x)
            if self.config.layer_norm:
                x = nn.LayerNorm(reduction_axes=0, feature_axes=0, name=f"conv_{entry}_{i}_norm")(x)
            x = activation(self.config)(x)
        return x.reshape(-1, x.shape[-1]).T
