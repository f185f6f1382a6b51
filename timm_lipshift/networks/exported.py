"""Read a `torch.export` file without trusting it.

`torch.export.load` unpickles parts of a file without restriction, evaluates its shape expressions as Python,
and looks up any function that it names. Here only its JSON and raw tensors are read, and only listed ATen
operations are run.
"""

import json
import math
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..proof.limits import require_affordable_size
from .graph import call, kind_of, named_arguments, operation, place_name
from .operations import COVERED
from .recording import name_place

CLASSES_FILE = "classes.txt"

_SCHEMA = 8
_MOST_INFLATION = 100
_READ_FIRST = ("data/weights/model.pt", "data/constants/model.pt")  # an older form, which wins if it is there
_DTYPES = {4: torch.int32, 5: torch.int64, 7: torch.float32, 8: torch.float64, 12: torch.bool}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_PLAIN = ("as_int", "as_ints", "as_float", "as_floats", "as_bool", "as_bools", "as_string")
# What PyTorch turns into the operations that are covered.
_COMPOSITES = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul einsum batch_norm "
    "_native_batch_norm_legit_no_training flatten unflatten contiguous to type_as chunk narrow movedim "
    "concat constant_pad_nd tile repeat_interleave max_pool1d max_pool2d max_pool3d avg_pool1d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d max min relu6 prelu "
    "selu clip square dropout feature_dropout lift_fresh_copy softmax log_softmax log_sigmoid "
    "addcmul lerp bitwise_not"
)
_FOR_WEIGHTS = "numpy_T mT bmm mv dot vdot eye exp sin cos reciprocal rsqrt norm _weight_norm expand_as"
_OPERATIONS = {*map(kind_of, COVERED), *_COMPOSITES.split(), *_FOR_WEIGHTS.split()}
_SIZED = {"view": "size", "_unsafe_view": "size", "reshape": "shape", "expand": "size"}


class _Name(NamedTuple):
    name: str


class _Call(NamedTuple):
    op: str
    args: dict[str, Any]
    outputs: list[str | None]
    place: str


class ExportedNetwork(nn.Module):
    """The network in a file that `torch.export.save` wrote, for any size of batch."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(item.file_size for item in archive.infolist()) > _MOST_INFLATION * path.stat().st_size:
                    raise InputError("it unpacks to far more than its own size")
                self._read(_entries(archive))
        except InputError as error:
            raise InputError(f"Cannot load {path}: {error}") from None
        except OSError as error:
            raise InputError(f"Cannot load {path}: {error.strerror}") from None
        except Exception as error:  # damage anywhere in it shows as a missing key, a wrong type or worse
            raise InputError(
                f"Cannot load {path}: it is damaged, or was not written by torch.export.save of PyTorch 2.9 "
                f"or later ({type(error).__name__}: {error})"
            ) from None

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str | None, Any] = dict(zip(self.names, self.weights, strict=True))
        values[self.input] = x

        def fill(item: Any) -> Any:
            if isinstance(item, _Name):
                return values[item.name]
            return list(map(fill, item)) if isinstance(item, list) else item

        for step in self.calls:
            name_place(x, step.place)
            op, args = operation(step.op), {name: fill(item) for name, item in step.args.items()}
            _require_fitting_sizes(kind_of(op), args := named_arguments(op, (), args))
            output = call(op, args)
            values.update(zip(step.outputs, [output] if isinstance(output, Tensor) else output, strict=False))
        return values[self.output]

    def _read(self, files: dict[str, bytes]) -> None:
        program = json.loads(files["models/model.json"])
        if program["schema_version"]["major"] != _SCHEMA:
            raise InputError(f"it has format {program['schema_version']['major']!r}; upgrade timm-lipshift")
        graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        stored = {
            name: (f"data/{kind}/", entry)
            for kind in ("weights", "constants")
            for name, entry in json.loads(files[f"data/{kind}/model_{kind}_config.json"])["config"].items()
        }
        inputs, self.names, self.weights = [], list[str](), nn.ParameterList()
        for spec in signature["input_specs"]:
            ((kind, about),) = spec.items()
            if kind == "user_input" and "as_tensor" in about["arg"]:
                inputs.append(about["arg"]["as_tensor"]["name"])
            elif kind in ("parameter", "buffer", "tensor_constant"):
                self.names.append(about["arg"]["name"])
                self.weights.append(nn.Parameter(_tensor(files, *stored[about[f"{kind}_name"]]), False))
            else:
                raise InputError("it must take one tensor of images, and nothing else")
        if len(inputs) != 1 or [[*spec] for spec in signature["output_specs"]] != [["user_output"]]:
            raise InputError(
                "it must take one tensor and give one, and change no weights. Export it in eval mode"
            )
        self.input, self.output = inputs[0], graph["outputs"][0]["as_tensor"]["name"]
        sizes = {
            name: [side.get("as_int") for side in meta["sizes"]]
            for name, meta in graph["tensor_values"].items()
        }
        self.input_size = tuple(sizes[self.input][1:])
        if len(self.input_size) != 3 or None in self.input_size:
            raise InputError("it must take NCHW images, of which only the number may vary")
        self.calls = _calls(graph["nodes"], sizes, self.input)
        names = files.get(f"extra/{CLASSES_FILE}")
        self.classes = None if names is None else names.decode().splitlines()


def _entries(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """Refuse an archive in which PyTorch could find another network than we do. It ignores case in names."""
    files, seen = {}, set()
    items = [item for item in archive.infolist() if not item.is_dir()]
    for item in items:
        folder, _, name = item.orig_filename.partition("/")
        if name.lower() in seen:
            raise InputError(f"it holds {name!r} twice, so PyTorch could load another network from it")
        if folder != items[0].orig_filename.partition("/")[0]:
            raise InputError("its entries are not all in one folder, so PyTorch could load other ones")
        if name.lower() in _READ_FIRST:
            raise InputError(f"it holds the pickle {name!r}, which PyTorch would take its weights from")
        seen.add(name.lower())
        files[name] = archive.read(item)
    return files


def _require_fitting_sizes(kind: str, args: dict[str, Any]) -> None:
    """PyTorch does not check these, and would read or write beyond a tensor's memory."""
    if "batch_norm" in kind:
        held = (args[name] for name in ("weight", "bias", "running_mean", "running_var"))
        if any(tensor is not None and tensor.shape != args["input"].shape[1:2] for tensor in held):
            raise InputError(f"the weights of {kind!r} do not fit its input")
    if kind == "_weight_norm" and args["dim"] != -1 and args["g"].numel() != args["v"].shape[args["dim"]]:
        raise InputError(f"the lengths of {kind!r} do not fit its weight")


