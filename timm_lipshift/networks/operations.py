"""The ATen operations that may be recorded, and the checks that each treats every image by itself."""

from typing import Any

import torch
from torch import Tensor

from ..errors import CertificationError
from .graph import kind_of, leaves, named_arguments, operation

aten: Any = torch.ops.aten


def _ops(names: str) -> set[Any]:
    return set(map(operation, names.split()))


COPIES = _ops("alias clone detach _to_copy")
RESHAPES = _ops("reshape view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")
SPLITS = _ops("split.Tensor split_with_sizes unbind.int")
FACTORIES = _ops("zeros_like ones_like full_like new_zeros new_ones new_full")
"""These read only the shape of an activation."""

# Linear operations without weights have no rules of their own. The recorder runs them to see what they do.
GATHERS = _ops(
    "repeat index.Tensor gather im2col unfold tril triu diagonal diag_embed rot90 t copy zero fill.Scalar "
    "fill.Tensor index_put index_copy index_fill.int_Scalar scatter.src scatter.value slice_scatter "
    "select_scatter masked_fill.Scalar masked_fill.Tensor reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d"
)
"""Each entry of the output is a copy of one entry, or a constant."""
SEPARABLE = _ops(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa cumsum"
)
"""One matrix along each axis."""

COMPARISONS = {"gt": (0, 0, 1), "ge": (0, 1, 1), "lt": (1, 0, 0), "le": (1, 1, 0)}
"""Their values where `self - other` is negative, zero and positive."""
GATES = {*COMPARISONS, "logical_not"}
"""The kinds of node that give a truth value."""
_ARITHMETIC = _ops("add.Tensor sub.Tensor rsub.Tensor mul.Tensor maximum minimum")
_ARITHMETIC |= {operation(f"{kind}.Tensor") for kind in COMPARISONS}
ENTRYWISE = _ARITHMETIC | _ops(
    "add.Scalar sub.Scalar rsub.Scalar mul.Scalar div.Scalar div.Tensor neg abs sign sqrt pow.Tensor_Scalar "
    "relu leaky_relu _prelu_kernel hardtanh clamp clamp_min clamp_max tanh sigmoid gelu silu mish elu celu "
    "hardswish hardsigmoid softplus softshrink log_sigmoid_forward "
    "gt.Scalar ge.Scalar lt.Scalar le.Scalar logical_not where.self"
)
_RANKS = {
    aten.col2im.default: 3,
    **dict.fromkeys(
        _ops(
            "max_pool2d_with_indices adaptive_max_pool2d avg_pool2d _adaptive_avg_pool2d pixel_shuffle "
            "pixel_unshuffle channel_shuffle"
        ),
        4,
    ),
    **dict.fromkeys(_ops("max_pool3d_with_indices adaptive_max_pool3d avg_pool3d _adaptive_avg_pool3d"), 5),
}
_ALONG_DIMENSIONS = _ops(
    "cat stack slice.Tensor select.int index_select flip roll transpose.int sort sort.stable amax amin "
    "mean.dim sum.dim_IntList linalg_vector_norm _softmax _log_softmax"
)
_OTHERS = _ops("reshape expand permute pad mm addmm convolution native_batch_norm")
KNOWN = ENTRYWISE | set(_RANKS) | _ALONG_DIMENSIONS | _OTHERS
"""What a node may hold."""
COVERED = KNOWN | COPIES | RESHAPES | SPLITS | FACTORIES | GATHERS | SEPARABLE
MOVES = {
    *("reshape", "permute", "transpose", "slice", "select", "index_select", "flip", "roll", "expand"),
    *("pad", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "cat", "stack"),
}
"""The kinds of node that only copy entries."""

