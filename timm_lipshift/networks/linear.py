"""Read a graph's linear layers and its scalings by constants, and fuse the two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_input, conv2d_input, conv3d_input

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, round_up
from ..bounds.arithmetic import frobenius_up, gamma
from ..bounds.entrywise import Roundings
from ..bounds.flow import Edge
from ..bounds.joint import Link
from ..bounds.strided import Axis, coarse_norm, most_windows, strided_bound, strided_flops
from ..errors import CertificationError
from .graph import Constant, Graph, Node, Result

# Within this, a number and its reciprocal keep all their digits in float32.
_WIDEST = 2.0**100
_PULLS = {1: conv1d_input, 2: conv2d_input, 3: conv3d_input}


def number(value: Any) -> float:
    if not isinstance(value, int | float) or not (value == 0 or 1 / _WIDEST < abs(value) < _WIDEST):
        raise CertificationError(f"its constant {value!r} is not a finite number well inside float32's range")
    return float(value)


def constant(graph: Graph, value: Any) -> Enclosure:
    if isinstance(value, Constant):
        return Enclosure.exact(graph.constants[value.index])
    return Enclosure.exact(torch.tensor(number(value), dtype=torch.float64))


def per_axis(values: int | Sequence[int], axes: int) -> list[int]:
    """PyTorch lets one number stand for all axes."""
    given = [values] if isinstance(values, int) else list(values)
    return given * axes if len(given) == 1 else given


@dataclass(frozen=True)
class Scaling:
    """`scale * x + offset`, entry by entry."""

    source: int
    scale: Enclosure
    """It has the rank of the output."""
    offset: Enclosure

    @property
    def gain(self) -> float:
        return round_up(float(self.scale.magnitude.max()) * (1 + gamma(self.scale.roundings)))

    @property
    def least_gain(self) -> float:
        return float(self.scale.magnitude.min()) * (1 - gamma(self.scale.roundings + 2))

    @property
    def is_by_channel(self) -> bool:
        return self.scale.value.ndim > 1 and self.scale.value.numel() == self.scale.value.shape[1]


def scaling_of(graph: Graph, node: Node) -> Scaling | None:
    """Read a BatchNorm, or arithmetic between one activation and a constant."""
    args, rank, one = node.args, len(node.shape), constant(graph, 1)
    if node.kind == "native_batch_norm":
        gain, bias = (constant(graph, args[name] or usual) for name, usual in (("weight", 1), ("bias", 0)))
        mean, variance = (constant(graph, args[name]).value for name in ("running_mean", "running_var"))
        total = variance + number(args["eps"])
        if args["eps"] < 0 or variance.min() < 0 or total.min() < 1 / _WIDEST:
            raise CertificationError("its variance is negative, or zero with no eps")
        value = (gain.value / total.sqrt()).view(1, -1, *[1] * (rank - 2))
        scale, centre = Enclosure(value, value.abs(), 4), Enclosure(-mean, mean.abs()).reshape(*value.shape)
        return Scaling(node.inputs[0], scale, scale * centre + bias.reshape(1, -1, *[1] * (rank - 2)))
    if node.kind not in ("add", "sub", "rsub", "mul", "div") or len(node.inputs) != 1:
        return None
    is_first = isinstance(args["self"], Result)
    other, offset = constant(graph, args["other" if is_first else "self"]), constant(graph, 0)
    if node.kind == "mul":
        scale = other
    elif node.kind == "div":
        if not 1 / _WIDEST < other.magnitude.min() <= other.magnitude.max() < _WIDEST:
            raise CertificationError("it divides by zero, or by a number at the edge of float32's range")
        scale = Enclosure(1 / other.value, 1 / other.magnitude, 1)
    else:
        # add is self + alpha * other, sub is self - alpha * other, and rsub is other - alpha * self.
        alpha = constant(graph, args["alpha"] if node.kind == "add" else -args["alpha"])
        takes_alpha = is_first == (node.kind == "rsub")
        scale, offset = (alpha, other) if takes_alpha else (one, alpha * other)
    return Scaling(
        node.inputs[0], scale.reshape(*[1] * (rank - scale.value.ndim), *scale.value.shape), offset
    )


@dataclass(frozen=True)
class Linear:
    """A matrix on each row, or a convolution of any rank, from node `source` on. Biases change no bound."""

    source: int
    kernel: Enclosure
    groups: int = 1
    axes: tuple[Axis, ...] = ()
    is_transposed: bool = False
    """It is the adjoint of the convolution that the other fields describe, and so has the same norm."""
    before: Edge | None = None
    """The step of a scaling that was fused in front, and a bound on its inverse."""
    carried: tuple[Edge, ...] = ()
    """The steps that later scalings were fused onto, and the gain from each to the end."""

    def bound(self) -> tuple[float, str]:
        if self.axes:
            return strided_bound(self.kernel, self.groups, *self.axes)
        return matrix_norm(self.kernel), "cholesky"

    def flops(self) -> float:
        return strided_flops(self.kernel, self.groups, *self.axes) if self.axes else 0.0

    def scaled(self, scale: Enclosure, inputs: bool) -> "Linear":
        """Multiply the channels of its inputs, or else of its outputs, by one number or by one each."""
        shape = self.kernel.value.shape
        if scale.value.numel() == 1 or inputs == self.is_transposed:
            return replace(self, kernel=self.kernel * scale.reshape(-1, *[1] * (len(shape) - 1)))
        grouped = self.kernel.reshape(self.groups, shape[0] // self.groups, shape[1], -1)
        return replace(self, kernel=(grouped * scale.reshape(self.groups, 1, shape[1], 1)).reshape(*shape))

    def after(self, scaling: Scaling, step: int) -> "Linear":
        """Fuse a scaling by channel, with no zero in it, that runs first."""
        before = (step, round_up(1 / scaling.least_gain))
        return replace(self.scaled(scaling.scale, inputs=True), source=scaling.source, before=before)

    def then(self, scaling: Scaling, step: int) -> "Linear":
        """Fuse a scaling by channel that runs on this map's output, which is `step`."""
        carried = tuple((index, gain * scaling.gain) for index, gain in (*self.carried, (step, 1.0)))
        return replace(self.scaled(scaling.scale, inputs=False), carried=carried)

    def adjoint(self) -> "Linear | None":
        """Give the adjoint as a matrix or a plain convolution, if it is one."""
        if self.is_transposed:
            return replace(self, is_transposed=False)
        if any(axis.stride > 1 or (axis.circular and axis.outputs != axis.pixels) for axis in self.axes):
            return None
        axes = tuple(
            axis._replace(
                pixels=axis.outputs, outputs=axis.pixels, before=(axis.taps - 1) * axis.dilation - axis.before
            )
            for axis in self.axes
        )
        value, magnitude = (
            _flipped(part, self.groups) for part in (self.kernel.value, self.kernel.magnitude)
        )
        return replace(self, kernel=Enclosure(value, magnitude, self.kernel.roundings), axes=axes)

    def link(self, lipschitz: float) -> Link | None:
        kernel, axes = self.kernel.value, self.axes
        if self.is_transposed or any(axis.circular for axis in axes):
            return None

        def pull(rows: Tensor) -> Tensor:
            if not axes:
                return (rows.reshape(-1, len(kernel)) @ kernel).view(len(rows), -1)
            maps = rows.reshape(-1, len(kernel), *(axis.outputs for axis in axes))
            size = (len(maps), kernel.shape[1] * self.groups, *(axis.pixels for axis in axes))
            geometry = zip(*((axis.stride, axis.before, axis.dilation) for axis in axes), strict=True)
            stride, padding, dilation = geometry
            pulled = _PULLS[len(axes)](size, kernel, maps, stride, padding, dilation, self.groups)
            return pulled.reshape(len(rows), -1)

        roundings = kernel[:, 0].numel() + self.kernel.roundings + 1
        return Link(pull, gamma(roundings) * coarse_norm(self.kernel), 0.0, lipschitz)


