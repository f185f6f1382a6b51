"""The differentiable Lipschitz estimate that training descends.

Power iteration approaches a norm from below, so nothing here is a bound.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ..bounds.convolution import convolution_method, tap_angles
from ..errors import InputError
from ..layers import BatchCenter, CenterNorm, InputFilter, LipschitzLayer, PatchConv
from ..layers.blocks import Block, PatchEmbed, PatchMerge
from ..layers.container import Step, steps_of
from ..layers.head import MaxPool
from ..models import CertifiedModel
from ..proof import Size
from ..proof.inference import strict_arithmetic, strict_inference

Operator = Callable[[Tensor], Tensor]

# The gradient is shared among singular values in proportion to this power of them. Pressing on the largest
# alone lets the next one grow unseen.
_SHARPNESS = 20

Formula = TypeVar("Formula", bound=Callable[..., Tensor])

WARM_UP_ITERATIONS = 8

_AFFINE_INPUT_SCALES, _AFFINE_TOLERANCE = (1.0, 100.0), 1e-3


class SingularVectors(nn.Module):
    """The leading singular vectors of a linear operator that changes a little at each step.

    The operator acts on a batch. If `independent`, it applies another matrix to each item of the batch;
    otherwise the same one, and the items span a subspace.
    """

    vectors: Tensor

    def __init__(self, shape: tuple[int, ...], independent: bool = False) -> None:
        super().__init__()
        self.independent = independent
        self.register_buffer("vectors", _normalized(torch.randn(shape)[None], independent)[0])


class PowerIteration(SingularVectors):
    def __init__(self, operator: Operator, shape: tuple[int, ...], independent: bool = False) -> None:
        super().__init__(shape, independent)
        self.operator = operator

    def forward(self, iterations: int) -> Tensor:
        return estimate_norms([self], lambda stack: self.operator(stack[0])[None], iterations)[0]


def estimate_norms(tracked: Sequence[SingularVectors], operator: Operator, iterations: int) -> Tensor:
    """Estimate several norms in the last of so many iterations. Only training mode keeps the progress.

    The vectors have one shape, and `operator` takes them stacked.
    """
    buffers = [each.vectors for each in tracked]
    vectors = torch.stack(buffers)  # a copy: DistributedDataParallel rewrites buffers in place
    for _ in range(iterations):
        with torch.enable_grad():
            probe = vectors.requires_grad_()
            images = operator(probe)
            (pulled_back,) = torch.autograd.grad(images, probe, images.detach(), retain_graph=True)
        # The faint copy revives vectors that the operator sends to zero.
        vectors = _normalized(pulled_back.add(probe.detach(), alpha=1e-15), tracked[0].independent)
    if tracked[0].training:
        torch._foreach_copy_(buffers, vectors.unbind())
    return _soft_largest(images.flatten(2).square().sum(2)).sqrt()


def _normalized(stack: Tensor, independent: bool) -> Tensor:
    """Gram-Schmidt, since QR takes a stack one matrix at a time on CUDA, and is missing on MPS."""
    rows = _unit(stack.flatten(2))
    for index in range(1, 1 if independent else rows.shape[1]):
        earlier, row = rows[:, :index], rows[:, index : index + 1]
        for _ in range(2):  # one pass leaves the rounding errors of a row that nearly repeats another
            row = torch.baddbmm(row, row @ earlier.mT, earlier, alpha=-1)
        rows[:, index : index + 1] = _unit(row)
    return rows.view(stack.shape)


def _unit(rows: Tensor) -> Tensor:
    rows = rows / rows.abs().amax(2, keepdim=True).clamp_min(1e-37)
    return rows / rows.norm(dim=2, keepdim=True).clamp_min(0.5)


def _soft_largest(squares: Tensor) -> Tensor:
    """Each row's largest in value, with a gradient that reaches its rivals too."""
    squares = squares + 1e-30
    if squares.shape[1] == 1:
        return squares[:, 0]
    fixed = squares.detach()
    blend = ((fixed.log() * (_SHARPNESS / 2)).softmax(1) * squares).sum(1)
    return blend * (fixed.amax(1) / blend.detach())