NO_BOUND = "it has no known Lipschitz bound. If you know one, give it with @register_rule"
_UNBOUNDED = "it divides by a statistic of its input, and so has no useful Lipschitz bound"
_RANDOM = "it makes a new tensor, as dropout does. F.dropout needs training=self.training"
_BRANCH = "the network reads its activations' values, so it may compute something else for another image"
_REASONS = {
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "var", "std", "var_mean"), _UNBOUNDED),
    **dict.fromkeys(("empty_like", "new_empty", "native_dropout", "rand_like", "randn_like"), _RANDOM),
    **dict.fromkeys(("_local_scalar_dense", "is_nonzero", "equal"), _BRANCH),
    **dict.fromkeys(("_fft_r2c", "_fft_c2c", "_fft_c2r"), "the rounding of an FFT is not proven"),
    "bmm": "a product of batches of matrices, as in attention, has no Lipschitz bound",
}
_GATE = "a comparison jumps, and is only covered as a factor of an activation, or as the condition of `where`"
MIXES = "it works along the batch's dimension, so one image could change another's label"


def reason_against(op: Any) -> str:
    return _REASONS.get(kind_of(op), NO_BOUND)


def out_of_place(op: Any) -> Any:
    """Give the operation that `op` does in place, if there is one and it leaves the target's shape alone."""
    if op.namespace == "aten" and kind_of(op).endswith("_") and torch.Tag.inplace_view not in op.tags:
        return getattr(getattr(aten, kind_of(op)[:-1], None), op._overloadname, None)
    return None


def changes_nothing(op: Any, args: dict[str, Any]) -> bool:
    """Global pooling of a channels-last map ends by setting the strides of its sides, which have length 1."""
    if op is not aten.as_strided_.default or args["storage_offset"] is not None:
        return False
    x = args["self"]
    sides = zip(x.shape, x.stride(), args["stride"], strict=False)
    return list(x.shape) == list(args["size"]) and all(side == 1 or old == new for side, old, new in sides)


def plain_form(op: Any, args: dict[str, Any], gates: list[Tensor]) -> tuple[Any, dict[str, Any]]:
    """Spell an operation in the one way that the proof knows. Only its first output is kept.

    `gates` are those of its inputs that come from a comparison.
    """

    def spelled(other: Any, *values: Any) -> tuple[Any, dict[str, Any]]:
        return other, named_arguments(other, values, {})

    if gates and gates[0] is args.get("self"):
        is_one_minus = op is aten.rsub.Scalar and args["other"] == args["alpha"] == 1
        if is_one_minus or (op is aten.bitwise_not.default and gates[0].dtype == torch.bool):
            return spelled(aten.logical_not.default, gates[0])
    elif gates and op in (aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.index_put.default):
        x, fill = args["self"], args.get("value", args.get("values"))
        masks = args.get("indices", [args.get("mask")])
        is_mask = len(masks) == 1 and masks[0].shape == x.shape and masks[0].dtype == torch.bool
        if is_mask and not args.get("accumulate") and (not isinstance(fill, Tensor) or not fill.ndim):
            return spelled(
                aten.where.self, masks[0], torch.as_tensor(fill, dtype=x.dtype, device=x.device), x
            )
    if op in (aten.max.dim, aten.min.dim):
        extreme = aten.amax if op is aten.max.dim else aten.amin
        return spelled(extreme.default, args["self"], [args["dim"]], args["keepdim"])
    if op is aten.constant_pad_nd.default:
        return spelled(aten.pad.default, args["self"], args["pad"], "constant", args["value"])
    if op in (aten.native_batch_norm.default, aten._native_batch_norm_legit_no_training.default):
        tensors = (args[name] for name in ("input", "weight", "bias", "running_mean", "running_var"))
        return spelled(
            aten.native_batch_norm.default, *tensors, args.get("training", False), 0.0, args["eps"]
        )
    if op in KNOWN and "dtype" in args:  # or it would round to float32 on the exact path too
        return op, args | {"dtype": None}
    if op is aten.index.Tensor:
        *before, index = args["indices"]
        is_list = type(index) is Tensor and index.ndim == 1 and index.dtype == torch.int64
        if is_list and all(item is None for item in before):
            side = args["self"].shape[len(before)]
            return spelled(aten.index_select.default, args["self"], len(before), index + side * (index < 0))
    return op, args


