"""ONNX files, as onnxruntime runs them."""

import copy
import json
import math
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from compact_models import place, trained_looking
from hub_support import ODD_NAMES, ROOT, exported
from onnx import numpy_helper
from reference import ideal_radius, small_model

from lipshift_cli import main
from timm_lipshift.audit import Coverage, Predictor
from timm_lipshift.audit.rules import model_digest
from timm_lipshift.errors import CertificationError, CheckFailedError, InputError
from timm_lipshift.hub import export_onnx, load_model, onnx_export, store_coverage
from timm_lipshift.models import weights_digest


@pytest.fixture(scope="module")
def second_family(tmp_path_factory):
    """It pools by the maximum, and has a rule for candidates."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("onnx")
    exported(folder / "model", img_size=(7, 10), global_pool="max")
    model = load_model(folder / "model")
    logits = model(pixels_for(model))
    gaps = [None, *(logits.amax(1, keepdim=True) - logits).median(0).values[1:].tolist()]
    about = {"eps": 0.1, "coverage": 0.9, "group_counts": [9] * 4, "mean_length": 2.0}
    store_coverage(folder / "model", Coverage(model_sha256=model_digest(model), gaps=gaps, **about))
    assert main(["export", str(folder / "model"), str(folder / "model.onnx")]) == 0
    return model, folder / "model.onnx"


@pytest.fixture(scope="module")
def first_family(tmp_path_factory):
    """Left in training mode, with a block at rest, and with two classes that always tie."""
    torch.manual_seed(0)
    model, file = small_model("lipshift", in_chans=1).train(), tmp_path_factory.mktemp("onnx") / "model.onnx"
    model.stages[1][1].scale.data.zero_()
    logits = copy.deepcopy(model).eval()(pixels_for(model))
    model.head.fc.bias.data -= logits.mean(0).detach()  # so that every class wins somewhere
    for tensor in (model.head.fc.weight, model.head.fc.bias):
        tensor.data[1] = tensor.data[0]
    export_onnx(model, file)
    assert all(module.training for module in model.modules())
    return model.eval(), file


@pytest.fixture(params=["first_family", "second_family"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def graph(second_family, monkeypatch):
    """Have exports write this graph, which a test may spoil, and save the tracing."""
    proto = onnx.load(second_family[1])
    monkeypatch.setattr(onnx_export, "build_graph", lambda *_: proto)
    return proto


def pixels_for(model, count=100):
    return torch.rand(count, model.in_chans, *model.img_size)


def run(file, pixels):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return [
        torch.from_numpy(out)
        for out in session.run(["logits", "label", "radius"], {"pixels": pixels.numpy()})
    ]


def test_a_placed_model_with_many_classes_is_exported_narrow(tmp_path, caplog):
    model = place(trained_looking((16, 32), (1, 2), img_size=7), embed_dim=48, depths=(2, 4))
    model.reset_classifier(300)
    model.head.fc.bias.data.normal_()
    export_onnx(model, tmp_path / "model.onnx")  # which checks it against `certify`
    assert (tmp_path / "model.onnx").stat().st_size < sum(weight.nbytes for weight in model.parameters()) / 2
    assert not [record for record in caplog.records if record.name.startswith("onnxscript")]


@pytest.mark.parametrize("count", [1, 100])
def test_outputs_match_certify_and_radii_keep_the_allowance(either, count):
    model, file = either
    x = pixels_for(model, count)
    (logits, label, radius), cert = run(file, x), model.certify(x)
    assert (logits.dtype, label.dtype, radius.dtype) == (torch.float32, torch.int64, torch.float64)
    torch.testing.assert_close(logits, model(x), atol=1e-5, rtol=1e-5)
    proven = cert.radius > 0
    assert torch.equal(radius > 0, proven) and torch.equal(label[proven], cert.label[proven])
    allowance = ideal_radius(model, x, cert.label) - cert.radius
    assert ((radius - cert.radius).abs() < allowance / 10)[proven].all() and (count == 1 or proven.any())


def test_only_a_rule_for_candidates_adds_their_output(first_family, second_family):
    model, file = second_family
    x = pixels_for(model)
    expected = [[name in answer.candidates for name in ODD_NAMES] for answer in Predictor(model)(x)]
    spoilt = next(index for index, row in enumerate(expected) if not all(row))
    x[spoilt, 0, 0, 0], expected[spoilt] = 1.5, [True] * 4
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert session.run(["candidates"], {"pixels": x.numpy()})[0].tolist() == expected
    assert [port.name for port in onnx.load(first_family[1]).graph.output] == ["logits", "label", "radius"]


def test_a_tie_gives_radius_zero(first_family):
    model, file = first_family
    _, label, radius = run(file, pixels_for(model))
    assert (label < 2).any() and not radius[label < 2].any() and radius[label >= 2].any()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e-30, 1 + 2**-23, 255.0, 3e38])
def test_what_is_not_a_pixel_gives_radius_zero_to_that_image_alone(either, value):
    model, file = either
    x = pixels_for(model)
    before = run(file, x)[2]
    spoilt = int(before.argmax())
    x[spoilt, 0, 3, 2] = value
    assert before[spoilt] > 0
    assert torch.equal(run(file, x)[2], before.index_fill(0, torch.tensor(spoilt), 0))


def test_the_file_is_valid_has_a_fixed_size_and_names_its_classes(second_family):
    model, file = second_family
    proto = onnx.load(file)
    onnx.checker.check_model(proto, full_check=True)
    (given,) = proto.graph.input
    assert [side.dim_param or side.dim_value for side in given.type.tensor_type.shape.dim] == [
        "batch",
        3,
        7,
        10,
    ]
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert tuple(json.loads(metadata["class_names"])) == ODD_NAMES
    assert metadata["weights_sha256"] == weights_digest(model)
    assert float(metadata["lipschitz"]) == model.lipschitz_constant()
    assert not any(place.encode() in file.read_bytes() for place in (str(ROOT), sys.prefix))
    assert {path.name for path in file.parent.iterdir()} == {"model", "model.onnx"}
    with pytest.raises(Exception, match="invalid dimensions"):
        run(file, torch.rand(1, 3, 8, 10))


def test_a_runtime_that_lowers_float64_gets_no_radius(second_family):
    model, file = second_family
    lowered, x = onnx_ir.load(file), pixels_for(model)
    values = [*lowered.graph.initializers.values(), *(out for node in lowered.graph for out in node.outputs)]

    def narrow(tensor):
        return onnx_ir.tensor(torch.tensor(tensor.numpy()).float().numpy(), name=tensor.name)

    for value in (value for value in values if value.dtype == onnx_ir.DataType.DOUBLE):
        value.dtype, value.const_value = (
            onnx_ir.DataType.FLOAT,
            value.const_value and narrow(value.const_value),
        )
    for node in lowered.graph:
        for name, setting in list(node.attributes.items()):
            if name == "to" and setting.value == onnx_ir.DataType.DOUBLE:
                node.attributes[name] = onnx_ir.AttrInt64(name, onnx_ir.DataType.FLOAT)
            elif name == "value" and setting.value.dtype == onnx_ir.DataType.DOUBLE:
                node.attributes[name] = onnx_ir.AttrTensor(name, narrow(setting.value))
    session = onnxruntime.InferenceSession(
        onnx_ir.to_proto(lowered).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    logits, _, radius, candidates = map(torch.from_numpy, session.run(None, {"pixels": x.numpy()}))
    assert candidates.all()
    assert logits.allclose(model(x), atol=1e-4) and run(file, x)[2].any() and not radius.any()


def pass_through(graph, output, operation, constant):
    """Apply one more operation to an output."""
    for node in graph.graph.node:
        for names in (node.input, node.output):
            names[:] = ["sound" if name == output else name for name in names]
    graph.graph.initializer.append(numpy_helper.from_array(np.array(constant), "spoiler"))
    graph.graph.node.append(onnx.helper.make_node(operation, ["sound", "spoiler"], [output]))


@pytest.mark.parametrize(
    ("output", "operation", "constant", "message"),
    [
        ("radius", "Mul", 1.001, "radii differ"),
        ("radius", "Mul", 0.0, "radii differ"),
        ("radius", "Max", 1e-300, "outside [0, 1] got a radius"),
        ("label", "Add", 1, "labels differ"),
        ("logits", "Add", np.float32(0.01), "logits differ"),
        ("logits", "Nonsense", 0, "cannot run"),
    ],
)
def test_a_graph_that_disagrees_leaves_no_file(
    second_family, graph, tmp_path, capsys, output, operation, constant, message
):
    pass_through(graph, output, operation, constant)
    assert main(["export", str(second_family[1].parent / "model"), str(tmp_path / "out.onnx")]) == 1
    out, err = capsys.readouterr()
    assert message in err and not out and not list(tmp_path.iterdir())


def test_the_check_notices_a_missing_allowance(second_family, monkeypatch, tmp_path):
    model, file = second_family
    outputs = onnxruntime.InferenceSession.run

    def without_allowance(session, names, inputs):
        logits, label, radius, candidates = outputs(session, names, inputs)
        ideal = ideal_radius(model, torch.from_numpy(inputs["pixels"]), torch.from_numpy(label))
        return logits, label, np.where(radius > 0, ideal.numpy(), 0), candidates

    monkeypatch.setattr(onnx_export, "build_graph", lambda *_: onnx.load(file))
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", without_allowance)
    with pytest.raises(CheckFailedError, match="radii differ"):
        export_onnx(model, tmp_path / "out.onnx")


def test_a_file_is_replaced_only_on_request_and_by_a_sound_one(second_family, graph, tmp_path, capsys):
    file = tmp_path / "out.onnx"
    command = ["export", str(second_family[1].parent / "model"), str(file)]
    file.write_bytes(b"mine")
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err and file.read_bytes() == b"mine"
    assert main([*command, "--overwrite"]) == 0 and "agrees with certify" in capsys.readouterr().out
    sound = graph.SerializeToString()
    pass_through(graph, "radius", "Mul", 2.0)
    assert main([*command, "--overwrite"]) == 1 and file.read_bytes() == sound


def test_bad_input_is_named(tmp_path, monkeypatch):
    model, file = small_model("lipshiftv2"), tmp_path / "out.onnx"
    for source, target, message in [
        (model, tmp_path / "model.safetensors", "ends in .onnx"),
        (model, tmp_path / "absent/out.onnx", "does not exist"),
        (tmp_path / "absent", file, "is not a model"),
        (copy.deepcopy(model).half(), file, "Only float32"),
    ]:
        with pytest.raises(InputError, match=message):
            export_onnx(source, target)
    model.stem.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(CertificationError, match="forward hook"):
        export_onnx(model, file)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="needs onnxruntime.*`onnx` extra"):
        export_onnx(model, file)
    assert not list(tmp_path.iterdir())
