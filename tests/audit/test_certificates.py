"""`lipshift certify` and `lipshift verify`."""

import csv
import json
import shutil
from contextlib import chdir

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model, make_photos
from PIL import Image
from scipy.stats import binomtest

from lipshift_cli import main
from timm_lipshift import InputError, LipShiFTv2
from timm_lipshift.audit import Certification, Predictor, read_certificate, verify, write_certificate
from timm_lipshift.audit.figures import bound_text, interval_text, radius_text, share_text
from timm_lipshift.audit.intervals import confidence_interval
from timm_lipshift.audit.summary import summary_lines
from timm_lipshift.audit.verification import verify_with_notes
from timm_lipshift.hub import export_model, load_model
from timm_lipshift.layers import LayerBound, LipschitzLayer, provable
from timm_lipshift.models import class_names


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    torch.manual_seed(0)
    with chdir(home := tmp_path_factory.mktemp("home")):
        make_photos(home / "photos", make_model("model"))
        assert main(["certify", "model", "photos", "--eps", "0.03,36/255", "--output", "c.json"]) == 0
    return home


@pytest.fixture(autouse=True)
def workspace(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path, dirs_exist_ok=True))


@pytest.fixture
def model(workspace):
    return load_model("model")


def read(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)


def test_the_file_holds_the_exact_paths_radii_and_their_summary(model, tmp_path, capsys):
    file = json.loads((tmp_path / "c.json").read_text())
    rows = file["results"]
    label, radius, _ = model.certify(torch.stack([read(f"photos/{row['name']}") for row in rows]), exact=True)
    claimed = torch.tensor([row["radius"] for row in rows], dtype=torch.float64)
    assert [row["label"] for row in rows] == label.tolist()
    assert (claimed < radius).all() and torch.allclose(claimed, radius, rtol=1e-6)
    assert 1 < file["lipschitz"] / model.lipschitz_constant() < 1 + 1e-6
    correct = torch.tensor([row["name"].split("/")[0] == CLASSES[row["label"]] for row in rows])

    assert main(["certify", "model", "photos", "--eps", "0.03", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["images"], printed["clean"], printed["eps"]) == (12, 11 / 12, 0.03)
    assert 0 < printed["vra"] == file["summary"]["vra"] == int((correct & (radius > 0.03)).sum()) / 12
    assert file["summary"]["other_radii"][0]["vra"] < printed["vra"]


@pytest.mark.parametrize(("count", "total"), [(0, 5), (5, 5), (7, 12), (6400, 10000)])
def test_confidence_intervals(count, total):
    assert confidence_interval(count, total) == pytest.approx(tuple(binomtest(count, total).proportion_ci()))


def test_an_honest_file_passes_moved_reformatted_and_on_other_threads(tmp_path):
    (tmp_path / "c.json").write_text(
        json.dumps(json.loads((tmp_path / "c.json").read_text()), indent=1, sort_keys=True)
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert main(["verify", "c.json"]) == 0
    finally:
        torch.set_num_threads(threads)
    shutil.move("model", "m"), shutil.move("photos", "p")
    assert main(["verify", "c.json"]) == 2
    assert main(["verify", "c.json", "--model", "m", "--data", "p"]) == 0


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (["results", 3, "radius"], lambda radius: radius * 1.000001, "radius of image"),
        (["results", 3, "radius"], lambda radius: radius * 0.9999, "radius of image"),
        (["results", 3, "original_radius"], lambda radius: radius * 1.001, "original radius"),
        (["results", 3, "label"], lambda label: (label + 1) % 3, "predicted label"),
        (["results", 3, "label"], lambda label: None, "predicted label"),
        (["results", 3, "true_label"], lambda label: (label + 1) % 3, "true label"),
        (["results", 3, "certified"], lambda flag: not flag, "`certified`"),
        (["results"], lambda rows: rows[:-1], "left out"),
        (["results"], lambda rows: rows[1:], "left out"),
        (["results"], lambda rows: [*rows, rows[0]], "repeated"),
        (["lipschitz"], lambda bound: bound * 0.999999, "Lipschitz bound"),
        (["layers", 1, "lipschitz"], lambda bound: bound * 0.999999, "bound of layer"),
        (["layers", 1, "share"], lambda share: share + 0.1, "share"),
        (["layers", 1, "method"], lambda method: "faith", "method"),
        (["layers"], lambda layers: layers[1:], "number of layers"),
        (["summary", "vra"], lambda vra: vra + 0.001, "summary's vra"),
        (["summary", "images"], lambda count: count + 1, "summary's images"),
        (["summary", "clean_interval", 0], lambda low: low + 0.01, "summary's clean_interval"),
        (["summary", "other_radii", 0, "vra"], lambda vra: vra + 0.001, "summary's other_radii vra"),
        (["threat_model", "norm"], lambda norm: "linf", "threat model's norm"),
        (["model", "classes"], lambda names: names[::-1], "model's classes"),
        (["model", "arguments", "activation"], lambda name: "maxmin", "model's arguments activation"),
        (["model", "arguments"], lambda arguments: {}, "model's arguments"),
        (["trusted_rules"], lambda names: ["mine.Layer"], "trusted rules"),
        (["data", "sha256"], lambda digest: "0" * 64, "data's sha256"),
        (["data", "skipped"], lambda names: ["hard.png"], "data's skipped"),
    ],
)
def test_a_changed_claim_fails_and_is_named(tmp_path, capsys, path, change, cause):
    holder = file = json.loads((tmp_path / "c.json").read_text())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = change(holder[path[-1]])
    (tmp_path / "c.json").write_text(json.dumps(file))
    assert main(["verify", "c.json"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "cause", ["weights differ", "no proof", "pixels of image", "missing from the data", "left out"]
)
def test_a_changed_model_or_data_set_fails_and_is_named(model, tmp_path, capsys, cause):
    path = next(tmp_path.glob("photos/*/5.png"))
    if cause in ("weights differ", "no proof"):
        weight = model.head.fc.weight.data
        weight[0, 0] = torch.nan if cause == "no proof" else weight[0, 0].nextafter(torch.tensor(9.0))
        export_model(model, "model", CLASSES)
    elif cause == "pixels of image":
        pixels = np.array(Image.open(path))
        pixels[0, 0, 0] ^= 1
        Image.fromarray(pixels).save(path)
    elif cause == "left out":
        shutil.copy(path, path.with_name("new.png"))
    else:
        path.unlink()
    assert main(["verify", "c.json"]) == 1
    assert cause in capsys.readouterr().err


def test_a_sample_verifies_as_one_and_cannot_pass_for_the_whole(tmp_path, capsys):
    assert main(["certify", "model", "photos", "--limit", "5", "--output", "c.json"]) == 0
    assert main(["verify", "c.json"]) == 0 and "a sample" in capsys.readouterr().out
    text = (tmp_path / "c.json").read_text()
    (tmp_path / "c.json").write_text(text.replace('"whole": false', '"whole": true'))
    assert main(["verify", "c.json"]) == 1 and "whole" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-200], "cut short"),
        (lambda text: "[]", "not a certificate"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade"),
        (lambda text: text.replace('"radius":', '"radius": 9, "radius":', 1), "twice"),
        (lambda text: text.replace('"radius":', '"also": true, "radius":', 1), "results.0.also"),
    ],
)
def test_a_file_that_is_no_certificate_is_bad_input(tmp_path, capsys, change, message):
    (tmp_path / "c.json").write_text(change((tmp_path / "c.json").read_text()))
    assert main(["verify", "c.json"]) == 2 and message in capsys.readouterr().err


