"""Mixes, crops, flips, colour changes and erasures of a whole batch."""

from typing import NamedTuple

import torch


class Draw(NamedTuple):
    """A batch of uint8 images, and every random choice for it. What is None is left out."""

    images: torch.Tensor
    labels: torch.Tensor
    partners: torch.Tensor | None = None
    patches: torch.Tensor | None = None
    """[N, 5]: the box that shows the partner, and its opacity."""
    shifts: torch.Tensor | None = None
    flips: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    erasures: torch.Tensor | None = None
    """[N, 4]: boxes, as top, left, bottom and right."""


def augmented(draw: Draw) -> torch.Tensor:
    """Give float32 images in [0, 1], in channels-last memory."""
    images = draw.images
    if draw.partners is not None and draw.patches is not None:
        opacity = _inside(draw.patches, images) * draw.patches[:, 4, None, None, None]
        images = torch.lerp(images.float(), draw.partners.float(), opacity)
    if draw.shifts is not None and draw.flips is not None:
        images = crop_and_flip(images, draw.shifts, draw.flips)
    if draw.factors is None and draw.erasures is None:
        return images.to(torch.float32, memory_format=torch.channels_last) / 255
    images = images / 255
    if draw.factors is not None:
        images = jitter_colours(images, draw.factors)
    if draw.erasures is not None:
        images = _erase(images, draw.erasures)
    return images.contiguous(memory_format=torch.channels_last)


def crop_and_flip(images: torch.Tensor, shifts: torch.Tensor, flips: torch.Tensor) -> torch.Tensor:
    """Crop NCHW images from their reflect-padded selves, then mirror those marked in `flips`.

    `shifts` is [N, 2]: how far down and right of centre each crop lies. Padding is never built: it is
    folded into the indices of one gather.
    """
    _, channels, height, width = images.shape
    rows = _reflected_positions(shifts[:, 0], height)
    columns = _reflected_positions(shifts[:, 1], width)
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    index = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    return images.flatten(2).gather(2, index[:, None].expand(-1, channels, -1)).view(images.shape)


def _reflected_positions(shifts: torch.Tensor, length: int) -> torch.Tensor:
    positions = torch.arange(length, device=shifts.device) + shifts[:, None]
    last = length - 1
    return last - (last - positions.abs()).abs()


def jitter_colours(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Scale the brightness, contrast and saturation of [0, 1] images by their row of `factors`, [N, 3]."""
    brightness, contrast, saturation = factors.to(images.dtype).T[:, :, None, None, None]
    grey = images.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    base = (level + (grey * (1 - saturation) - level) * contrast) * brightness
    return (images * (saturation * contrast * brightness)).add_(base).clamp_(0, 1)


def erase_squares(images: torch.Tensor, corners: torch.Tensor, side: int) -> torch.Tensor:
    """Fill one square of each image with the image's mean colour. `corners` is [N, 2]: top and left."""
    return _erase(images, torch.cat([corners, corners + side], 1))


def _erase(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    return torch.lerp(images, images.mean((2, 3), keepdim=True), _inside(boxes, images).to(images.dtype))


def _inside(boxes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """Give [N, 1, H, W] masks."""
    top, left, bottom, right = boxes.T[:4, :, None, None, None]
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
