"""Read a graph's linear layers and its scalings by constants, and fuse the two."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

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


def number(value: Any) -> float:
    if not isinstance(value, int | float) or not (value == 0 or 1 / _WIDEST < abs(value) < _WIDEST):
        raise CertificationError(f"its constant {value!r} is not a finite number well inside float32's range")
    return float(value)


def constant(graph: Graph, value: Any) -> Enclosure:
    if isinstance(value, Constant):
        return Enclosure.exact(graph.constants[value.index])
    return Enclosure.exact(torch.tensor(number(value), dtype=torch.float64))


def pair(values: Any) -> tuple[int, int]:
    return (values, values) if isinstance(values, int) else (values[0], values[-1])


@dataclass(frozen=True)
class Scaling:
    """`scale * x + shift`, entry by entry."""

    source: int
    scale: Enclosure
    """It has the rank of the output."""
    shift: Tensor
    """Bounds the sum of the sizes of the constant terms."""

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
        shift = value.abs() * mean.abs().view_as(value) + bias.magnitude.reshape(1, -1, *[1] * (rank - 2))
        return Scaling(node.inputs[0], Enclosure(value, value.abs(), 4), shift)
    if node.kind not in ("add", "sub", "rsub", "mul", "div") or len(node.inputs) != 1:
        return None
    is_first = isinstance(args["self"], Result)
    other, shift = constant(graph, args["other" if is_first else "self"]), one.value * 0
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
        scale, shift = (alpha, other.magnitude) if takes_alpha else (one, alpha.magnitude * other.magnitude)
    return Scaling(node.inputs[0], scale.reshape(*[1] * (rank - scale.value.ndim), *scale.value.shape), shift)


@dataclass(frozen=True)
class Linear:
    """A matrix on each row, or a convolution, from node `source` on. Biases change no bound."""

    source: int
    kernel: Enclosure
    groups: int = 1
    axes: tuple[Axis, ...] = ()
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

    def after(self, scaling: Scaling, step: int) -> "Linear":
        """Fuse a scaling by channel, with no zero in it, that runs first."""
        shape = self.kernel.value.shape
        scale = scaling.scale.reshape(self.groups, 1, shape[1], 1)
        kernel = (self.kernel.reshape(self.groups, shape[0] // self.groups, shape[1], -1) * scale).reshape(
            *shape
        )
        return replace(
            self, source=scaling.source, kernel=kernel, before=(step, round_up(1 / scaling.least_gain))
        )

    def then(self, scaling: Scaling, step: int) -> "Linear":
        """Fuse a scaling by channel that runs on this map's output, which is `step`."""
        kernel = self.kernel * scaling.scale.reshape(-1, *[1] * (self.kernel.value.ndim - 1))
        carried = tuple((index, gain * scaling.gain) for index, gain in (*self.carried, (step, 1.0)))
        return replace(self, kernel=kernel, carried=carried)

    def link(self, lipschitz: float) -> Link | None:
        kernel, axes = self.kernel.value, self.axes
        if any(axis.circular for axis in axes):
            return None

        def pull(rows: Tensor) -> Tensor:
            if not axes:
                return (rows.reshape(-1, len(kernel)) @ kernel).view(len(rows), -1)
            maps = rows.reshape(-1, len(kernel), *(axis.outputs for axis in axes))
            size = (len(maps), kernel.shape[1] * self.groups, *(axis.pixels for axis in axes))
            geometry = zip(*((axis.stride, axis.before, axis.dilation) for axis in axes), strict=True)
            stride, padding, dilation = geometry
            pulled = conv2d_input(size, kernel, maps, stride, padding, dilation, self.groups)
            return pulled.reshape(len(rows), -1)

        roundings = kernel[:, 0].numel() + self.kernel.roundings + 1
        return Link(pull, gamma(roundings) * coarse_norm(self.kernel), 0.0, lipschitz)


def linear_of(graph: Graph, node: Node) -> tuple[Linear, Roundings]:
    """Read a matrix product or a convolution, with the rounding of that operation alone."""
    args, source, entries = node.args, node.inputs[0], math.prod(node.shape)
    if node.kind == "convolution":
        if args["transposed"]:
            raise CertificationError("transposed convolutions are not covered")
        kernel, bias = constant(graph, args["weight"]), args["bias"]
        axes, source = _axes(graph, node, kernel.value.shape[2:])
        linear = Linear(source, kernel, args["groups"], axes)
    else:
        if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
            raise CertificationError("it is only covered with alpha and beta of 1")
        matrix, bias = constant(graph, args["mat2"]), args["self"] if node.kind == "addmm" else None
        linear = Linear(source, Enclosure(matrix.value.T, matrix.magnitude.T))
    rows = linear.kernel.value.flatten(1)
    shift = None if bias is None else constant(graph, bias).value.reshape(-1).expand(len(rows))
    positions = entries // len(rows)
    offset = 0.0 if shift is None else frobenius_up(shift) * math.sqrt(positions)
    # A convolution copies each pixel into its windows, and applies a matrix to each of those.
    overlap = math.prod(most_windows(axis.taps, axis.stride, axis.dilation) for axis in linear.axes)
    model = Rounding(gain=math.sqrt(overlap)).then(Rounding.of_linear(rows, shift, positions))
    return linear, (model, WorstCase(rows.shape[1] + 1, coarse_norm(linear.kernel), offset))


def _axes(graph: Graph, node: Node, taps: torch.Size) -> tuple[tuple[Axis, ...], int]:
    """Take circular padding as part of the convolution where that leaves it periodic."""
    args, source = node.args, node.inputs[0]
    padded = graph.nodes[source]
    settings = (pair(args[name]) for name in ("stride", "dilation", "padding"))
    axes = tuple(
        Axis(*sides) for sides in zip(padded.shape[2:], node.shape[2:], taps, *settings, strict=True)
    )
    if padded.kind == "pad" and padded.args["mode"] == "circular" and not any(args["padding"]):
        pads, inner = padded.args["pad"], padded.inputs[0]
        if len(pads) == 4 and min(pads) >= 0:
            sides = zip(axes, graph.nodes[inner].shape[2:], (pads[2], pads[0]), strict=True)
            wrapped = tuple(
                axis._replace(pixels=side, before=pad, circular=True) for axis, side, pad in sides
            )
            if all(axis.is_periodic for axis in wrapped):
                return wrapped, inner
    return axes, source
