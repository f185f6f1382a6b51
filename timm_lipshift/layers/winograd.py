"""3x3 convolutions on maps of up to 4x4 pixels with a quarter of the multiplications (Toom-Cook).

It rounds some ten times worse than the direct sum, so it serves float32 training only.
"""

from functools import cache

import torch
from torch import Tensor

_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)


@torch.jit.unused
def pays(x: Tensor) -> bool:
    """Transforming the kernel has a fixed cost, which a batch of some size repays on a CPU."""
    plain = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and max(x.shape[2:]) <= 4 and x.shape[0] >= 32


@torch.jit.unused
def conv3x3(x: Tensor, kernel: Tensor) -> Tensor:
    """Give `F.conv2d(x, kernel, padding=1)`, in channels-last memory."""
    (batch, inputs, height, width), outputs = x.shape, len(kernel)
    to_points, taps_to_points, from_points = _transforms(height, width)
    pixels = x.permute(2, 3, 0, 1).reshape(height * width, -1)
    values = (to_points @ pixels).view(-1, batch, inputs)
    matrices = (taps_to_points @ kernel.reshape(-1, 9).T).view(-1, outputs, inputs)
    # In this order the large gradient, the kernel's, comes out in the layout that it is needed in.
    result = from_points @ (matrices @ values.mT).flatten(1)
    return result.view(height, width, outputs, batch).permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)
def _transforms(height: int, width: int) -> list[Tensor]:
    pairs = zip(_axis_transforms(height), _axis_transforms(width), strict=True)
    return [torch.kron(down.contiguous(), across.contiguous()).float() for down, across in pairs]


def _axis_transforms(length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Multiply a row and three taps as polynomials: evaluate both, and interpolate the middle terms."""
    if length == 2:  # Karatsuba's three products beat interpolation's four
        tables = [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]
        row, taps, middle = (torch.tensor(table, dtype=torch.float64) for table in tables)
        return row, taps, middle

    def evaluate(terms: int) -> Tensor:
        finite = torch.tensor(_POINTS[: length + 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])

    return evaluate(length), evaluate(3).flip(1), evaluate(length + 2).inverse()[1:-1]