def test_one_unlabelled_image_of_another_size(tmp_path, capsys):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 32), dtype=np.uint8)).save(
        "a\x1b[2J.png"
    )
    assert main(["certify", "model", "a\x1b[2J.png", "--output", "one.json"]) == 0
    out = capsys.readouterr().out
    assert "file's own pixels" in out and "\x1b" not in out and "clean" not in out
    assert main(["verify", "one.json"]) == 0
    file = json.loads((tmp_path / "one.json").read_text())
    assert file["summary"]["vra"] is None and file["results"][0]["size"] == [1, 40, 32]


def test_a_tie_has_no_label(model, tmp_path):
    model.head.fc.weight.data[:], model.head.fc.bias.data[:] = 1, 0
    export_model(model, "model", CLASSES)
    assert main(["certify", "model", "photos", "--output", "t.json"]) == main(["verify", "t.json"]) == 0
    assert {row["label"] for row in json.loads((tmp_path / "t.json").read_text())["results"]} == {None}


def test_csv_keeps_names_as_text(tmp_path):
    assert main(["certify", "model", "photos", "--output", "c.csv"]) == 0
    with (tmp_path / "c.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["true_class"] for row in rows} == {'<b>&"', "'=1+1", "naïve 猫"}
    assert len(rows) == 12 and not any(cell.startswith("=") for row in rows for cell in row.values())


def test_a_corrupt_image_stops_the_command_and_keeps_the_old_file_unless_skipped(tmp_path, capsys):
    (tmp_path / "photos" / CLASSES[2] / "zz.png").write_bytes(b"not an image")
    before = (tmp_path / "c.json").read_bytes()
    assert main(["certify", "model", "photos", "--output", "c.json"]) == 2
    assert "zz.png" in capsys.readouterr().err and (tmp_path / "c.json").read_bytes() == before
    assert not list(tmp_path.glob(".partial*"))
    assert main(["certify", "model", "photos", "--output", "c.json", "--skip-corrupt"]) == 0
    assert main(["verify", "c.json"]) == 0 and "without 1 unreadable" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "photos", "--output", "model/config.json"], "did not write it"),
        (["model", "photos", "--output", "c.txt"], ".json or .csv"),
        (["model", "photos", "--limit", "0"], "at least 1"),
        (["resnet18", "photos"], "not a model"),
        (["model", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_one_message(capsys, arguments, message):
    assert main(["certify", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("eps", ["nan", "inf", "1/0", "-1", "wide"])
def test_a_bad_radius_is_refused(capsys, eps):
    with pytest.raises(SystemExit, match="2"):
        main(["certify", "model", "photos", f"--eps={eps}"])
    assert "not a radius" in capsys.readouterr().err


def test_printed_figures_never_claim_more():
    assert (bound_text(1.000004), radius_text(36 / 255), share_text(0.9996)) == ("1.00001", "0.1411", "99.9%")
    assert (bound_text(2.0), radius_text(0.3), share_text(0.29)) == ("2", "0.3", "29.0%")


@pytest.mark.parametrize("margin", [2e-12, 4e-12, 6e-12, 1e-11])
def test_an_honest_near_tie_in_a_large_image_passes(model, margin):
    model.head.fc.weight.data[1] = model.head.fc.weight.data[0] * -1
    for name, tensor in model.state_dict().items():  # mid-grey then gives the biases as logits
        if name.endswith(("bias", "running_mean")):
            tensor.zero_()
    model.head.fc.bias.data = torch.tensor([2 * margin, 0, -9])
    export_model(model, "model", CLASSES)
    np.savez("grey.npz", image=np.full((1, 256, 256, 3), 0.5))
    assert main(["certify", "model", "grey.npz", "--output", "g.json"]) == main(["verify", "g.json"]) == 0


@pytest.mark.parametrize(("side", "is_weaker"), [(2, True), (32, False)])
def test_certified_needs_both_radii_and_a_stored_file_keeps_its_rule(tmp_path, capsys, side, is_weaker):
    Image.new("RGB", (side, side), (10, 200, 90)).save("flat.png")
    answer = Predictor("model")("flat.png")
    low, high = sorted((answer.radius, answer.original_radius))
    assert (low == answer.original_radius) == is_weaker
    for eps, expected in ((low * 0.9, True), ((low + high) / 2, False)):
        assert main(["certify", "model", "flat.png", "--eps", str(eps), "--output", "flat.json"]) == 0
        found, answer = verify("flat.json"), Predictor("model", eps)("flat.png")
        assert found.results[0].certified == found.summary.certified == expected
        assert (answer.certified, answer.abstained) == (expected, not expected)

    stored = json.loads((tmp_path / "flat.json").read_text())
    del stored["threat_model"]["eps_in"]
    stored["results"][0]["certified"], stored["summary"]["certified"] = is_weaker, float(is_weaker)
    (tmp_path / "flat.json").write_text(json.dumps(stored))
    capsys.readouterr()
    assert main(["verify", "flat.json"]) == main(["report", "flat.json"]) == 0
    texts = (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert ["1 image(s) are certified only as" in text for text in texts] == [is_weaker] * 2


@pytest.mark.parametrize("name", ["c.json", "c.csv"])
def test_another_models_results_are_replaced_only_when_asked(tmp_path, capsys, name):
    torch.manual_seed(1)
    make_model("other")
    assert main(["certify", "model", "photos", "--output", name]) == 0
    assert main(["certify", "model", "photos", "--output", name, "--limit", "3"]) == 0
    before = (tmp_path / name).read_bytes()
    assert main(["certify", "other", "photos", "--output", name]) == 2
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / name).read_bytes() == before
    assert main(["certify", "other", "photos", "--output", name, "--overwrite"]) == 0
    assert (tmp_path / name).read_bytes() != before


@pytest.mark.parametrize("limit", [[], ["--limit", "12"]])
def test_a_skipped_file_that_is_mended_or_gone_is_mentioned(tmp_path, capsys, limit):
    (broken := tmp_path / "photos" / CLASSES[2] / "00.png").write_bytes(b"not an image")
    assert main(["certify", "model", "photos", "--output", "c.json", "--skip-corrupt", *limit]) == 0
    assert read_certificate("c.json").data.skipped
    Image.new("RGB", (8, 8)).save(broken)
    assert main(["verify", "c.json"]) == 0
    assert "can be read here, and are not certified: naïve 猫/00.png" in capsys.readouterr().out
    if not limit:
        broken.unlink()
        assert main(["verify", "c.json"]) == 0 and "are not in the data" in capsys.readouterr().out


def test_a_certificate_holds_no_absolute_path_and_moves_with_its_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    shutil.move("model", home), shutil.move("photos", home / "digits")
    (home / "tables").mkdir()
    with (home / "tables/t.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(path, path.parent.name) for path in home.glob("digits/*/*.png")]
        csv.writer(file).writerows([("file", "label"), *rows])
    commands = {
        "plain.json": ["home/digits"],
        "out/labels.json": ["home/digits", "--labels", "home/tables/t.csv:label"],
        "table.json": ["home/tables/t.csv"],
    }
    for name, data in commands.items():
        assert main(["certify", "home/model", *data, "--output", f"home/{name}"]) == 0
        assert str(tmp_path) not in (home / name).read_text()
    monkeypatch.chdir(home / "model")
    assert all(verify(home / name).summary.images == 12 for name in commands)
    monkeypatch.chdir(tmp_path)
    assert verify(home.rename("sent") / "plain.json").data.source == str(tmp_path / "sent/digits")


def test_a_folder_named_as_a_set_is_not_passed_over(capsys):
    shutil.move("photos", "digits")
    assert main(["certify", "model", "digits"]) == 2 and "./digits" in capsys.readouterr().err
    assert main(["certify", "model", "./digits", "--output", "c.json"]) == main(["verify", "c.json"]) == 0


def test_a_model_object_is_certified_as_it_was_when_given(model, tmp_path):
    loaded = load_model("model").train()
    certification = Certification(loaded, "photos")
    loaded.head.fc.bias.data += torch.arange(3)
    write_certificate(certification, "same.json")
    assert verify("same.json").model == read_certificate("c.json").model and loaded.training

    by_hand = LipShiFTv2(num_classes=3, img_size=8, widths=(8,), depths=(1,))
    for changed in (loaded, by_hand):
        certification = Certification(changed, next(tmp_path.glob("photos/*/0.png")))
        write_certificate(certification, "new.json", overwrite=True)
        with pytest.raises(InputError, match="--model"):
            verify("new.json")
        export_model(changed, "saved", class_names(changed))
        assert verify("new.json", "saved") == verify("new.json", changed)
    with pytest.raises(InputError, match="Linear has no proven bound"):
        Certification(torch.nn.Linear(2, 2), "photos")


def test_a_certificate_says_when_it_rests_on_a_users_rule(model, tmp_path, capsys):
    @provable
    class Mine(LipschitzLayer):
        def forward(self, x):
            return x.abs()

        def prove(self, size):
            return LayerBound(1.0, "slope", size)

    model.stem.add_module("mine", Mine())
    certification = Certification(model, "photos")
    write_certificate(certification, "mine.json")
    (name,) = verify("mine.json", model).trusted_rules
    assert name.endswith("Mine") and read_certificate("c.json").trusted_rules == []
    assert name in summary_lines(certification.footer().summary, certification.header)[-1]
    assert main(["report", "mine.json"]) == 0
    assert "rests on a user&#39;s own rule" in (tmp_path / "report.html").read_text(encoding="utf-8")
    content = json.loads((tmp_path / "mine.json").read_text())
    del content["trusted_rules"]
    (tmp_path / "mine.json").write_text(json.dumps(content))
    assert name in verify_with_notes("mine.json", model, None, None, None)[1][-1]


def test_the_command_and_the_report_print_one_interval_rounded_outwards(tmp_path, capsys):
    assert main(["certify", "model", "photos"]) == main(["report", "c.json"]) == 0
    texts = capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all("61.5% to 99.8%" in text for text in texts)  # 11 of 12: 61.52 to 99.79
    assert interval_text([0.1239, 0.4561]) == "12.3% to 45.7%"
