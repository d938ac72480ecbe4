"""Which entries of an observation a CNN takes for images, and how it reads their axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

_MOST_COLOURS = 4


class ImageLayout(NamedTuple):
    """An image is `[..., H, W, C]` or `[..., C, H, W]`. Stacked frames become more channels."""

    shape: tuple[int, ...]  # of one image, with at least three axes
    channels_first: bool
    doubtful: bool = False  # guessed from a shape that could well mean another layout

    @property
    def name(self) -> str:
        return "chw" if self.channels_first else "stacked_hwc" if len(self.shape) > 3 else "hwc"

    @property
    def size(self) -> tuple[int, int, int]:
        """The height, the width and the number of channels."""
        height, width = self.shape[-2:] if self.channels_first else self.shape[-3:-1]
        return height, width, math.prod(self.shape) // (height * width)

    def batch_last(self, images: Array) -> Array:
        """Arrange images as `[C, H, W, B]`. With a few channels last, a CPU is half as fast."""
        height, width, channels = self.size
        if self.channels_first:
            return images.reshape(-1, channels, height, width).transpose(1, 2, 3, 0)
        if len(self.shape) == 3:
            return images.reshape(-1, *self.shape).transpose(3, 1, 2, 0)
        stacked = images.transpose(1, 4, 2, 3, 0)
        return stacked.reshape(channels, height, width, -1)

    def channels_last(self, images: Array) -> Array:
        """Arrange images as `[B, H, W, C]`, with the channels in the order of `batch_last`."""
        height, width, channels = self.size
        if self.channels_first:
            return images.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        stacked = images if len(self.shape) == 3 else images.transpose(0, 2, 3, 1, 4)
        return stacked.reshape(-1, height, width, channels)


def layouts(
    setting: str, shapes: Sequence[tuple[int, ...]], frame_stack: int = 1
) -> list[ImageLayout | None]:
    """The layout of each entry under `network.image_layout`; None for one that is no image.

    An image has two to four axes. Beside one with fewer, `auto` takes none with four for an image.
    Under `env.frame_stack`, an entry is read by the shape of one frame, which has two or three.
    """
    if frame_stack > 1:
        return [_stack_layout(setting, shape) for shape in shapes]
    stacks = setting != "auto" or not any(len(shape) in (2, 3) for shape in shapes)
    most = 4 if stacks else 3
    return [_layout(setting, shape) if 2 <= len(shape) <= most else None for shape in shapes]


def _stack_layout(setting: str, shape: tuple[int, ...]) -> ImageLayout | None:
    if len(shape) == 3:
        return ImageLayout(shape, True)
    return _layout(setting, shape) if len(shape) == 4 else None


def _layout(setting: str, shape: tuple[int, ...]) -> ImageLayout:
    if len(shape) == 2:
        return ImageLayout((*shape, 1), False)
    if setting != "auto":
        # A stack with three axes holds frames without colours, which are then its channels.
        return ImageLayout(
            shape, setting == "chw" or (setting == "stacked_hwc" and len(shape) == 3)
        )
    a, b, c = shape[-3:]
    if a < min(b, c) and (b == c or a <= _MOST_COLOURS):
        return ImageLayout(shape, True, doubtful=b != c and c <= _MOST_COLOURS)
    return ImageLayout(shape, False, doubtful=not (c < min(a, b) or a == b != c or c == 1))
