"""Random crops and flips of a whole batch."""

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
