"""What comes before the dense layers: flattening, convolutions, or the user's module."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cpu import convolution
from jaxrl.config.sections import NetworkConfig
from jaxrl.errors import ConfigError
from jaxrl.networks.images import ImageLayout, layouts

_LARGE_IMAGE = 36  # the smallest that the network of Mnih et al. 2015 fits
_IMPALA_CHANNELS = (16, 32, 32)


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


def _max_pool(images: Array) -> Array:
    """The largest of each 3 x 3 pixels of `[B, H, W, C]`, at a stride of 2 and with SAME padding.

    It is made of slices, since the gradient of `nn.max_pool` is many times slower on a CPU.
    """
    for axis in (1, 2):
        side, edges = images.shape[axis], [(0, 0)] * 4
        edges[axis] = (side % 2, 1)
        padded = jnp.pad(images, edges, constant_values=-jnp.inf)
        a, b, c = (
            jax.lax.slice_in_dim(padded, i, i + side - 1 + side % 2, 2, axis) for i in range(3)
        )
        images = jnp.maximum(jnp.maximum(a, b), c)
    return images


class Convolution(nn.Module):
    """Square filters on images with these `axes`.

    The result of `NHWC` and `NCHW` is `NHWC`. That of `CHWN` is `CHWN`, and has no padding.
    """

    channels: int
    size: int
    stride: int
    kernel_init: Any
    padding: str = "VALID"
    axes: str = "NHWC"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        inputs = images.shape[self.axes.index("C")]
        kernel = self.param("kernel", self.kernel_init, (self.size**2 * inputs, self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        kernel, bias = kernel.astype(images.dtype), bias.astype(images.dtype)
        if self.axes == "CHWN":
            patches = _patches(images, self.size, self.stride)
            return jnp.tensordot(kernel.T, patches, 1) + bias[:, None, None, None]
        kernel = kernel.reshape(self.size, self.size, inputs, self.channels)
        strides, axes = (self.stride, self.stride), (self.axes, "HWIO", "NHWC")
        return convolution(images, kernel, strides, self.padding, dimension_numbers=axes) + bias


class ImageTorso(nn.Module):
    """Encodes every observation entry that is an image, and flattens the others."""

    config: NetworkConfig
    kernel_init: Any
    frame_stack: int = 1

    @nn.compact
    def __call__(self, features: Any) -> Array:
        leaves = jax.tree.leaves(features)
        found = layouts(self.config.image_layout, [x.shape[1:] for x in leaves], self.frame_stack)
        if not any(found):
            shapes = ", ".join(str(list(x.shape[1:])) for x in leaves)
            raise ConfigError.at(
                "network.torso",
                f"{self.config.torso} needs an image, but the observation is {shapes}. Use mlp.",
            )
        encode = self.impala if self.config.torso == "impala" else self.cnn
        entries = enumerate(zip(leaves, found, strict=True))
        dtype = jnp.dtype(self.config.dtype)
        return flatten(
            [encode(x.astype(dtype), how, f"conv_{i}") if how else x for i, (x, how) in entries]
        )

    @nn.nowrap
    def cnn(self, images: Array, layout: ImageLayout, name: str) -> Array:
        """A stack of convolutions without padding. The features are in the order `[B, C, H, W]`."""
        filters = _filters(self.config, min(layout.size[:2]))
        # Small filters on a small image run fastest as one matrix product, with the batch last.
        small = min(layout.size[:2]) < _LARGE_IMAGE and all(size <= 3 for _, size, _ in filters)
        if small:
            x, axes = layout.batch_last(images), "CHWN"
        elif layout.channels_first:  # the first layer reads them as they are
            x, axes = images.reshape(-1, layout.size[2], *layout.size[:2]), "NCHW"
        else:
            x, axes = layout.channels_last(images), "NHWC"
        for i, (channels, size, stride) in enumerate(filters):
            height, width = (x.shape[axes.index(axis)] for axis in "HW")
            if size > min(height, width):
                raise ConfigError.at(
                    "network.kernel_sizes",
                    f"layer {i + 1} has {size} x {size} filters for an "
                    f"image of {height} x {width}. Use smaller filters or strides, another "
                    "network.image_layout, or torso mlp.",
                )
            layer = f"{name}_{i}"
            x = Convolution(channels, size, stride, self.kernel_init, "VALID", axes, name=layer)(x)
            axes = "CHWN" if small else "NHWC"
            x = self.activated(x, layer, axes.index("C"))
        return x.reshape(-1, x.shape[-1]).T if small else jnp.moveaxis(x, -1, 1)

    @nn.nowrap
    def impala(self, images: Array, layout: ImageLayout, name: str) -> Array:
        """The deep network of Espeholt et al. 2018, figure 3.

        Each stage is a convolution, max pooling that halves the image, and two residual blocks.
        """

        def convolve(x: Array, channels: int, name: str) -> Array:
            return Convolution(channels, 3, 1, self.kernel_init, "SAME", name=name)(x)

        x = layout.channels_last(images)
        for stage, channels in enumerate(self.config.channels or _IMPALA_CHANNELS):
            x = _max_pool(convolve(x, channels, f"{name}_{stage}"))
            for block in range(2):
                residual = x
                for layer in (f"{name}_{stage}_block_{block}_{i}" for i in range(2)):
                    residual = convolve(self.activated(residual, layer), channels, layer)
                x += residual
        return self.activated(x, f"{name}_out")

    @nn.nowrap
    def activated(self, x: Array, layer: str, channel_axis: int = -1) -> Array:
        if self.config.layer_norm:
            axes: dict[str, Any] = {"reduction_axes": channel_axis, "feature_axes": channel_axis}
            x = nn.LayerNorm(dtype=x.dtype, name=f"{layer}_norm", **axes)(x)
        return activation(self.config)(x)
