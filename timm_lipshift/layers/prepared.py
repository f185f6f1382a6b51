"""Stand-ins for frozen layers. Each gives the same bits, and has done once what every pass would repeat."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Overwriting(nn.Module):
    """It can also write its result over an input that nobody else holds, which crosses memory less."""

    def overwrite(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Translation(Overwriting):
    offset: Tensor

    def __init__(self, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.offset

    def overwrite(self, x: Tensor) -> Tensor:
        return x.add_(self.offset)


class Fold(Overwriting):
    """The absolute value of a leading `fraction` of the channels."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def forward(self, x: Tensor) -> Tensor:
        rows, count = x.movedim(1, -1), int(x.shape[1] * self.fraction)
        return torch.cat([rows[..., :count].abs(), rows[..., count:]], -1).movedim(-1, 1)

    def overwrite(self, x: Tensor) -> Tensor:
        x[:, : int(x.shape[1] * self.fraction)].abs_()
        return x


class Product(nn.Module):
    """One matrix and bias for the channels of NC or NCHW."""

    matrix: Tensor
    bias: Tensor | None

    def __init__(self, matrix: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.movedim(1, -1).contiguous(), self.matrix, self.bias).movedim(-1, 1)


class Gather(Overwriting):
    """Fetch each position of the leading channels from where `sources` [positions, channels] says."""

    sources: Tensor

    def __init__(self, sources: Tensor) -> None:
        super().__init__()
        self.register_buffer("sources", sources)

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels, height, width), sources = x.shape, self.sources
        rows = x.permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        moved = rows.gather(1, sources.expand(batch, -1, -1))
        rows = torch.cat([moved, rows[:, :, sources.shape[1] :]], 2)
        return rows.view(batch, height, width, channels).permute(0, 3, 1, 2)

    def overwrite(self, x: Tensor) -> Tensor:
        rows, sources = x.permute(0, 2, 3, 1).flatten(1, 2), self.sources
        rows[:, :, : sources.shape[1]] = rows.gather(1, sources.expand(len(x), -1, -1))
        return rows.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
