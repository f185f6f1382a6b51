"""Pooling and the normalised classifier."""

import math

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, product_up, round_up
from ..bounds.matrix import RowDistances
from ..bounds.rounding import biased_terms
from ..proof import LayerBound, Size, provable
from ..proof.chain import HeadBounds
from .base import LipschitzLayer, require_parts, weights
from .conv import orthogonal_
from .norm import CenterNorm


@provable
class AvgPool(LipschitzLayer):
    """The mean over all positions: NCHW in, NC out."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))

    def prove(self, size: Size) -> LayerBound:
        channels, positions = size[0], size[1] * size[2]
        gain = round_up(1 / math.sqrt(positions))
        rounding = Rounding.of(channels, gain, terms=positions, biased=positions - 1)
        return LayerBound(gain, "mean", (channels,), rounding, worst_case=WorstCase(positions + 2))


@provable
class MaxPool(LipschitzLayer):
    """The maximum over all positions: NCHW in, NC out. It keeps a small mark that a mean would hide."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))

    def prove(self, size: Size) -> LayerBound:
        return LayerBound(1.0, "maximum", size[:1])


_POOLS: dict[str, type[nn.Module]] = {"avg": AvgPool, "max": MaxPool, "": nn.Identity}


@provable
@register_notrace_module
class NormalizedLinear(LipschitzLayer):
    """A linear layer on NC inputs whose rows are scaled to length one (LLN; Singla et al. 2022)."""

    input_ranks = (1,)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        orthogonal_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.unit_rows(), self.bias)

    def unit_rows(self) -> Tensor:
        # Dividing by the largest entry first keeps the squares of tiny or huge weights in range.
        largest = self.weight.detach().abs().amax(1, keepdim=True)
        rows = self.weight / largest.masked_fill(largest == 0, 1)
        return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(0.5)

    def matrix(self, size: Size) -> Enclosure:
        return weights(self.weight, len(self.weight), size[0]).unit_rows()

    def rounding(self, size: Size) -> Rounding:
        """Model the error of one output, not of all together."""
        offset = float(weights(self.bias, len(self.weight)).magnitude.max())
        product = Rounding.of(1, offset=offset, terms=size[0], biased=biased_terms(self.matrix(size).value))
        return Rounding.of(1, terms=size[0]).then(product)

    def prove(self, size: Size) -> LayerBound:
        outputs = len(self.weight)
        rounding = self.rounding(size).then(Rounding(gain=math.sqrt(outputs)))
        norm = matrix_norm(self.matrix(size))
        return LayerBound(norm, "cholesky", (outputs,), rounding, worst_case=self.worst_case(size))

    def worst_case(self, size: Size) -> WorstCase:
        """The rows are scaled anew in each pass, and their lengths round too."""
        bias = weights(self.bias, len(self.weight)).value
        product = WorstCase.of_linear(self.matrix(size).value, bias, math.prod(size[1:]))
        return WorstCase(size[0] + 8).then(product)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


@provable
class NormalizedHead(LipschitzLayer):
    """An optional CenterNorm, a pooling and a normalised linear layer, bounded as one map.

    As in timm, `num_classes=0` leaves out the linear layer, and `pool_type=''` the pooling.
    A classifier without pooling gives logits at each position, which have `output_bounds` and no label.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        pool_type: str = "avg",
        center: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.norm: nn.Module = CenterNorm(in_features, device, dtype) if center else nn.Identity()
        self.reset(num_classes, pool_type, device, dtype)

    def reset(
        self,
        num_classes: int,
        pool_type: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Replace the linear layer and, if `pool_type` is given, the pooling."""
        pool_type = self.pool_type if pool_type is None else pool_type
        if num_classes < 0:
            raise ValueError(f"num_classes must be positive, or 0 for features; got {num_classes}")
        if pool_type not in _POOLS:
            raise ValueError(f"global_pool must be 'avg', 'max' or ''; got {pool_type!r}")
        if pool_type == "max" and isinstance(self.norm, CenterNorm):
            raise ValueError("global_pool='max' needs a head without a CenterNorm, as LipShiFTv2 has")
        self.pool_type: str = pool_type
        self.pool: nn.Module = _POOLS[pool_type]()
        self.fc: nn.Module = (
            NormalizedLinear(self.in_features, num_classes, device, dtype) if num_classes else nn.Identity()
        )
        self.train(self.training)

    def forward(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.pool(self.norm(x))
        return x if pre_logits else self.fc(x.transpose(1, -1)).transpose(1, -1)

    def prove(self, size: Size) -> LayerBound:
        matrix, pool, rounding = self._fuse(size)
        norm = product_up([matrix_norm(matrix), pool.lipschitz])
        output_size = (len(matrix.value), *pool.output_size[1:])
        worst_case = self.norm.worst_case(size) if isinstance(self.norm, CenterNorm) else WorstCase()
        worst_case = worst_case.then(pool.worst_case) if pool.worst_case else worst_case
        if isinstance(self.fc, NormalizedLinear):
            rounding = rounding.then(Rounding(gain=math.sqrt(math.prod(output_size))))
            worst_case = worst_case.then(self.fc.worst_case(pool.output_size))
        return LayerBound(norm, "cholesky", output_size, rounding, worst_case=worst_case)

    def is_fresh(self) -> bool:
        """Say whether the classifier still looks as it starts: orthogonal, with no bias."""
        if not isinstance(self.fc, NormalizedLinear) or self.fc.bias.any():
            return False
        rows = self.fc.weight.detach().cpu().double()
        gram = rows @ rows.T if len(rows) <= rows.shape[1] else rows.T @ rows
        return torch.allclose(gram, torch.eye(len(gram), dtype=gram.dtype, device="cpu"), atol=1e-5)

    def prove_outputs(self, size: Size) -> HeadBounds:
        matrix, pool, rounding = self._fuse(size)
        no_label = ""
        if not isinstance(self.fc, NormalizedLinear):
            no_label = "it has no classifier, so there is no label"
        elif len(pool.output_size) > 1:
            no_label = "it gives logits at each position, and one label needs global_pool='avg' or 'max'"
        return HeadBounds(RowDistances(matrix), round_up(pool.lipschitz), rounding, no_label)

    def _fuse(self, size: Size) -> tuple[Enclosure, LayerBound, Rounding]:
        """The mean over positions commutes with maps over channels, so those fuse into one matrix.

        The maximum does not, and so must come first.
        """
        require_parts(
            self,
            norm=nn.Identity if isinstance(self.pool, MaxPool) else (CenterNorm, nn.Identity),
            pool=tuple(_POOLS.values()),
            fc=(NormalizedLinear, nn.Identity),
        )
        pool = (
            self.pool.prove(size) if isinstance(self.pool, LipschitzLayer) else LayerBound(1.0, "none", size)
        )
        matrix, rounding = Enclosure.exact(torch.eye(size[0])), pool.rounding
        if isinstance(self.fc, NormalizedLinear):
            matrix = self.fc.matrix(pool.output_size)
            rounding = rounding.then(self.fc.rounding(pool.output_size))
        if isinstance(self.norm, CenterNorm):
            matrix, rounding = self.norm.before(matrix), self.norm.rounding(size).then(rounding)
        return matrix, pool, rounding
