"""Stand-ins for frozen layers. Each gives the same bits, and has done once what every pass would repeat."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import BatchCenter, InputFilter, NormalizedHead, NormalizedLinear, PartialAbs, PatchConv, Shift
from ..layers.input_filter import filtered
from ..proof import Size
from ..proof.cache import copy_of
from ..proof.integrity import is_built_in


def prepared(layer: nn.Module, size: Size, device: torch.device) -> nn.Module:
    """Give the stand-in for a frozen layer on inputs of this size, or the layer itself if it has none."""
    match layer if is_built_in(layer) else None:
        case PatchConv() as conv if conv.weight.shape[2] == 1:
            return Product(conv.weight.flatten(1), conv.bias)
        case PatchConv():  # in channels-last memory the kernel already is the matrix
            return copy_of(layer, lambda tensor: tensor, {}).to(memory_format=torch.channels_last)
        case BatchCenter() as center:
            return Translation((center.bias - center.running_mean)[:, None, None])
        case PartialAbs() as activation:
            return Fold(activation.fraction)
        case Shift() as shift if shift.circular and size[0] >= shift.divisions:
            positions = torch.arange(size[1] * size[2]).view(1, 1, *size[1:]).expand(1, *size)
            sources = shift(positions)[0, : size[0] // shift.divisions * 4].flatten(1).T
            return Gather(sources.contiguous()).to(device)
        case InputFilter() as cosine_filter:  # on the CPU, so that these are the very cosines of the proof
            return Filter(*cosine_filter.factors(size[1], size[2], cosine_filter.damping.cpu())).to(device)
        case NormalizedHead(fc=NormalizedLinear() as fc) as head:
            return nn.Sequential(head.norm, head.pool, Product(fc.unit_rows(), fc.bias))
    return layer


def overwrite_where_safe(layers: list[nn.Module]) -> None:
    """Let each stand-in write over its input if the layer before made that anew, so that nobody holds it."""
    running = [layer for layer in layers if type(layer) is not nn.Identity]
    for before, layer in zip(running, running[1:], strict=False):
        if isinstance(layer, Overwriting):
            layer.inplace = type(before) in (Product, PatchConv) or isinstance(before, Overwriting)


class Overwriting(nn.Module):
    """With `inplace` it writes its result over its input, which crosses memory less."""

    inplace = False

    def overwrites(self) -> bool:
        return self.inplace and not (torch.is_grad_enabled() or torch.compiler.is_compiling())


class Translation(Overwriting):
    offset: Tensor

    def __init__(self, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset)

    def forward(self, x: Tensor) -> Tensor:
        return x.add_(self.offset) if self.overwrites() else x + self.offset


class Fold(Overwriting):
    """The absolute value of a leading `fraction` of the channels."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def forward(self, x: Tensor) -> Tensor:
        rows, count = x.movedim(1, -1), int(x.shape[1] * self.fraction)
        if self.overwrites():
            x[:, :count].abs_()
            return x
        return torch.cat([rows[..., :count].abs(), rows[..., count:]], -1).movedim(-1, 1)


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
        if self.overwrites():
            rows[:, :, : sources.shape[1]] = moved
        else:
            rows = torch.cat([moved, rows[:, :, sources.shape[1] :]], 2)
        return rows.view(batch, height, width, channels).permute(0, 3, 1, 2)


class Filter(nn.Module):
    """The input filter at one size, with its cosines worked out."""

    def __init__(self, *factors: Tensor) -> None:
        super().__init__()
        for name, factor in zip(("damping", "channels", "rows", "columns"), factors, strict=True):
            self.register_buffer(name, factor.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return filtered(x, *self.buffers())
