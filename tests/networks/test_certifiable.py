"""`certifiable` as a user meets it: what it refuses, how it follows training, and the commands."""

import json
import pickle
import random
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from random_networks import Call, ConvBlock, Householder, add_in_place, batch_norm, max_min, written_in_parts
from torch import nn

from lipshift_cli import main
from timm_lipshift import CertificationError, InputError, certifiable
from timm_lipshift.audit import Predictor
from timm_lipshift.networks.sources import open_stored

SIZE = (3, 4, 4)


def small(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *middle, nn.Flatten(), nn.Linear(64, 2))


def aliased_if_channels_last(x):
    x.permute(0, 2, 3, 1).contiguous().neg_()
    return x


def swallowing(x):
    try:
        return x * x.max().item()
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.LayerNorm(4), r"'native_layer_norm' in 1 \(LayerNorm\)"),
        (nn.GroupNorm(2, 4), "native_group_norm"),
        (nn.BatchNorm2d(4, track_running_stats=False), "running statistics"),
        (nn.Softmax(0), "batch's dimension"),
        (nn.Softplus(threshold=2), "jumps at a threshold"),
        (nn.CELU(-1.0), "positive constants"),
        (Call(lambda x: x * (x + 1).sigmoid()), "a product"),
        (Call(lambda x: x * x.flip(1).sigmoid()), "a product"),
        (Call(lambda x: torch.fft.irfft2(torch.fft.rfft2(x))), "FFT"),
        (nn.LPPool2d(3, 1), "'pow'"),
        (Call(lambda x: x * x.tanh()), r"'mul' in 1 \(Call\): a product"),
        (Call(lambda x: x * x), "product"),
        (Call(lambda x: (x * x - 1).sqrt()), "product"),
        (Call(lambda x: x.abs().sqrt()), "'sqrt'"),
        (Call(lambda x: x.sign()), "'sign'"),
        (Call(lambda x: 1 / x), "reciprocal"),
        (Call(lambda x: x / 0), "divides by zero"),
        (Call(lambda x: x * torch.full((4,), torch.nan)), "NaN"),
        (Call(lambda x: F.dropout(x)), "training=self.training"),
        (Call(lambda x: x + torch.rand(4)), "It is random"),
        (Call(lambda x: x / (1e6 + len(x))), "size of the batch"),
        (Call(lambda x: x - x.mean(0)), "batch's dimension"),
        (Call(lambda x: x.flip(0)), "batch's dimension"),
        (Call(lambda x: x.transpose(0, 1).reshape(x.shape)), "batch's dimension"),
        (Call(lambda x: x * torch.arange(len(x)).view(-1, 1, 1, 1)), "batch's dimension"),
        (Call(lambda x: x if x.sum() > 0 else -x), "'sum'"),
        (Call(lambda x: torch.tensor(x.tolist())), "tolist"),
        (Call(lambda x: torch.from_numpy(x.detach().numpy())), "numpy"),
        (Call(lambda x: x + x.sort(1)[1]), "positions"),
        (Call(lambda x: x.half().float()), "float16"),
        (Call(lambda x: x * 100 if type(x) is torch.Tensor else x), "own logits"),
        (Call(lambda x: F.pad(x[..., 1:].add_(x[..., :-1], alpha=1e-4), (0, 1))), "just written"),
        (Call(aliased_if_channels_last), "channels-last"),
        (Call(lambda x: x * 1.0001 if len(x) > 1 else x), "one image"),
        (Call(lambda x: x.squeeze().flip(1).reshape(x.shape)), "one image"),
        (Call(lambda x: x + (1 + 1e-4 * torch.rand(4))), "It is random"),
        (Call(swallowing), "'max'"),
        (nn.Linear(5, 5), r"fails on a batch .* in 1 \(Linear\)"),
    ],
)
def test_all_else_is_refused_by_name(layer, words):
    with pytest.raises(CertificationError, match=words):
        certifiable(small(layer), SIZE)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: certifiable(torch.relu, SIZE), "torch.nn.Module"),
        (lambda: certifiable(small(), (4, 4)), "input_size"),
        (lambda: certifiable(small(), SIZE, std=0), "std must be one positive"),
        (lambda: certifiable(small(), SIZE, mean=(1, 2)), "each of 3"),
        (lambda: certifiable(small(), SIZE, classes=["one"]), "2 classes"),
        (lambda: certifiable(small().half(), SIZE), r"net.float\(\)"),
        (lambda: certifiable(nn.Conv2d(3, 3, 1), SIZE).certify(torch.rand(SIZE)), "output_bounds"),
        (lambda: certifiable(small(), SIZE).certify(torch.rand(3, 8, 8)), "Resize"),
        (lambda: certifiable(small(), SIZE).certify(torch.rand(SIZE) - 1), "already normalised"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_refusal_lists_every_operation_with_its_modules():
    layers = (
        nn.LayerNorm(4),
        nn.ReLU(),
        Call(lambda x: x * x.tanh()),
        nn.LayerNorm(4),
        Call(torch.Tensor.exp_),
    )
    with pytest.raises(CertificationError) as caught:
        certifiable(small(*layers, Call(lambda x: x.flip(0).roll(1, 0))), SIZE)
    assert [line.split(":")[0] for line in str(caught.value).splitlines()] == [
        "Cannot certify these 4 operations",
        "- 'native_layer_norm' in 1 (LayerNorm), 4 (LayerNorm)",
        "- 'exp_' in 5 (Call)",
        "- 'flip' in 6 (Call)",
        "- 'mul' in 3 (Call)",
    ]


def test_the_bound_follows_weights_settings_and_hooks():
    net = small(nn.LeakyReLU())
    model = certifiable(net, SIZE, std=0.5)
    bound = model.lipschitz_constant()
    assert bound == pytest.approx(2 * certifiable(net, SIZE).lipschitz_constant())
    net[3].weight.data *= 2
    assert model.lipschitz_constant() == pytest.approx(2 * bound)
    net[1].negative_slope = 3
    assert model.lipschitz_constant() == pytest.approx(6 * bound)
    net.register_forward_hook(lambda module, args, logits: logits * 5)
    assert model.lipschitz_constant() == pytest.approx(30 * bound)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda net: torch.jit.trace(net, torch.rand(2, *SIZE))]
)
def test_a_hook_that_a_copy_would_lose_is_refused(trace):
    model = certifiable(net := trace(nn.Flatten()), SIZE)
    net.register_forward_hook(lambda module, args, logits: -logits)
    with pytest.raises(CertificationError, match="loses its hooks"):
        model.lipschitz_constant()