@dataclass(frozen=True)
class MarginRows:
    """Stands in for the [K, K] constants of the logits' differences, and computes only the rows asked for."""

    head: Tensor
    scale: Tensor | float

    def __getitem__(self, labels: Tensor) -> Tensor:
        # Unlike indexing, this sums the gradients of repeated rows in a fixed order.
        own, lengths = F.embedding(labels, self.head), self.head.square().sum(1)
        squares = lengths + own.square().sum(1, keepdim=True) - 2 * own @ self.head.T
        return self.scale * squares.scatter(1, labels[:, None], 0.0).clamp_min(1e-12).sqrt()

    def __truediv__(self, divisor: Tensor | float) -> "MarginRows":
        return MarginRows(self.head, self.scale / divisor)


class ChainEstimate(nn.Module):
    """The product of the estimates of layers that run in turn. `like` gives a weight, for its device."""

    def __init__(
        self,
        owner: nn.Module,
        steps: Sequence[Step],
        size: Size,
        like: Callable[[], Tensor],
        vectors: int,
        orthogonal: Collection[Tensor],
    ) -> None:
        super().__init__()
        self.linear, self.branches, self.formulas = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.constant = 1.0
        self._like, self._vectors, self._orthogonal = like, vectors, orthogonal
        self._by_size: dict[Size, _Branches] = {}
        x, sizes = like().new_zeros(1, *size), [size]
        with strict_inference(owner, x.device):
            for _, layer in steps:
                x = layer(x)
                sizes.append(tuple(x.shape[1:]))
        self.output_size = sizes.pop()
        for (name, layer), own in zip(steps, sizes, strict=True):
            _adder_for(type(layer))(self, name, layer, own)
        self.to(like())

    def trunk(self, iterations: int = 1) -> Tensor:
        """Estimate the constant of these layers alone: for a model, that of its pooled features."""
        trunk = self._like().new_full((), self.constant)
        for norm in (*self.linear, *self.formulas):
            trunk = trunk * norm(iterations)
        for branches in self._by_size.values():  # the backward pass of `prod` would wait for the device
            trunk = trunk * branches.excess(iterations).log1p().sum().exp()
        return trunk

    def follow_weights(self) -> None:
        """Move to the model's device and type, if it has moved."""
        like, own = self._like(), next(self.buffers(), None)
        if own is not None and (own.device, own.dtype) != (like.device, like.dtype):
            self.to(like)

    def _add_constant(self, name: str, layer: LipschitzLayer, size: Size) -> None:
        self.constant *= layer.proven(name, size).lipschitz

    def _add_block(self, name: str, layer: Block, size: tuple[int, int, int]) -> None:
        if size not in self._by_size:
            self._by_size[size] = _Branches(*size, self._like())
        self.branches.append(self._by_size[size].add(layer, self._vectors))

    def _add_patches(self, name: str, layer: PatchConv | PatchEmbed | PatchMerge, size: Size) -> None:
        weight = layer.weight if isinstance(layer, PatchConv) else layer.conv.weight
        if not (isinstance(layer, PatchConv) and weight in self._orthogonal):
            patch = (size[0], min(size[1], weight.shape[2]), min(size[2], weight.shape[3]))
            self._add_linear(layer.linear_part, patch)

    def _add_linear(self, operator: Callable[[Tensor], Tensor], size: Size) -> None:
        self.linear.append(PowerIteration(operator, (min(self._vectors, math.prod(size)), *size)))

    def _add_formula(
        self, name: str, layer: LipschitzLayer, size: Size, formula: Callable[..., Tensor]
    ) -> None:
        chain = partial(ChainEstimate, like=self._like, vectors=self._vectors, orthogonal=self._orthogonal)
        self.formulas.append(_Formula(name, partial(formula, layer, size), size, chain))

    def _add_unregistered(self, name: str, layer: LipschitzLayer, size: Size) -> None:
        has_weights = bool(list(layer.parameters()))
        if layer.state_dict() and is_affine(layer, self._like().new_zeros(1, *size)):
            self._add_linear(partial(linear_part, layer), size)
        elif not has_weights:
            self._add_constant(name, layer, size)
        else:
            kind = type(layer).__name__
            raise InputError(
                f"Training has no estimate for '{name}' ({kind}): it has weights, and in eval mode is not an "
                f"affine map that their gradients pass through. Give it one with @register_estimate({kind}), "
                "from timm_lipshift.training"
            )


