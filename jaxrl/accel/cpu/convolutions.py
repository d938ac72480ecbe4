"""Convolutions in the form that a CPU runs fastest, with their gradients.

Inside a loop, XLA's CPU back end runs the convolutions that autodiff writes over ten times slower
than outside one. And for a large batch, even a plain convolution spends most of its time on fresh
memory. Here a convolution and both its gradients are matrix products with the images' patches, for
a few images at a time.

Axes: `B` images, `H` rows, `W` columns, `I` input channels, `O` output channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.accel.cpu.products import is_plain, unfused

_NHWC = ("NHWC", "HWIO", "NHWC")
_FROM_NCHW = ("NCHW", "HWIO", "NHWC")
_PATCH_FLOATS = 2**19  # at once, so that they are still in the cache when they are multiplied


def convolution(
    images: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = _NHWC,
    **options: Any,
) -> Array:
    """`lax.conv_general_dilated`, by default for `[B, H, W, I]` and a kernel `[h, w, I, O]`.

    It can be a Flax layer's `conv_general_dilated`. The images may also be `NCHW`. A convolution
    with any other layout, or with groups or dilation, is left to XLA.
    """
    axes = lax.conv_dimension_numbers(images.shape, kernel.shape, dimension_numbers)
    last, first = (
        axes == lax.conv_dimension_numbers((1,) * 4, (1,) * 4, known)
        for known in (_NHWC, _FROM_NCHW)
    )
    groups = [options.get(f"{kind}_group_count", 1) for kind in ("feature", "batch")]
    if (
        is_plain()
        or not (last or first)
        or options.get("preferred_element_type") is not None
        or math.prod([*(lhs_dilation or ()), *(rhs_dilation or ()), *groups]) > 1
    ):
        return lax.conv_general_dilated(
            images, kernel, strides, padding, lhs_dilation, rhs_dilation, axes, **options
        )
    if isinstance(padding, str):
        sides = images.shape[2:] if first else images.shape[1:3]
        padding = lax.padtype_to_pads(sides, kernel.shape[:2], strides, padding)
    edges = [(0, 0, 0), *((*edge, 0) for edge in padding)]
    edges.insert(1 if first else 3, (0, 0, 0))
    wide = jnp.promote_types(images.dtype, jnp.float32)  # for the sums, as on an accelerator
    padded = lax.pad(images.astype(wide), jnp.zeros((), wide), edges)
    geometry = _Geometry(padded.shape[1:], kernel.shape[:2], tuple(strides), first)
    matrix = (jnp.moveaxis(kernel, 2, 0) if first else kernel).reshape(-1, kernel.shape[3])
    return _convolve(geometry, padded, matrix.astype(wide)).astype(images.dtype)


class _Geometry(NamedTuple):
    """Where the patches of one padded image lie. A patch's axes are in the image's order."""

    image: tuple[int, ...]  # [H, W, I], or [I, H, W]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    channels_first: bool

    @property
    def sides(self) -> tuple[int, ...]:
        return self.image[1:] if self.channels_first else self.image[:2]

    @property
    def channels(self) -> int:
        return self.image[0 if self.channels_first else 2]

    @property
    def positions(self) -> tuple[int, ...]:
        """The rows and columns of the result."""
        axes = zip(self.sides, self.size, self.strides, strict=True)
        return tuple(max(0, (side - size) // stride + 1) for side, size, stride in axes)

    def patches(self, images: Array) -> Array:
        """Each position's patch, `[B * positions, patch]`."""
        corners = np.indices((len(images), *self.positions)).reshape(3, -1).T * (1, *self.strides)
        if self.channels_first:
            extent, indexed = (1, self.channels, *self.size), (0, 2, 3)
        else:  # with columns and channels as one axis, each row of a patch is copied in one piece
            images = images.reshape(*images.shape[:2], -1)
            corners = corners * (1, 1, self.channels)
            extent, indexed = (1, self.size[0], self.size[1] * self.channels), (0, 1, 2)
        axes = lax.GatherDimensionNumbers(tuple(range(1, images.ndim)), (0,), indexed)
        found = unfused(
            lambda x: lax.gather(x, corners, axes, extent, mode="promise_in_bounds"), images
        )
        return found.reshape(len(corners), -1)

    def summed(self, patches: Array) -> Array:
        """The transpose of `patches`: each pixel gets the sum of the patches that cover it."""
        (down, across), (rows, columns) = self.strides, self.positions
        if self.channels_first:
            x = jnp.moveaxis(patches.reshape(-1, rows, columns, self.channels, *self.size), 3, 5)
        else:
            x = patches.reshape(-1, rows, columns, *self.size, self.channels)
        # In blocks of one stride, each part of a patch lands a whole number of blocks further on.
        high, wide = -(-self.size[0] // down), -(-self.size[1] // across)
        x = _padded(x, {3: (0, high * down - self.size[0]), 4: (0, wide * across - self.size[1])})
        x = x.reshape(len(x), rows, columns, high, down, wide, -1)
        total: Any = sum(
            _padded(x[:, :, :, i, :, j], {1: (i, high - 1 - i), 2: (j, wide - 1 - j)})
            for i, j in np.ndindex(high, wide)
        )
        x = total.swapaxes(2, 3).reshape(len(x), total.shape[1] * down, -1, self.channels)
        x = _padded(x, {axis: (0, self.sides[axis - 1] - x.shape[axis]) for axis in (1, 2)})
        return jnp.moveaxis(x, 3, 1) if self.channels_first else x

    def in_parts(self, step: Callable[..., Any], start: Any, *batches: Array) -> tuple[Any, Any]:
        """`lax.scan` of `step` over a few images of the `batches` at a time."""
        count, floats = len(batches[0]), math.prod([*self.positions, *self.size, self.channels])
        most = max(1, _PATCH_FLOATS // max(floats, 1))
        if count <= most:
            return step(start, batches)
        size = max(n for n in range(1, most + 1) if count % n == 0)
        end, parts = lax.scan(step, start, [x.reshape(-1, size, *x.shape[1:]) for x in batches])
        return end, jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), parts)