def _flipped(kernel: Tensor, groups: int) -> Tensor:
    """Swap inputs and outputs within each group, and reverse the taps."""
    swapped = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(list(range(2, kernel.ndim)))


def linear_of(graph: Graph, node: Node) -> tuple[Linear, Roundings]:
    """Read a matrix product or a convolution, with the rounding of that operation alone."""
    args, source = node.args, node.inputs[0]
    if node.kind == "convolution":
        kernel, bias = constant(graph, args["weight"]), args["bias"]
        axes = axes_of(args, graph.nodes[source].shape, kernel.value.shape)
        if graph.nodes[source].kind == "pad" and not any(graph.nodes[source].args["pad"]):
            source = graph.nodes[source].inputs[0]
        elif not args["transposed"]:
            axes, source = _with_circular_padding(graph, axes, source)
        linear = Linear(source, kernel, args["groups"], axes, args["transposed"])
    else:
        if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
            raise CertificationError("it is only covered with alpha and beta of 1")
        matrix, bias = constant(graph, args["mat2"]), args["self"] if node.kind == "addmm" else None
        linear = Linear(source, Enclosure(matrix.value.T, matrix.magnitude.T))
    # A convolution copies each pixel into its windows, and applies a matrix to each of those.
    if linear.is_transposed:
        rows = _flipped(linear.kernel.value, linear.groups).flatten(1)
        overlap = math.prod(axis.taps for axis in linear.axes)
    else:
        rows = linear.kernel.value.flatten(1)
        overlap = math.prod(most_windows(axis.taps, axis.stride, axis.dilation) for axis in linear.axes)
    shift = None if bias is None else constant(graph, bias).value.reshape(-1).expand(len(rows))
    positions = node.size // len(rows)
    offset = 0.0 if shift is None else frobenius_up(shift) * math.sqrt(positions)
    model = Rounding(gain=math.sqrt(overlap)).then(Rounding.of_linear(rows, shift, positions))
    return linear, (model, WorstCase(rows.shape[1] + 1, coarse_norm(linear.kernel), offset))