def check_gates(op: Any, args: dict[str, Any], inputs: list[Tensor], gates: list[Tensor]) -> None:
    """Refuse any use of a comparison but to switch between activations."""
    if op is aten.logical_not.default:
        is_fine = len(gates) == 1
    elif op is aten.where.self and any(x is args["condition"] for x in inputs):
        is_fine = len(gates) == 1 and gates[0] is args["condition"]
    else:
        is_product = op is aten.mul.Tensor and (len(inputs), len(gates)) == (2, 1)
        is_fine = not gates or is_product or op in COPIES | FACTORIES
    if not is_fine:
        raise CertificationError(_GATE)


def is_gather(op: Any, args: dict[str, Any], varying: set[str], inputs: list[Tensor]) -> bool:
    """Say whether each entry of the output is a copy of a fixed entry, or a constant."""
    if op in (aten.cat.default, aten.stack.default):
        return len(inputs) < len(args["tensors"])
    if op is aten.pad.default:  # a fill that float32 cannot hold must be the same number in every pass
        fill = torch.tensor(args["value"] or 0, dtype=torch.float32, device="cpu")
        return not (fill.isfinite() and fill.item() == (args["value"] or 0))
    if op not in GATHERS and not (op is aten.where.self and "condition" not in varying):
        return False
    if args.get("accumulate") or not all(x.is_floating_point() for x in inputs):
        raise CertificationError("it is only covered where it copies entries, to places that are fixed")
    return True


def check_arguments(op: Any, args: dict[str, Any], varying: set[str]) -> None:
    """Refuse all but the known uses of an operation. `varying` names the arguments that follow the input."""
    main = next(name for name in ("mat1", "input", "tensors", "self") if name in args)
    if op is not aten.where.self and not varying <= ({"self", "other"} if op in _ARITHMETIC else {main}):
        if len(varying) == 1:
            raise CertificationError(f"it is not covered with an activation as its '{min(varying)}'")
        raise CertificationError("a product or quotient of two activations has no Lipschitz bound")
    if op is aten.native_batch_norm.default:
        if args["training"] or args["running_mean"] is None or args["running_var"] is None:
            raise CertificationError(
                "it uses the statistics of its input. It needs running statistics, and eval mode"
            )
        held = (args[name] for name in ("weight", "bias", "running_mean", "running_var"))
        if any(tensor is not None and tensor.shape != args["input"].shape[1:2] for tensor in held):
            raise CertificationError("its weights do not fit its input")
    rank = args["weight"].ndim if op is aten.convolution.default else _RANKS.get(op)
    if rank and args[main].ndim != rank:
        raise CertificationError(f"it is only covered on a batch of maps, of {rank} dimensions in all")


def check_rows(op: Any, args: dict[str, Any], varying: list[Tensor], output: Tensor) -> None:
    """Refuse unless row i of the output follows from row i of each input, in the same way for every i."""
    rank = output.ndim if op is aten.stack.default else varying[0].ndim
    fixed = [
        item for item in leaves(args) if isinstance(item, Tensor) and all(item is not x for x in varying)
    ]
    apart = output.ndim > 0 and all(x.shape[0] == output.shape[0] for x in varying)
    if op is aten.addmm.default:
        fixed = [args["self"]]
    if op in ENTRYWISE or op in (aten.expand.default, aten.addmm.default):
        apart &= all(x.ndim == output.ndim for x in varying)
        apart &= all(tensor.ndim < output.ndim or tensor.shape[0] == 1 for tensor in fixed)
    elif op in _ALONG_DIMENSIONS:
        dims = list(leaves([args[name] for name in ("dim", "dims", "dim0", "dim1") if name in args]))
        apart &= bool(dims) and all(dim is not None and dim % rank for dim in dims)
    elif op is aten.permute.default:
        apart &= args["dims"][0] % rank == 0
    elif op is aten.pad.default:
        apart &= not any(args["pad"][2 * (rank - 1) :])
    if not apart:
        raise CertificationError(MIXES)


def check_reshape(output: Tensor, images: int) -> None:
    """A reshape keeps the order of the entries, so images stay apart if none shares a row with the next."""
    if not output.ndim or output.shape[0] % images:
        raise CertificationError(MIXES)