def _tensor(files: dict[str, bytes], folder: str, entry: dict[str, Any]) -> Tensor:
    if entry["use_pickle"]:
        raise InputError("it holds a pickled object, which could run any code. Export plain tensors only")
    meta, data = entry["tensor_meta"], bytearray(files[folder + entry["path_name"]])
    if meta["dtype"] not in _DTYPES:
        raise InputError("its weights are neither float32 nor float64. Export net.float()")
    size, stride = ([side["as_int"] for side in meta[key]] for key in ("sizes", "strides"))
    flat = torch.frombuffer(data, dtype=_DTYPES[meta["dtype"]]) if data else torch.empty(0)
    if math.prod(size) > len(flat):
        require_affordable_size(tuple(size), "A weight")
    return flat.as_strided(size, stride, meta["storage_offset"]["as_int"]).clone()  # this checks the bounds


def _calls(nodes: list[dict[str, Any]], sizes: dict[str, list[int | None]], images: str) -> list[_Call]:
    calls, varying = [], {images}
    for node in nodes:
        outputs = [
            tensor and tensor["name"]
            for output in node["outputs"]
            for tensor in output.get("as_tensors", [output.get("as_tensor")])
        ]
        if not any(outputs) and node["target"].startswith(
            ("_operator.", "torch.ops.aten.sym_", "torch.ops.aten._assert_")
        ):
            continue  # arithmetic on the size of the batch, and checks of it
        stack = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
        place = place_name(stack[1], stack[-1].rpartition(".")[2]) if len(stack) > 2 else ""
        name = node["target"].removeprefix("torch.ops.aten.")
        kind, _, overload = name.partition(".")
        try:
            if kind.removesuffix("_") not in _OPERATIONS or not overload.isidentifier():
                raise InputError(
                    "it has no known Lipschitz bound. If it only works out a weight, export model.frozen(). "
                    "A file holds no rules and none of this package's layers: give those as module:function"
                )
            if any(slot.is_out for slot in operation(name)._schema.arguments):
                raise InputError("it writes its result into another tensor")
            args = {item["name"]: _argument(item["arg"]) for item in node["inputs"]}
            held = (
                item for value in args.values() for item in (value if isinstance(value, list) else [value])
            )
            if any(isinstance(item, _Name) and item.name in varying for item in held):
                varying.update(outputs)
                if kind in _SIZED:
                    args[_SIZED[kind]] = _for_any_batch(args[_SIZED[kind]], sizes[outputs[0]])
        except InputError as error:
            raise InputError(f"it runs {name!r} in {place or 'the network'}, and {error}") from None
        calls.append(_Call(name, args, outputs, place))
    return calls


def _for_any_batch(asked: list[int | None], found: list[int | None]) -> list[int]:
    sides = [known if side == -1 else side for side, known in zip(asked[1:], found[1:], strict=True)]
    if None in sides:
        raise InputError("it moves the batch out of the first dimension")
    return [-1, *sides]  # type: ignore[list-item]


def _argument(argument: dict[str, Any]) -> Any:
    ((kind, value),) = argument.items()
    if kind in _PLAIN:
        return float(value) if kind == "as_float" else value
    if kind in ("as_none", "as_device", "as_layout"):  # it runs wherever its weights are
        return None
    if kind == "as_tensor":
        return _Name(value["name"])
    if kind == "as_tensors":
        return [_Name(item["name"]) for item in value]
    if kind == "as_optional_tensors":
        return list(map(_argument, value))
    if kind == "as_sym_ints":
        return [item.get("as_int") for item in value]
    if kind == "as_scalar_type" and value in _DTYPES:
        return _DTYPES[value]
    if kind == "as_memory_format" and value in _MEMORY_FORMATS:
        return _MEMORY_FORMATS[value]
    raise InputError(f"that takes an argument {kind!r}, which is not covered")