def _padded(x: Array, edges: dict[int, tuple[int, int]]) -> Array:
    """`x` with zeros before and after some axes. A negative number crops."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(*edges.get(i, (0, 0)), 0) for i in range(x.ndim)])


def _product(geometry: _Geometry, images: Array, matrix: Array) -> Array:
    def step(_: None, some: Sequence[Array]) -> tuple[None, Array]:
        out = unfused(jnp.matmul, geometry.patches(some[0]), matrix)
        return None, out.reshape(len(some[0]), *geometry.positions, matrix.shape[1])

    return geometry.in_parts(step, None, images)[1]


def _forward(geometry: _Geometry, images: Array, matrix: Array) -> tuple[Array, Any]:
    images = unfused(lambda x: x, images)  # or XLA computes them again for the gradient
    return _product(geometry, images, matrix), (images, matrix)


def _backward(geometry: _Geometry, saved: Any, cotangent: Array) -> tuple[Array, Array]:
    images, matrix = saved
    across = unfused(jnp.transpose, matrix)

    def for_images(_: None, some: Sequence[Array]) -> tuple[None, Array]:
        return None, geometry.summed(unfused(jnp.matmul, some[0].reshape(-1, len(across)), across))

    def for_matrix(total: Array, some: Sequence[Array]) -> tuple[Array, None]:
        return total + some[1].reshape(-1, len(across)).T @ geometry.patches(some[0]), None

    return (
        geometry.in_parts(for_images, None, cotangent)[1],
        geometry.in_parts(for_matrix, jnp.zeros_like(across), images, cotangent)[0].T,
    )


_convolve = jax.custom_vjp(_product, nondiff_argnums=(0,))
_convolve.defvjp(_forward, _backward)