class _Branches:
    """The linear parts of blocks that have one width and one map, as one operator on stacks."""

    def __init__(self, channels: int, height: int, width: int, like: Tensor) -> None:
        self.size, self.rotations = (channels, height, width), None
        self.blocks, self.tracked = list[Block](), list[SingularVectors]()
        if convolution_method(channels, height, width) != "banded":
            angles = tap_angles(height + 1, width + 1)
            cos, sin = angles.cos(), angles.sin()
            rotations = torch.stack([torch.stack([cos, -sin], 1), torch.stack([sin, cos], 1)], 1)
            self.rotations = rotations.to(like.dtype)

    def add(self, block: Block, vectors: int) -> SingularVectors:
        self.blocks.append(block)
        self.tracked.append(
            SingularVectors((min(vectors, math.prod(self.size)), *self.size))
            if self.rotations is None
            else SingularVectors((len(self.rotations), self.size[0], 2, 1), independent=True)
        )
        return self.tracked[-1]

    def excess(self, iterations: int) -> Tensor:
        """Give each block's constant less 1: its branch's norm, and what its skip gain differs by."""
        norms, gains = self._norms(iterations), [block.skip_gain for block in self.blocks]
        if all(gain is None for gain in gains):
            return norms
        return norms + (
            torch.stack([norms.new_ones(()) if gain is None else gain for gain in gains]).abs() - 1
        )

    def _norms(self, iterations: int) -> Tensor:
        channels = self.size[0]
        gain, kernel, conv_scale, scale = (
            torch.stack([block.get_parameter(name) for block in self.blocks])
            for name in ("norm.weight", "conv.weight", "conv.scale", "scale")
        )
        gain = gain[:, None, :, None, None] * (channels / (channels - 1))
        pair_scale = torch.maximum(*scale.abs().chunk(2, 1)).repeat(1, 2)

        def operator(x: Tensor) -> Tensor:
            """One product with the stored kernels: fusing them would cost many passes over the weights."""
            centred = (x - x.mean(2, keepdim=True)) * gain
            mixed = kernel.flatten(2) @ self._patches(centred).transpose(1, 2).flatten(2)
            y = torch.addcmul(centred.transpose(1, 2).flatten(2), conv_scale[:, :, None], mixed)
            return (y * pair_scale[:, :, None]).unflatten(2, (x.shape[1], -1)).transpose(1, 2)

        return estimate_norms(self.tracked, operator, iterations)

    def _patches(self, x: Tensor) -> Tensor:
        """Give [blocks, items, channels x taps, positions]."""
        if self.rotations is None:
            return F.unfold(x.flatten(0, 1), 3, padding=1).unflatten(0, x.shape[:2])
        self.rotations = self.rotations.to(x)
        # Each item is one frequency's real and imaginary parts. Moving by a tap rotates the two.
        return torch.einsum("bfci,foit->bfcto", x[..., 0], self.rotations).flatten(2, 3)


class _Formula(nn.Module):
    """Run a registered estimate. The parts that it asks about are told apart by their order."""

    def __init__(
        self, name: str, formula: Callable[..., Tensor], size: Size, chain: Callable[..., ChainEstimate]
    ) -> None:
        super().__init__()
        self.name, self.formula, self.size, self.chain = name, formula, size, chain
        self.parts = nn.ModuleList()

    def forward(self, iterations: int) -> Tensor:
        places = count()

        def estimate(part: nn.Module, size: Size = self.size) -> Tensor:
            if (place := next(places)) == len(self.parts):
                self.parts.append(
                    self.chain(part, list(steps_of(part, f"a part of {self.name}")), tuple(size))
                )
            return self.parts[place].trunk(iterations)  # type: ignore[operator]

        value = self.formula(estimate)
        if not (isinstance(value, Tensor) and value.ndim == 0):  # a plain number has no gradient
            raise InputError(
                f"The estimate of '{self.name}' must be a tensor of no dimensions; got {value!r}"
            )
        return value


_ADDERS: dict[type, Callable[..., None]] = {
    BatchCenter: ChainEstimate._add_constant,
    Block: ChainEstimate._add_block,
    InputFilter: ChainEstimate._add_constant,
    PatchConv: ChainEstimate._add_patches,
    PatchEmbed: ChainEstimate._add_patches,
    PatchMerge: ChainEstimate._add_patches,
}


def register_estimate(cls: type[LipschitzLayer]) -> Callable[[Formula], Formula]:
    """Let a layer train that has weights and is not affine. No certificate uses the estimate.

    The function takes `(layer, size, estimate)` at each step, and gives what `prove` would, roughly, as a
    differentiable scalar. `estimate(part)` does that for a layer or a sequence inside; add the part's input
    size if it is not `size`.
    """
    if not (isinstance(cls, type) and issubclass(cls, LipschitzLayer)):
        raise InputError(f"Write @register_estimate(YourLayer), with a LipschitzLayer's class; got {cls!r}")

    def register(formula: Formula) -> Formula:
        _ADDERS[cls] = partial(ChainEstimate._add_formula, formula=formula)
        return formula

    return register