def test_a_lambda_cannot_keep_the_copy_in_training_mode():
    net = small()
    bound = certifiable(net, SIZE).lipschitz_constant()
    net.register_forward_hook(lambda module, args, logits: logits if net.training else 5 * logits)
    with pytest.raises(CertificationError, match=r"net.eval\(\)"):
        certifiable(net, SIZE)
    assert certifiable(net.eval(), SIZE).lipschitz_constant() == pytest.approx(5 * bound)


def test_a_network_may_squeeze_one_image():
    assert certifiable(Call(lambda x: x.mean((2, 3), keepdim=True).squeeze()), SIZE).num_classes == 3


def test_it_trains_and_certifying_disturbs_nothing():
    net, x = small(nn.BatchNorm2d(4), nn.Dropout()), torch.rand(5, *SIZE)
    nn.utils.parametrizations.spectral_norm(net[0])
    model = certifiable(net, SIZE, 0.5, 0.25)
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in net.parameters())
    state, stream = {name: value.clone() for name, value in net.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        label, radius, _ = model.certify(x)
    assert net.training and all(map(torch.equal, state.values(), net.state_dict().values()))
    assert stream.equal(torch.get_rng_state()) and label.equal(model.eval()(x).argmax(1))
    frozen = pickle.loads(pickle.dumps(model.frozen()))
    assert frozen(x).allclose(model(x), atol=1e-6) and frozen.certify(x).radius.allclose(radius, atol=1e-6)
    assert model.certify(x[:0]).radius.shape == (0,) and model.certify(x[0] * torch.nan).radius == 0


def test_weights_that_drift_are_pointed_out_and_can_be_frozen():
    def drifting(x, linear):
        linear.weight.data *= 1.00001
        return linear(x)

    with pytest.warns(UserWarning, match="model.frozen"):
        frozen = certifiable(small(Call(drifting, nn.Linear(4, 4))), SIZE).frozen()
    x = torch.rand(2, *SIZE)
    assert frozen(x).equal(frozen(x))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("cause", ["chance", "batch", "count"])
def test_in_eval_mode_the_model_runs_what_was_proven(cause, learns):
    stream, calls = random.Random(0), []

    def moody(x):
        calls.append(None)
        return (
            -x
            if {"chance": stream.random() < 0.1, "batch": len(x) > 8, "count": len(calls) > 20}[cause]
            else x
        )

    model, x = certifiable(small(Call(moody)).eval(), SIZE), torch.rand(16, *SIZE)
    label, expected = model.certify(x).label, small()(x)
    with torch.set_grad_enabled(learns):
        for _ in range(40):
            assert model(x).allclose(expected, atol=1e-6) and model(x).argmax(1).equal(label)
    assert not all(model.net(x).allclose(expected) for _ in range(40))


def test_in_eval_mode_the_model_follows_edits_and_gives_gradients():
    net, x = small(batch_norm(4), nn.LeakyReLU()).eval(), torch.rand(3, *SIZE, requires_grad=True)
    model, seen = certifiable(net, SIZE), []
    found, expected = (torch.autograd.grad(run(x).sum(), [x, *net.parameters()]) for run in (model, net))
    assert all(map(torch.equal, found, expected))
    net.requires_grad_(False)
    assert torch.autograd.grad(model(x).sum(), x)[0].allclose(expected[0])
    for edit in (
        lambda: net[0].weight.data.mul_(2),
        lambda: setattr(net[2], "negative_slope", 0.5),
        lambda: net.insert(1, nn.Softsign().eval()),  # which has no proof
        lambda: net.pop(1),
        lambda: net.register_forward_hook(lambda module, args, logits: seen.append(logits) or -logits),
    ):
        before = model(x)
        edit()
        assert model(x).allclose(net(x), atol=1e-6) and not model(x).allclose(before)
    assert seen[-1].equal(-net(x))


def test_a_full_convolution_on_a_huge_map_is_refused_before_it_runs():
    def network(*settings, **more):
        return nn.Sequential(nn.Conv2d(1, 2, *settings, **more), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    for net in (network(3), network(2, 2, 1), network(3, dilation=990), network(3, padding_mode="circular")):
        with pytest.raises(CertificationError, match="too many pixels.*LIPSHIFT_NO_LIMITS"):
            certifiable(net, (1, 2000, 2000))
    with pytest.raises(CertificationError, match="too many pixels"):
        certifiable(nn.ConvTranspose2d(1, 2, 3), (1, 2000, 2000))
    assert certifiable(network(2, 2), (1, 400, 400)).num_classes == 2
    assert certifiable(network(7, 2, 3, padding_mode="circular"), (1, 256, 256)).num_classes == 2


def test_a_stock_resnet_gets_a_true_huge_bound_and_advice():
    torch.manual_seed(0)
    net = timm.create_model("resnet18", channels=(8, 8, 16, 16), zero_init_last=False, num_classes=10)
    model = certifiable(net.to(memory_format=torch.channels_last), (3, 32, 32), 0.5, 0.25)
    with pytest.warns(UserWarning, match=r"too small to certify anything.* at .*Train it"):
        assert not model.certify(torch.rand(2, 3, 32, 32)).certified.any()
    assert model.lipschitz_constant() > 1e4


def test_the_example_runs():
    figures = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_network.py"))
    assert figures["vra"] > 0.5


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 4, 4, 3), dtype=np.uint8)):
        (folder := Path("photos", ("cat", "dog")[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")


def varied():
    torch.manual_seed(0)
    wrapped = nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular")
    flat = Call(lambda x: x.view(x.size(0), 4, -1).view(x.shape))
    middle = batch_norm(4), Call(add_in_place, wrapped), Call(max_min), flat, nn.LPPool2d(2, 1), nn.Dropout()
    return certifiable(small(*middle), SIZE, 0.5, (0.2, 0.3, 0.4)).eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "net.pt2"
    program = torch.export.export(varied(), (torch.rand(1, *SIZE),))
    torch.export.save(program, file, extra_files={"classes.txt": "cat\ndog"})
    return file


def test_an_exported_file_gives_the_same_certificates_and_unpickles_nothing(exported, tmp_path, monkeypatch):
    model, x = varied(), torch.rand(3, *SIZE)
    program = torch.export.export(model.frozen(), (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "frozen.pt2")
    for owner, name in ((torch, "load"), (pickle, "loads"), (torch.export, "load")):
        monkeypatch.delattr(owner, name)
    for file in (exported, tmp_path / "frozen.pt2"):
        assert (
            open_stored(file)[0].certify(x, exact=True).radius.allclose(model.certify(x, exact=True).radius)
        )


def test_files_hold_blocks_switches_and_other_linear_operations(tmp_path):
    torch.manual_seed(0)
    resized = (
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Upsample(4, mode="bilinear"),
        Call(lambda x: x.repeat(1, 2, 1, 1)),
    )
    middle = ConvBlock(4), Householder(4), nn.Softplus(), Call(lambda x: x * x.sigmoid()), *resized
    model, x = certifiable(small(*middle).eval(), SIZE), torch.rand(2, *SIZE)
    padded = certifiable(small(Call(written_in_parts, nn.Identity()), nn.Conv2d(9, 4, 1)).eval(), SIZE)
    for source, module in ((model, model), (model, model.frozen()), (padded, padded.frozen())):
        torch.export.save(torch.export.export(module, (x,)), tmp_path / "net.pt2")
        assert (
            open_stored(tmp_path / "net.pt2")[0]
            .certify(x)
            .radius.allclose(source.certify(x).radius, rtol=1e-4)
        )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "pickled object"),
        (b"torch.ops.aten.relu_.default", b"torch.ops.aten.from_file.default", "runs 'from_file.default'"),
        (b"torch.ops.aten.relu_.default", b"torch.hub.list", "runs 'torch.hub.list'"),
        (b"torch.ops.aten.relu_.default", b"torch.ops.aten.relu.out", "another tensor"),
        (b'"storage_offset": {"as_int": 0}', b'"storage_offset": {"as_int": 9}', "damaged"),
        (b'"graph_module"', b'"graph"', "damaged"),
    ],
)
def test_a_file_that_asks_for_more_is_refused(exported, tmp_path, old, new, words):
    with zipfile.ZipFile(exported) as source, zipfile.ZipFile(tmp_path / "other.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    with pytest.raises(InputError, match=words):
        open_stored(tmp_path / "other.pt2")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("net/data/weights/weight_0", "twice"),
        ("net/data/weights/WEIGHT_0", "twice"),
        ("other/data/weights/weight_0", "twice"),
        ("other/more", "one folder"),
        ("net/data/weights/model.pt", "pickle"),
    ],
)
def test_a_file_that_pytorch_could_read_otherwise_is_refused(exported, tmp_path, name, words):
    (file := tmp_path / "net.pt2").write_bytes(exported.read_bytes())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(name, archive.read("net/data/weights/weight_0")[::-1])
    with pytest.raises(InputError, match=words):
        open_stored(file)


