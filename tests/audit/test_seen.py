"""No image that a model saw in training counts as held out, wherever it has moved to."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import results, tiny

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import Calibration, Certification, read_certificate
from timm_lipshift.audit.seen import SEEN_FILE, seen_by
from timm_lipshift.data import load_splits, open_samples
from timm_lipshift.data.fingerprints import fingerprint, pixel_digest
from timm_lipshift.hub import export_model
from timm_lipshift.models import open_model

SHORT = ("epochs=1", "batch_size=16")


def add_photos(folder, numbers, side=8):
    for number in numbers:
        (path := Path(folder, "ab"[number % 2], f"{number:03}.png")).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(99, size=(side, side, 3)) + 150 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(path)


def held_out(*arguments, **options):
    return {Path(image.name).name for image in Certification(*arguments, **options)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(home := tmp_path_factory.mktemp("home")):
        add_photos("photos", range(100))
        assert main(tiny("run", "--data", "photos", *SHORT)) == 0
        return home, held_out("run", "photos")


@pytest.fixture
def unseen(trained, tmp_path, monkeypatch):
    """The names of the 20 images that a copy of the run, in the working directory, held out."""
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    changed = results(Path("run")) | {"data_path": str(tmp_path / "photos")}
    Path("run/results.json").write_text(json.dumps(changed))
    assert len(trained[1]) == 20
    return trained[1]


def test_a_corrected_label_changes_no_held_out_image(unseen, capsys):
    shutil.move("photos/a/002.png", "photos/b/002.png")
    assert {Path(name).name for name in open_samples("photos", split="held-out").names()} != unseen
    assert held_out("run", "photos") == unseen > held_out("run", "photos", limit=5)
    assert Calibration("run", "photos").rule(0.01).images == 20
    assert main(["report", "run"]) == 0 and "Left out 80 image(s)" in Path("report.html").read_text()

    assert main(["certify", "run", "photos", "--output", "c.json"]) == main(["verify", "c.json"]) == 0
    out, err = capsys.readouterr()
    assert "Left out 80 image(s)" in err and "without 80 training" in out and "not be checked" not in out
    honest = Path("c.json").read_text()
    Path("c.json").write_text(honest.replace('"seen": 80', '"seen": 79'))
    assert main(["verify", "c.json"]) == 1
    Path("c.json").write_text(honest)
    Path("run/model", SEEN_FILE).unlink()
    assert main(["verify", "c.json"]) == 0 and "That choice could not be checked" in capsys.readouterr().out


def test_a_stored_certificate_keeps_its_cut(unseen, capsys):
    shutil.move("photos/a/002.png", "photos/b/002.png")
    shutil.move(f"run/model/{SEEN_FILE}", ".")
    assert main(["certify", "run", "photos", "--output", "c.json"]) == 0
    shutil.move(SEEN_FILE, "run/model")
    count = len({Path(image.name).name for image in read_certificate("c.json").results} - unseen)
    assert count and main(["verify", "c.json"]) == 0
    assert f"{count} of these are the model's training images" in capsys.readouterr().out


def test_a_copied_export_knows_its_images_under_other_names(unseen, capsys):
    export_model(open_model("run"), "copy")
    for path in list(Path("photos").glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    assert held_out("copy", "photos") == {name.replace("png", "bmp") for name in unseen}
    assert main(["calibrate", "copy", "photos", "--json", "--threshold", "0", "--output", "ruled"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rule"]["images"] == 20 and json.loads(out)["novelty"]
    assert err.strip().endswith("Left out 80 image(s) that the model saw in training")
    assert len(seen_by(open_model("ruled")).fingerprints) == 80

    assert main(["certify", "copy", "photos", "--split", "all", "--output", "c.json"]) == 0
    assert main(["report", "c.json"]) == 0 and "Left out 80 image(s)" in Path("report.html").read_text()
    for name in unseen:
        next(Path("photos").glob(f"*/{name[:3]}.bmp")).unlink()
    assert len(held_out("copy", "photos")) == 80
    with pytest.raises(InputError, match="All 80 of these images are training images"):
        Calibration("copy", "photos")


def test_fine_tuning_inherits_them_also_when_resumed(unseen):
    add_photos("photos", range(100, 120))
    cut = {Path(name).name for name in open_samples("photos", split="held-out").names()}
    fresh = {name for name in cut if name in unseen or name >= "100"}
    command = ["train", "--data", "photos", "--model", "run", "--output", "tuned", *SHORT]
    assert main(command) == 0 and 0 < len(fresh) < len(cut)
    shutil.rmtree("run"), shutil.rmtree("tuned/model")
    assert main([*command, "--resume"]) == 0
    found = results(Path("tuned"))
    assert found["images"] == len(fresh) and held_out("tuned", "photos") == fresh
    assert found["overlap"] == f"Left out {len(cut - fresh)} image(s) that the model saw in training"


def test_further_training_by_hand_keeps_them_but_admits_to_others(unseen):
    model = open_model("run")
    model.head.fc.bias.data += torch.arange(2)
    export_model(model, "more", ["a", "b"])
    calibration = Calibration("more", "photos")
    assert calibration.false_alarms.images == 20
    assert "could not be checked" in calibration.certification.inputs.caveat()
    Path("more", SEEN_FILE).write_bytes(b"torn")
    with pytest.raises(InputError, match="is damaged"):
        Calibration("more", "photos")


def test_a_run_on_copies_of_one_image_holds_nothing_out(tmp_path):
    labels = np.arange(40) % 2
    np.savez(tmp_path / "set.npz", image=np.ones((40, 8, 8)) * labels[:, None, None], label=labels)
    assert main(tiny(tmp_path / "run", "--data", str(tmp_path / "set.npz"), *SHORT)) == 0
    found = results(tmp_path / "run")
    assert found["split"] == "train" and "No image could be held out" in found["overlap"]


def test_a_runs_vra_holds_in_the_pixels_of_enlarged_files(tmp_path):
    add_photos(tmp_path / "photos", range(40), side=2)
    settings = ["--data", str(tmp_path / "photos"), "data.img_size=8", "batch_size=16", "eps=0.5"]
    assert main(tiny(tmp_path / "run", *settings)) == 0
    images = list(Certification(tmp_path / "run", tmp_path / "photos"))
    right = [image for image in images if image.label == image.true_label]
    certified = sum(image.certified for image in right)
    assert results(tmp_path / "run")["vra"] * len(images) == certified
    assert certified < sum(image.radius > 0.5 for image in right), right


@pytest.mark.parametrize("memory", ["1000", "0.001"])
@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_training_and_certifying_take_the_same_fingerprints(tmp_path, monkeypatch, kind, memory):
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", memory)
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path))
    images = np.random.default_rng(0).random((20, 9, 7, 3)) * (255 if kind is np.uint8 else 1)
    np.savez(data := tmp_path / "set.npz", image=images.astype(kind), label=np.arange(20) % 2)
    splits = load_splits(data, img_size=(8, 8), channels=1)
    for split, noted in (("train", splits.seen), ("held-out", splits.test_originals["fingerprint"])):
        streamed = [fingerprint(pixel_digest(sample.pixels)) for sample in open_samples(data, split=split)]
        assert sorted(streamed) == sorted(noted.tolist())
    assert splits.test_originals["size"].tolist() == [[3, 9, 7]] * 4