def axes_of(args: Mapping[str, Any], shape: Sequence[int], kernel: Sequence[int]) -> tuple[Axis, ...]:
    """Read a convolution's geometry on an input of this shape. For a transposed one, give its adjoint's."""
    settings = (
        per_axis(args[name], len(shape) - 2) for name in ("stride", "dilation", "padding", "output_padding")
    )
    axes = []
    for side, taps, stride, gap, pad, extra in zip(shape[2:], kernel[2:], *settings, strict=True):
        span = gap * (taps - 1) + 1 - 2 * pad
        if args["transposed"]:
            axes.append(Axis((side - 1) * stride + span + extra, side, taps, stride, gap, pad))
        else:
            axes.append(Axis(side, (side - span) // stride + 1, taps, stride, gap, pad))
    return tuple(axes)


def _with_circular_padding(graph: Graph, axes: tuple[Axis, ...], source: int) -> tuple[tuple[Axis, ...], int]:
    """Take circular padding as part of the convolution where that leaves it periodic."""
    padded = graph.nodes[source]
    if padded.kind == "pad" and padded.args["mode"] == "circular" and not any(axis.before for axis in axes):
        pads, inner = padded.args["pad"], padded.inputs[0]
        if len(pads) == 2 * len(axes) and min(pads) >= 0:
            sides = zip(axes, graph.nodes[inner].shape[2:], pads[-2::-2], strict=True)
            wrapped = tuple(
                axis._replace(pixels=side, before=pad, circular=True) for axis, side, pad in sides
            )
            if all(axis.is_periodic for axis in wrapped):
                return wrapped, inner
    return axes, source
