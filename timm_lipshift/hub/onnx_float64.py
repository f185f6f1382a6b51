"""Export a module so that onnxruntime computes it in float64, with every digit of its constants.

onnxruntime lacks some operations in float64, the exporter rounds Python numbers to float32, and so do some of
onnxruntime's own rewrites. Each is worked around here.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import optimizer
from torch import Tensor, nn
from torch._decomp import get_decompositions

from ..networks.graph import leaves
from ..networks.operations import aten

_OPSET = 18
_ERF_TERMS, _ERF_EDGE = 24, 6.0  # beyond the edge, erf rounds to 1


def exported(
    module: nn.Module,
    example: Tensor,
    input_name: str,
    output_names: list[str],
    free_axes: Sequence[str] = (),
) -> ir.Model:
    """Give the module's graph for any size of batch, and of the `free_axes` that follow it."""
    # torch 2.9 tells a batch of one by its strides, which the ONNX graph does not have.
    shapes = ({axis: torch.export.Dim(name, min=2) for axis, name in enumerate(("batch", *free_axes))},)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(module, (example,), dynamic_shapes=shapes, strict=False)
        program = program.run_decompositions({**torch.export.default_decompositions(), **_rewrites()})
    converted = torch.onnx.export(
        program,
        input_names=[input_name],
        output_names=output_names,
        dynamic_shapes=shapes,
        opset_version=_OPSET,
        # Its rewrites take numbers near 0 or 1 for those, and so would drop parts of the allowance.
        optimize=False,
        verbose=False,
    )
    assert converted is not None
    model = converted.model
    _restore_digits(model.graph)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    _shield_factors(model.graph)
    optimizer.remove_unused_nodes(model)
    _store_in_float32(model.graph)
    ClearMetadataAndDocStringPass()(model)  # stack traces, with local paths in them
    return model


# What onnxruntime has in float32 alone, written with what it has in float64.


def _rewrites() -> dict[Any, Callable[..., Any]]:
    curves = "leaky_relu _prelu_kernel elu celu gelu softplus mish hardsigmoid hardswish _adaptive_avg_pool2d"
    return {
        **get_decompositions([getattr(aten, name).default for name in curves.split()]),
        aten.convolution.default: _convolution,
        aten.avg_pool2d.default: _average_pool,
        aten.erf.default: _erf,
    }


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _convolution(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """The same terms, summed in one matrix product for each group."""
    taps, rank = kernel.shape[2:], kernel.ndim - 2
    stride, padding, dilation, extra = (_each(v, rank) for v in (stride, padding, dilation, output_padding))
    spans = [step * (count - 1) for step, count in zip(dilation, taps, strict=True)]
    pads = [(side, side) for side in padding]
    if transposed:  # a plain one, with the mirrored kernel, on a map with zeros between its pixels
        for dim, step in enumerate(stride, 2):
            x = torch.stack([x, *[torch.zeros_like(x)] * (step - 1)], dim + 1).flatten(dim, dim + 1)
        sides = zip(spans, padding, extra, stride, strict=True)
        pads = [(span - side, span - side + more - step + 1) for span, side, more, step in sides]
        kernel = (
            kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + rank)))
        )
        stride = [1] * rank
    x = F.pad(x, [side for pair in reversed(pads) for side in pair])
    reads = [
        [slice(start, start + side - span, step) for start in range(0, span + 1, gap)]
        for side, span, step, gap in zip(x.shape[2:], spans, stride, dilation, strict=True)
    ]
    patches = torch.stack([x[:, :, *tap] for tap in itertools.product(*reads)], 2)
    columns = patches.flatten(3).flatten(1, 2).unflatten(1, (groups, -1))
    y = (kernel.flatten(1).unflatten(0, (groups, -1)) @ columns).flatten(1, 2)
    return (y if bias is None else y + bias[:, None]).unflatten(2, patches.shape[3:])


def _average_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Sum each window by two matrices of zeros and ones."""
    windows, counts = [], []
    settings = (_each(values, 2) for values in (kernel_size, stride or kernel_size, padding))
    for side, taps, step, pad in zip(x.shape[-2:], *settings, strict=True):
        end = side + pad - taps + (step if ceil_mode else 1)
        starts, places = torch.arange(-pad, min(end, side), step)[:, None], torch.arange(side)
        windows.append(((places >= starts) & (places < starts + taps)).to(x.dtype))
        padded = (starts + taps).clamp_max(side + pad) - starts
        counts.append(padded.to(x.dtype) if count_include_pad else windows[-1].sum(1, keepdim=True))
    return windows[0] @ x @ windows[1].T / (divisor_override or counts[0] * counts[1].T)


def _erf(x: Tensor) -> Tensor:
    """The trapezoid rule on `2/pi * exp(-t*t) * sin(2*x*t) / t`. It errs by about `1 - erf(edge)`."""
    x, step = x.clamp(-_ERF_EDGE, _ERF_EDGE), math.pi / (2 * _ERF_EDGE)
    t = torch.arange(1, _ERF_TERMS + 1).to(x.dtype) * step
    return (x + ((x[..., None] * (2 * t)).sin() * ((-t * t).exp() / t)).sum(-1)) / _ERF_EDGE


# Constants.


def _number(value: ir.Value | None, dtype: ir.DataType) -> float | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and (tensor.dtype, tensor.size) == (dtype, 1) else None


def _set_constant(node: ir.Node, position: int, array: np.ndarray) -> None:
    assert node.graph is not None
    node.graph.insert_before(node, constant := ir.node("Constant", [], {"value": ir.tensor(array)}))
    node.replace_input_with(position, constant.outputs[0])


def _restore_digits(graph: ir.Graph) -> None:
    """Where a float32 number is cast to another type, put the Python number that it was made from."""
    for node in graph:
        if node.op_type in ("Cast", "CastLike") and (source := node.meta.get("node")):
            rounded = _number(node.inputs[0], ir.DataType.FLOAT)
            given = (item for item in leaves([source.args, source.kwargs]) if isinstance(item, float))
            with np.errstate(over="ignore"):
                found = {number for number in given if float(np.float32(number)) == rounded}
            if len(found) == 1:
                _set_constant(node, 0, np.array(found.pop()))


def _shield_factors(graph: ir.Graph) -> None:
    """onnxruntime folds a scalar factor into a matrix product beside it, as float32. A 1x1 matrix stays."""
    for node in graph:
        if node.op_type in ("Mul", "Div") and len(node.outputs[0].shape or ()) >= 2:
            for position, value in enumerate(node.inputs):
                if (factor := _number(value, ir.DataType.DOUBLE)) is not None:
                    _set_constant(node, position, np.array([[factor]]))
                    break


def _store_in_float32(graph: ir.Graph) -> None:
    """Weights that float32 holds exactly are stored so, and widened when the file is loaded."""
    for name, wide in list(graph.initializers.items()):
        if wide.const_value is None or wide.dtype != ir.DataType.DOUBLE or wide.const_value.size < 64:
            continue
        with np.errstate(over="ignore"):
            narrow = wide.const_value.numpy().astype(np.float32)
        if np.array_equal(narrow, wide.const_value.numpy()):
            stored = ir.val(f"{name}.float32", ir.DataType.FLOAT, narrow.shape, const_value=ir.tensor(narrow))
            graph.register_initializer(stored)
            graph.insert_before(graph[0], cast := ir.node("Cast", [stored], {"to": ir.DataType.DOUBLE}))
            ir.convenience.replace_all_uses_with(wide, cast.outputs[0])
            del graph.initializers[name]