def _adder_for(cls: Any) -> Callable[..., None]:
    """An estimate follows a proof, so a subclass inherits it only along with `prove`."""
    inherited = (_ADDERS[base] for base in cls.__mro__ if base in _ADDERS and base.prove is cls.prove)
    return next(inherited, ChainEstimate._add_unregistered)


class LipschitzEstimate(ChainEstimate):
    """Estimate a model's Lipschitz constants by power iteration on the operators that the proof will bound.

    Args:
        model: Its weights are read at each call, and are not this module's parameters.
        vectors: Singular vectors to track in each layer.
        orthogonal: Weights that the optimiser keeps orthogonal, whose norm is then taken as 1.
    """

    def __init__(self, model: CertifiedModel, vectors: int = 1, orthogonal: Iterable[Tensor] = ()) -> None:
        size, like = (model.in_chans, *model.img_size), partial(_first_weight, model)
        super().__init__(model, model.trunk_steps(), size, like, vectors, set(orthogonal))
        self._head_matrix = partial(head_matrix, model)
        if not isinstance(model.head.pool, MaxPool):
            self.constant /= math.sqrt(math.prod(self.output_size[1:]))
        self.by_rows(WARM_UP_ITERATIONS)

    def forward(self, iterations: int = 1) -> tuple[Tensor, Tensor]:
        """Estimate the constants of the pooled features, and of each difference of logits, [K, K]."""
        trunk, margins = self.by_rows(iterations)
        return trunk, margins[torch.arange(len(margins.head), device=trunk.device)]

    def by_rows(self, iterations: int = 1) -> tuple[Tensor, MarginRows]:
        """Estimate the same, at a cost that grows with K and not its square. The losses take either form."""
        trunk = self.trunk(iterations)
        return trunk, MarginRows(self._head_matrix(), trunk)

    def head_norm(self) -> Tensor:
        """Give the factor between the features' constant and the logits'."""
        return torch.linalg.matrix_norm(self._head_matrix(), 2)


def head_matrix(model: CertifiedModel) -> Tensor:
    """Give the linear map from the pooled features to the logits."""
    norm, rows = model.head.norm, model.head.fc.unit_rows()  # type: ignore[operator]
    if isinstance(norm, CenterNorm):
        rows = rows * norm.weight * (rows.shape[1] / (rows.shape[1] - 1))
        rows = rows - rows.mean(1, keepdim=True)
    return model.class_logits(rows.T).T if len(rows) == 1 else rows


def _first_weight(model: CertifiedModel) -> Tensor:
    return next(model.parameters())


def linear_part(layer: nn.Module, x: Tensor) -> Tensor:
    with in_eval_mode(layer):
        y = layer(torch.cat([x, torch.zeros_like(x[:1])]))
    return y[:-1] - y[-1:]


def is_affine(layer: nn.Module, zeros: Tensor) -> bool:
    """Say whether the layer is affine in eval mode, with gradients for its weights. `zeros` is one input.

    If so, power iteration can estimate it without knowing what it is.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    with in_eval_mode(layer), strict_arithmetic(zeros.device):
        # A branch that starts at scale zero would hide its activation.
        moved = {name: weight + 0.1 * noise(weight) for name, weight in layer.named_parameters()}
        for scale in _AFFINE_INPUT_SCALES:
            first, second = scale * noise(zeros), scale * noise(zeros)
            y = functional_call(layer, moved, torch.cat([first, second, first + second, zeros]))
            if not (y[0] + y[1] - y[2] - y[3]).norm() <= _AFFINE_TOLERANCE * y.norm():
                return False
        with torch.enable_grad():
            return layer(zeros).requires_grad or not any(
                weight.requires_grad for weight in layer.parameters()
            )


@contextmanager
def in_eval_mode(layer: nn.Module) -> Iterator[None]:
    """Through `train`, in which a layer may work out the weights of eval mode."""
    modes = [(part, part.training) for part in layer.modules()]
    layer.eval()
    try:
        yield
    finally:
        layer.train(modes[0][1])
        for part, mode in modes:
            part.training = mode