@pytest.mark.parametrize(
    ("op", "rest"),
    [
        ("native_batch_norm", lambda short: (None, None, short, short, True, 0.1, 0.1)),
        ("_weight_norm", lambda short: (short, 0)),
    ],
)
def test_a_file_cannot_reach_beyond_a_tensor(op, rest, tmp_path):
    def scaled(x, linear):
        found = getattr(torch.ops.aten, op)(
            linear.weight, *rest(linear.bias.detach().expand(2, 4).flatten()[:4])
        )
        return x * (found[0] if op == "native_batch_norm" else found)

    program = torch.export.export(small(Call(scaled, nn.Linear(4, 4))), (torch.rand(2, *SIZE),))
    (part,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    part.update_arg(3, 2)
    torch.export.save(program, tmp_path / "net.pt2")
    with pytest.raises(CertificationError, match="do not fit"):
        open_stored(tmp_path / "net.pt2")


def test_the_commands_take_an_exported_file(exported, photos, capsys):
    assert main(["certify", str(exported), "photos", "--output", "proof.json"]) == 0
    assert main(["verify", "proof.json"]) == 0 and main(["report", "proof.json"]) == 0
    assert Predictor(exported)("photos/cat/0.png").name in ("cat", "dog")
    capsys.readouterr()
    assert main(["attack", str(exported), "photos", "--limit", "1", "--eps", "5", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["broken_certificates"] == 0 and figures["tightness"]["images"] == 1
    assert main(["certify", "missing.pt2", "photos"]) == 2 and "No such file" in capsys.readouterr().err


def test_code_is_imported_only_when_the_user_names_it(photos, capsys):
    Path("my_nets.py").write_text(
        "import torch, timm_lipshift\n"
        "def plain(last=torch.nn.ReLU):\n"
        "    torch.manual_seed(0)\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), last(), torch.nn.Linear(48, 2))\n"
        "def build(last=torch.nn.ReLU):\n"
        "    return timm_lipshift.certifiable(plain(last), (3, 4, 4), classes=['cat', 'dog'])\n"
        "def other():\n"
        "    return build(torch.nn.Identity)\n"
    )
    assert main(["certify", "my_nets:build", "photos", "--output", "proof.json"]) == 0
    del sys.modules["my_nets"]
    assert main(["verify", "proof.json"]) == 2 and "never runs code" in capsys.readouterr().err
    Path("bare.json").write_text(Path("proof.json").read_text().replace("function my_nets", "my_nets"))
    assert main(["verify", "bare.json"]) == 2 and main(["report", "proof.json", "bare.json"]) == 0
    assert "my_nets" not in sys.modules
    assert main(["verify", "proof.json", "--model", "my_nets:build"]) == 0
    assert main(["verify", "proof.json", "--model", "my_nets:other"]) == 1  # the same weights
    assert main(["certify", "my_nets:plain", "photos"]) == 2 and "certifiable(" in capsys.readouterr().err
    del sys.modules["my_nets"]
