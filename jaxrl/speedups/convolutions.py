"""Convolutions in the form that a CPU runs fastest, with their gradients.

XLA's CPU back end has fast code for one layout, NHWC, and changes other convolutions to it only
outside loops. Autodiff writes a convolution's gradients in other layouts, so inside a training loop
they run over ten times slower. Here they are an NHWC convolution and a matrix product.

Axes: `B` images, `H` rows, `W` columns, `I` input channels, `O` output channels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.speedups.products import is_plain, unfused

_NHWC = ("NHWC", "HWIO", "NHWC")
_PATCH_FLOATS = 2**18  # at once, so that they are still in the cache when they are multiplied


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

    It can be a Flax layer's `conv_general_dilated`. A convolution that is not over two axes, or
    that has groups or dilation, is left to XLA.
    """
    axes = lax.conv_dimension_numbers(images.shape, kernel.shape, dimension_numbers)
    groups = [options.get(f"{kind}_group_count", 1) for kind in ("feature", "batch")]
    if (
        is_plain()
        or axes != lax.conv_dimension_numbers((1,) * 4, (1,) * 4, _NHWC)
        or options.get("preferred_element_type") is not None
        or math.prod([*(lhs_dilation or ()), *(rhs_dilation or ()), *groups]) > 1
    ):
        return lax.conv_general_dilated(
            images, kernel, strides, padding, lhs_dilation, rhs_dilation, axes, **options
        )
    if images.dtype == kernel.dtype == jnp.bfloat16:  # sums are in float32, as on an accelerator
        wide = convolution(jnp.float32(images), jnp.float32(kernel), strides, padding)
        return wide.astype(images.dtype)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)
    # Each block of pixels that a stride passes over becomes one pixel with more channels.
    image_edges, kernel_edges = [], []
    for side, size, stride, (before, after) in zip(
        images.shape[1:3], kernel.shape[:2], strides, padding, strict=True
    ):
        outputs, blocks = (before + side + after - size) // stride + 1, -(-size // stride)
        image_edges.append((before, (outputs + blocks - 1) * stride - side - before))
        kernel_edges.append((0, blocks * stride - size))
    filters = _in_blocks(jnp.moveaxis(kernel, -1, 0), kernel_edges, strides)
    blocked = _in_blocks(images, image_edges, strides)
    return _unstrided(blocked, jnp.moveaxis(filters, 0, -1))


def _in_blocks(x: Array, edges: Sequence[tuple[int, int]], block: Sequence[int]) -> Array:
    """Pad or crop `[B, H, W, I]` by `edges`, and move each block of pixels into the channels."""
    x = lax.pad(x, jnp.zeros((), x.dtype), [(*edge, 0) for edge in ((0, 0), *edges, (0, 0))])
    count, rows, columns = len(x), x.shape[1] // block[0], x.shape[2] // block[1]
    x = x.reshape(count, rows, block[0], columns, block[1] * x.shape[3]).swapaxes(2, 3)
    return x.reshape(count, rows, columns, math.prod(x.shape[3:]))


def _convolve(images: Array, kernel: Array, padding: Any) -> Array:
    def nhwc(images: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(images, kernel, (1, 1), padding, None, None, _NHWC)

    return unfused(nhwc, images, kernel)  # or XLA folds the transpositions around it into it


@jax.custom_vjp
def _unstrided(images: Array, kernel: Array) -> Array:
    return _convolve(images, kernel, "VALID")


def _forward(images: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    images = unfused(lambda x: x, images)  # or XLA computes them again for the gradient
    return _convolve(images, kernel, "VALID"), (images, kernel)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    images, kernel = saved
    flipped, full = kernel[::-1, ::-1].swapaxes(2, 3), [(n - 1, n - 1) for n in kernel.shape[:2]]
    return _convolve(cotangent, flipped, full), _kernel_gradient(images, cotangent, kernel.shape)


_unstrided.defvjp(_forward, _backward)


def _kernel_gradient(images: Array, cotangent: Array, shape: tuple[int, ...]) -> Array:
    """The sum over all positions of the patch there times its cotangent, a few images at a time."""
    (count, rows, columns, outputs), patch = cotangent.shape, math.prod(shape[:3])
    most = max(1, _PATCH_FLOATS // (rows * columns * patch))
    size = max(n for n in range(1, most + 1) if count % n == 0)
    # With columns and channels as one axis, a gather copies each row of a patch in one piece.
    corners = np.indices((size, rows, columns)).reshape(3, -1).T * (1, 1, shape[2])
    axes = lax.GatherDimensionNumbers((1, 2), (0,), (0, 1, 2))

    def patches(images: Array) -> Array:
        extent = (1, shape[0], shape[1] * shape[2])
        return lax.gather(images, corners, axes, extent, mode="promise_in_bounds")

    def add(total: Array, some: tuple[Array, Array]) -> tuple[Array, None]:
        return total + some[1].T @ unfused(patches, some[0]).reshape(-1, patch), None

    parts = (
        images.reshape(count // size, size, images.shape[1], -1),
        cotangent.reshape(count // size, -1, outputs),
    )
    return lax.scan(add, jnp.zeros((outputs, patch), images.dtype), parts)[0].T.reshape(shape)
