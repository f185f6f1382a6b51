"""Random crops, flips, colour changes and erasures of a whole batch."""

import torch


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
    rows, columns = (
        torch.arange(length, device=images.device) - corners[:, axis, None]
        for axis, length in enumerate(images.shape[2:])
    )
    inside = ((rows >= 0) & (rows < side))[:, :, None] & ((columns >= 0) & (columns < side))[:, None]
    return torch.lerp(images, images.mean((2, 3), keepdim=True), inside[:, None].to(images.dtype))
